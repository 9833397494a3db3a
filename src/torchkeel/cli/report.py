"""`torchkeel report`: who holds the memory in these snapshots?"""

import argparse
import sys

from torchkeel.analysis.devices import DeviceAnalysis, analyse
from torchkeel.base.files import STDOUT, write_json
from torchkeel.base.text import printable
from torchkeel.cli.exit_code import ExitCode
from torchkeel.cli.options import add_outputs, check_outputs
from torchkeel.report.as_json import device_json
from torchkeel.report.html import write_page
from torchkeel.report.progress import load_with_progress, progress_bar
from torchkeel.report.terminal import show_report
from torchkeel.snapshots.loading import collector_paused


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "snapshots",
        nargs="+",
        metavar="SNAPSHOT",
        help="from --record or torch.cuda.memory._dump_snapshot; give several to compare ranks",
    )
    add_outputs(parser, "html", "json")


def execute(arguments: argparse.Namespace) -> ExitCode:
    check_outputs(arguments, *arguments.snapshots)
    with collector_paused():
        devices = [device for path in arguments.snapshots for device in _analyse_file(path)]
        # The files come first: a reader of our output may stop early.
        if arguments.json is not None:
            write_json(arguments.json, {"devices": [device_json(device) for device in devices]})
        if arguments.html is not None:
            with progress_bar("Writing the page"):
                write_page(devices, arguments.html)
        output_is_taken = STDOUT in (arguments.json, arguments.html)
        show_report(devices, sys.stderr if output_is_taken else sys.stdout)
    if arguments.html not in (None, STDOUT):
        print(f"\nOpen {printable(arguments.html)} to explore any moment.", file=sys.stderr)
    return ExitCode.OK


def _analyse_file(path: str) -> list[DeviceAnalysis]:
    snapshot = load_with_progress(path)
    with progress_bar("Following each allocation"):
        return analyse(snapshot)
