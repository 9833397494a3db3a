"""Keeps users' text inert on its way to a terminal."""

import os
import sys


def printable(text: str) -> str:
    """Escape line breaks, terminal controls and undecodable bytes, leaving other text as it is."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def tell(*lines: str) -> None:
    """Write to the real standard error, which a user's program may have replaced or closed."""
    for stream in (sys.stdout, sys.stderr):
        try:  # noqa: SIM105 (contextlib would slow the start of every program)
            stream.flush()
        except Exception:
            pass
    if sys.__stderr__ is None:  # closed from the start, so descriptor 2 is some other file
        return
    try:
        os.write(2, "".join(f"torchkeel: {printable(line)}\n" for line in lines).encode())
    except OSError:
        return
