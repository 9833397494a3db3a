"""Checks of reading, explaining and replaying snapshots. See text_targets.py."""

import contextlib
import io
import json
import pickle
import zlib

from fuzz import edits
from fuzz.text_targets import inert_output, saved, scratch
from gpu_allocator.programs import SETTINGS
from torchkeel import InputError, TorchkeelError
from torchkeel.analysis.devices import analyse
from torchkeel.gpu_allocator.replay.room import Card
from torchkeel.gpu_allocator.replay.session import replay
from torchkeel.gpu_allocator.settings import MIB, Settings
from torchkeel.report.as_json import device_json
from torchkeel.report.html import write_page
from torchkeel.report.replay_json import describe_replay
from torchkeel.report.replay_terminal import show_replay
from torchkeel.report.terminal import show_report
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.parsing import from_dict
from torchkeel.snapshots.unpickling import unpickle
from torchkeel.snapshots.writing import to_dict

_CONFS = (None, None, None, *map(Settings.parse, SETTINGS))
_CARDS = (None, None, Card(60 * MIB), Card(1100 * MIB, "a card"), Card(200 * MIB, "an XPU", "xpu"))
_FULLY_ONE_IN = 32  # the views and tuning are slow


def snapshot_file(data):
    """Any bytes are refused, or mean to us what they mean to Python's own reader."""
    try:
        snapshot = load(saved("snapshot", data))
    except InputError:
        return
    assert from_dict(to_dict(snapshot)).traces == snapshot.traces
    if data.startswith(pickle.PROTO):  # having been accepted, it names no class
        plain = unpickle(io.BytesIO(data).read, lambda record: record)
        assert from_dict(plain) == snapshot, "the short cut through the trace changed it"
        assert from_dict(_Unpickler(io.BytesIO(data)).load()) == snapshot


class _Unpickler(pickle._Unpickler):
    """Python's, but like ours it passes over framing, which says nothing about the data."""

    dispatch = pickle._Unpickler.dispatch | {pickle.FRAME[0]: lambda self: self.read(8)}


def edited_snapshot(data):
    """A snapshot that is sound but for a few edits. The first bytes choose what is done with it."""
    (sample, conf, card), script = data[:3].ljust(3, b"\0"), data[3:]
    with contextlib.suppress(TorchkeelError):
        explain_and_replay(
            from_dict(edits.edited(sample, script)),
            _CONFS[conf % len(_CONFS)],
            _CARDS[card % len(_CARDS)],
            # By a hash, or the fuzzer would learn to ask for it every time.
            fully=zlib.crc32(data) % _FULLY_ONE_IN == 0,
        )


def explain_and_replay(snapshot, settings=None, card=None, fully=True):
    _explain(snapshot, fully)
    result = replay(snapshot, settings, card, tuned=fully)
    description = describe_replay(result)
    _assert_sound(description)
    for device in description["devices"]:
        assert device["peak_allocated_bytes"] <= device["peak_reserved_bytes"]
        assert device["addresses_matched"] <= device["addresses_total"]
        if card and device["verdict"] == "fits":
            assert device["peak_reserved_bytes"] <= card.capacity
    if fully:
        with inert_output():
            show_replay(description)
    written = to_dict(result.snapshot())
    try:
        recorded = from_dict(written)
    except InputError as error:
        raise AssertionError("we refuse what `replay --record` writes") from error
    _explain(recorded, fully=False)


def _explain(snapshot, fully):
    devices = analyse(snapshot)
    for device in map(device_json, devices):
        _assert_sound(device)
        assert device["end"]["allocated_bytes"] <= device["peak_allocated_bytes"]
        assert device["peak_allocated_bytes"] <= device["peak_reserved_bytes"]
        assert sum(device["peak"]["kinds"].values()) == device["peak_allocated_bytes"]
    if fully:
        write_page(devices, scratch() / "report.html")
        with inert_output():
            show_report(devices)


def _assert_sound(result):
    def check(pairs):
        for key, value in pairs:
            assert not (key.endswith("bytes") and type(value) is int and value < 0), key

    json.loads(json.dumps(result, allow_nan=False), object_pairs_hook=check)
