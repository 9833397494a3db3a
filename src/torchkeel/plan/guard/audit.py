"""Sees the changes that Python itself makes to files, where the kernel won't show us all."""

import sys
from collections.abc import Callable
from typing import Any

from torchkeel.plan.guard.changes import WRITING_FLAGS, Action, Change, opening
from torchkeel.plan.guard.paths import absolute

# For each path of an event: where it and its folder's descriptor are among the arguments.
_EVENTS: dict[str, tuple[Action, list[tuple[int, int | None]]]] = {
    "os.truncate": ("overwrite", [(0, None)]),
    "os.remove": ("delete", [(0, 1)]),
    "os.rmdir": ("delete", [(0, 1)]),
    "os.rename": ("rename", [(0, 2), (1, 3)]),
    "os.link": ("link", [(0, 2), (1, 3)]),
    "os.mkdir": ("create", [(0, 2)]),
    "os.symlink": ("create", [(1, 2)]),
    "sqlite3.connect": ("write to", [(0, None)]),
}


def watch(ask: Callable[[Change], object]) -> None:
    """Call `ask` before each change, from now on."""

    def hook(event: str, arguments: tuple[Any, ...]) -> None:
        if (event == "open" or event in _EVENTS) and (change := _change(event, arguments)):
            ask(change)

    sys.addaudithook(hook)


def _change(event: str, arguments: tuple[Any, ...]) -> Change | None:
    if isinstance(arguments[0], int):  # a descriptor, which was judged when it was opened
        return None
    if event == "open":
        path, _, flags = arguments
        return opening(absolute(path), flags) if flags & WRITING_FLAGS else None
    action, places = _EVENTS[event]
    paths = (absolute(arguments[path], arguments[at] if at else -1) for path, at in places)
    return Change(action, *paths)
