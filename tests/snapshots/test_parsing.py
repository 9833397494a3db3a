import copy
import re

import pytest

from mock_snapshot import Gpu, stack
from torchkeel.base.errors import InputError
from torchkeel.snapshots.fields import MAX_TEXT_LENGTH
from torchkeel.snapshots.model import Block, Event, Frame
from torchkeel.snapshots.parsing import MAX_STACK_DEPTH, from_dict

OLD_SEGMENT = {
    "device": 1,
    "address": 4096,
    "total_size": 2048,
    "blocks": [
        {"size": 512, "state": "inactive"},
        {
            "size": 1024,
            "state": "active_allocated",
            "history": [{"addr": 4608, "real_size": 1000, "frames": stack(7)}],
        },
        {"size": 512, "state": "active_awaiting_free"},
    ],
}


def with_event(**changes):
    return {"device_traces": [[{"action": "alloc", "addr": 512, "size": 4, **changes}]]}


@pytest.mark.parametrize("data", [[OLD_SEGMENT], {"segments": [OLD_SEGMENT]}])
def test_old_versions_kept_stacks_in_a_history_and_no_addresses(data):
    snapshot = from_dict(data)
    assert snapshot.devices() == [1]
    assert snapshot.trace_of(1) == []
    assert snapshot.segments[0].blocks == (
        Block(4096, 512, 512, "inactive"),
        Block(4608, 1024, 1000, "active_allocated", (Frame("train.py", 7, "main"),)),
        Block(5632, 512, 512, "active_pending_free"),
    )


def test_an_event_needs_no_time_stream_or_frames_and_may_have_new_keys():
    assert from_dict(with_event(novelty={"a": 1})).traces == [[Event("alloc", 512, 4)]]


def test_a_signed_pointer_is_read_as_unsigned():
    assert from_dict(with_event(addr=-512)).traces[0][0].address == 2**64 - 512


def test_equal_stacks_become_one_object():
    trace = from_dict(Gpu().build_model().train(3).data()).traces[0]
    assert len({id(event.frames) for event in trace}) == len({event.frames for event in trace}) > 3


def test_endless_stacks_and_names_are_cut():
    frames = [{"filename": "x" * 5000, "line": None, "name": "f"}] * 5000
    [[event]] = from_dict(with_event(frames=frames)).traces
    assert event.frames == (Frame("x" * MAX_TEXT_LENGTH, 0, "f"),) * MAX_STACK_DEPTH


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (with_event(size=-1), "'size' should be a whole number from 0 to 2**64, but is -1"),
        (with_event(size=10**5000), "but is a huge number"),
        (with_event(size=float("nan")), "but is nan"),
        (with_event(addr=None), "'addr' should be a 64-bit number, but is missing"),
        (with_event(frames="main"), "frames should be a list, but is text"),
        ({"segments": [], "torchkeel": {"version": 2}}, "a newer torchkeel wrote this (format 2)"),
        ({"state_dict": {}}, "not a memory snapshot: it holds a dictionary with the keys 'state"),
    ],
)
def test_the_fault_is_named(data, message):
    with pytest.raises(InputError, match=re.escape(message)):
        from_dict(data)


def places(value, path=()):
    yield path
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value))[:1]:
            yield from places(value[key], (*path, key))


@pytest.mark.parametrize("junk", [None, -1, 1.5, "x", [[]], [1], {"a": []}])
def test_junk_anywhere_is_ignored_or_refused(junk):
    gpu = Gpu().build_model()
    peak = {"allocated_bytes": 1, "reserved_bytes": 1, "max_reserved_bytes": 1}
    peak["blocks"] = [{"address": 0, "size": 1, "requested_size": 1, "frames": stack(1)}]
    data = gpu.data() | {"torchkeel": {"version": 1, "device_type": "cuda", "peaks": [peak]}}
    refused = 0
    for *parents, last in filter(None, places(data)):
        holder = damaged = copy.deepcopy(data)
        for key in parents:
            holder = holder[key]
        holder[last] = junk
        try:
            from_dict(damaged)
        except InputError:
            refused += 1
    assert refused > 10
