"""The `torchkeel` command. Errors become exit codes here and nowhere else.

Each command is a module with `add_arguments(parser)` and `execute(arguments)`. Only the chosen one
is imported, and the parser is argparse, because `run` adds its own start-up to every program.
"""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from types import ModuleType

from torchkeel.base.errors import TorchkeelError, UsageError
from torchkeel.base.text import printable
from torchkeel.cli.exit_code import ExitCode

_COMMANDS: dict[str, str] = {
    "run": "run a program on a faster CPU heap, with exact counters and limits",
    "plan": "run a PyTorch program on a virtual GPU, and say whether it fits on that card",
    "report": "explain memory snapshots: who holds the peak, what leaks, why memory ran out",
    "replay": "rerun a GPU's snapshot under other allocator settings, or on another card",
    "devices": "show this machine and the GPU profiles, or one profile in full",
}


def main(argv: Sequence[str] | None = None) -> int:
    try:
        try:
            return _dispatch(list(sys.argv[1:] if argv is None else argv))
        finally:
            _flush_output()
    except KeyboardInterrupt:
        return ExitCode.INTERRUPTED
    except BrokenPipeError:  # the reader has seen enough
        return ExitCode.FAILED
    except UsageError as error:
        message, code = str(error), ExitCode.USAGE
    except TorchkeelError as error:
        message, code = str(error), ExitCode.FAILED
    except OSError as error:
        where = "" if error.filename is None else f"{error.filename}: "
        message, code = f"{where}{error.strerror or error}", ExitCode.FAILED
    except MemoryError:  # printed below, once the failed work has been freed
        message = "out of memory; give this command more RAM, or a smaller snapshot"
        code = ExitCode.FAILED
    with contextlib.suppress(OSError):
        print(f"torchkeel: {printable(message)}", file=sys.stderr)
    return code


def _flush_output() -> None:
    try:
        if sys.stdout is not None:
            sys.stdout.flush()
    except OSError as error:
        # Or Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        error.filename = "standard output"
        raise


def parse(argv: list[str]) -> argparse.Namespace:
    """The arguments of a command line, which starts with the name of a command."""
    command = _module(argv[0])
    parser = argparse.ArgumentParser(
        prog=f"torchkeel {argv[0]}", description=_COMMANDS[argv[0]], allow_abbrev=False
    )
    command.add_arguments(parser)
    # A command that runs a program has to find where its own options end.
    parse_options = getattr(command, "parse", argparse.ArgumentParser.parse_args)
    arguments: argparse.Namespace = parse_options(parser, argv[1:])
    return arguments


def _dispatch(argv: list[str]) -> int:
    if not argv or argv[0] not in _COMMANDS:
        return _show_overview(argv)
    code: ExitCode = _module(argv[0]).execute(parse(argv))
    return code


def _module(command: str) -> ModuleType:
    return importlib.import_module(f"{__name__}.{command}")


def _show_overview(argv: list[str]) -> int:
    from importlib.metadata import version

    parser = argparse.ArgumentParser(prog="torchkeel", description="A device runtime for PyTorch.")
    parser.add_argument("--version", action="version", version=f"torchkeel {version('torchkeel')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    parser.parse_args(argv)
    parser.print_help(sys.stderr)
    return ExitCode.USAGE
