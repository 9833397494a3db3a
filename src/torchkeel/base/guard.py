"""What a process tells the guard of its plan. Outside a plan, these calls do nothing.

A message is a write to a descriptor that can't exist. The guard answers that call as it does the
others, so it has acted on a message before the process goes on.
"""

import functools
import json
import os

DESCRIPTOR = 0x7FFF7E11  # startup/sitecustomize.py has it too
PARK_SIGNAL = 62  # SIGRTMAX - 2: the thread that gets it gives up the GIL, and waits for good


@functools.cache
def note_invention() -> None:
    """Call this before the program reads an invented value, or finds a loop shortened.

    From then on only downloads may leave the plan's processes, and any file may hold weights.
    """
    tell("invention")


@functools.cache
def note_invented_tensor() -> None:
    """The host has an invented tensor, though it may be unread. Only downloads may leave."""
    tell("invented_tensor")


def allows_sending() -> bool:
    """False once any process of the plan has had something invented."""
    return not tell("ask_invention")


def allow_requests(pattern: str) -> None:
    """An HTTP request whose line and headers match this expression is a download."""
    tell("requests", pattern)


def keep_download(path: str | os.PathLike[str]) -> None:
    """Add a whole download to the real files, unless something stands in its place."""
    tell("download", os.path.abspath(path))


def share(paths: list[str]) -> None:
    """Later plans of a search may start with these files, whatever their arguments are."""
    tell("share", [os.path.abspath(path) for path in paths])


def withhold(path: str | os.PathLike[str]) -> None:
    """This path stands for weights that aren't there. Neither it nor a copy may be kept."""
    tell("withhold", os.path.realpath(path))


def tell(*message: object) -> int:
    """Returns the guard's answer."""
    try:
        return os.write(DESCRIPTOR, json.dumps(message).encode())
    except OSError:
        return 0
