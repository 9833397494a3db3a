"""Options that several commands share."""

import argparse
from os.path import realpath

from torchkeel.base.errors import UsageError
from torchkeel.base.files import STDOUT, check_writable
from torchkeel.base.sizes import parse_size

_OUTPUTS = {
    "record": "save a memory snapshot in PyTorch's format",
    "html": "save a report that opens offline in a browser",
    "json": "save the result as JSON ('-' is standard output)",
}


def size(text: str) -> int:
    """An argparse type that keeps our reason for refusing a size."""
    try:
        return parse_size(text)
    except UsageError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_outputs(parser: argparse.ArgumentParser, *names: str) -> None:
    """Add some of --record, --html and --json."""
    group = parser.add_argument_group("outputs")
    for name in names:
        group.add_argument(f"--{name}", metavar="FILE", help=_OUTPUTS[name])


def check_outputs(arguments: argparse.Namespace, *inputs: str) -> None:
    """Refuse outputs that can't be written, or that would replace an input or one another."""
    taken = {realpath(path): f"the input {path}" for path in inputs}
    for name in _OUTPUTS:
        path = getattr(arguments, name, None)
        if path is None:
            continue
        check_writable(path)
        place = path if path == STDOUT else realpath(path)
        if place in taken:
            raise UsageError(f"--{name} {path} would overwrite {taken[place]}; choose another file")
        taken[place] = f"the output of --{name}"
