"""`torchkeel replay`: a GPU's snapshot under its own settings, or under others."""

import argparse

from torchkeel.base.files import STDOUT, write_json
from torchkeel.cli.exit_code import ExitCode
from torchkeel.cli.options import add_outputs, capacity, check_outputs
from torchkeel.gpu_allocator.allocator import Backend
from torchkeel.gpu_allocator.replay.room import Card
from torchkeel.gpu_allocator.replay.session import Replay, replay
from torchkeel.gpu_allocator.replay.what_if import Verdict
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.hardware.catalog import find_profile
from torchkeel.report.html import write_html
from torchkeel.report.progress import load_with_progress, progress_bar
from torchkeel.report.replay_json import describe_replay
from torchkeel.report.replay_terminal import show_replay
from torchkeel.snapshots.writing import save

_EXIT_CODES = {
    Verdict.DOES_NOT_FIT: ExitCode.DOES_NOT_FIT,
    Verdict.CANNOT_TELL: ExitCode.CANNOT_TELL,
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("snapshot", metavar="SNAPSHOT", help="a memory snapshot with a trace")
    parser.add_argument(
        "--conf",
        metavar="SETTINGS",
        help="replace the recorded settings; written as in PYTORCH_ALLOC_CONF",
    )
    room = parser.add_mutually_exclusive_group()
    room.add_argument("--device", metavar="NAME", help="replay on a card of `torchkeel devices`")
    room.add_argument(
        "--capacity", metavar="SIZE", type=capacity, help="replay with this much for the allocator"
    )
    parser.add_argument("--tune", action="store_true", help="try settings, and show the best")
    add_outputs(parser, "record", "html", "json")


def execute(arguments: argparse.Namespace) -> ExitCode:
    check_outputs(arguments, arguments.snapshot)
    settings = None if arguments.conf is None else Settings.parse(arguments.conf)
    card = _card(arguments)
    snapshot = load_with_progress(arguments.snapshot)
    with progress_bar("Tuning" if arguments.tune else "Replaying") as advance:
        result = replay(snapshot, settings, card, tuned=arguments.tune, progress=advance)
    _write_outputs(result, arguments)
    return _EXIT_CODES.get(result.result.verdict, ExitCode.OK)


def _card(arguments: argparse.Namespace) -> Card | None:
    if arguments.device is not None:
        profile = find_profile(arguments.device)
        # ROCm shares CUDA's allocator.
        backend: Backend = "xpu" if profile.backend == "xpu" else "cuda"
        return Card(profile.total_memory, profile.name, backend)
    return None if arguments.capacity is None else Card(arguments.capacity)


def _write_outputs(result: Replay, arguments: argparse.Namespace) -> None:
    description = describe_replay(result)
    if arguments.json is not None:
        write_json(arguments.json, description)
    if arguments.record is not None or arguments.html is not None:
        snapshot = result.snapshot()
        if arguments.record is not None:
            save(snapshot, arguments.record)
        if arguments.html is not None:
            write_html([snapshot], arguments.html)
    if STDOUT not in (arguments.json, arguments.record, arguments.html):
        show_replay(description)
