"""How every view reaches a terminal, a pipe or a file."""

import contextlib
import sys
from collections.abc import Iterator
from typing import TextIO

from rich.console import Console
from rich.text import Text

from torchkeel.base.text import printable

_PIPE_WIDTH = 120


@contextlib.contextmanager
def console_for(file: TextIO | None = None) -> Iterator[Console]:
    """What is printed reaches the file at the end, in whatever encoding it has."""
    file = file or sys.stdout
    console = Console(file=file, highlight=False, width=None if file.isatty() else _PIPE_WIDTH)
    with console.capture() as capture:
        yield console
    text = "\n".join(line.rstrip() for line in capture.get().rstrip().split("\n"))
    print(text.encode(console.encoding, "backslashreplace").decode(console.encoding), file=file)


def plain(text: str, style: str = "") -> Text:
    """Users' text, which is read neither as markup nor as a terminal's controls."""
    return Text(printable(text), style, overflow="fold")
