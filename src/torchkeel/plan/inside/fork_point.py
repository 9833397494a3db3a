"""Finds the moment up to which a program does the same whatever its arguments are.

That is when it first looks at them, or else at the end of its script's imports.
"""

import builtins
import linecache
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

_SCRIPT = ("<module>", "__main__")
_LIST_METHODS = (
    *("__add__", "__contains__", "__delitem__", "__eq__", "__getitem__", "__iadd__", "__iter__"),
    *("__len__", "__ne__", "__reduce_ex__", "__repr__", "__reversed__", "__setitem__"),
    *("append", "clear", "copy", "count", "extend", "index", "insert", "pop", "remove"),
)


class ForkPoint:
    def __init__(self, on_arrival: Callable[[], list[str] | None]) -> None:
        """`on_arrival` is called once, and returns other arguments for the program, or None."""
        self.has_torch = False
        self._on_arrival: Callable[[], list[str] | None] | None = on_arrival
        self._count = len(sys.argv) - 1
        self._import = builtins.__import__
        self._watched = {
            name: _Arguments(getattr(sys, name), self) for name in ("argv", "orig_argv")
        }
        vars(sys).update(self._watched)
        builtins.__import__ = self._import_and_look

    def arrive(self) -> None:
        if not (on_arrival := self._on_arrival):
            return
        self._on_arrival = None
        if builtins.__import__ == self._import_and_look:
            builtins.__import__ = self._import
        for name, watched in self._watched.items():
            if getattr(sys, name) is watched:
                setattr(sys, name, watched.plain)
        if (arguments := on_arrival()) is not None:
            for watched in self._watched.values():
                watched.plain[len(watched.plain) - self._count :] = arguments
                list.__setitem__(watched, slice(None), watched.plain)  # for code in C

    def _import_and_look(self, *args: Any, **kwargs: Any) -> Any:
        """It steps aside meanwhile, so that libraries neither see it nor wait for it."""
        if builtins.__import__ != self._import_and_look:
            return self._import(*args, **kwargs)
        builtins.__import__ = self._import
        try:
            module = self._import(*args, **kwargs)
        finally:
            if self._on_arrival and builtins.__import__ is self._import:
                builtins.__import__ = self._import_and_look
        if self.has_torch and _is_last_import(sys._getframe().f_back):
            self.arrive()
        return module


def _is_last_import(frame: FrameType | None) -> bool:
    if not frame or (frame.f_code.co_name, frame.f_globals.get("__name__")) != _SCRIPT:
        return False
    rest = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno :]
    return not any(line.startswith(("import ", "from ")) for line in rest)


class _Arguments(list[str]):
    """Stands for a list, and reports any use of more than its first item, the program's name."""

    def __init__(self, plain: list[str], point: ForkPoint) -> None:
        super().__init__(plain)
        self.plain, self.point = plain, point

    def __bool__(self) -> bool:
        return bool(self.plain)

    def __radd__(self, other: list[str]) -> list[str]:
        return other + self.copy()


def _forward(name: str) -> Callable[..., Any]:
    def method(self: _Arguments, *args: Any) -> Any:
        is_of_the_name = name in ("__getitem__", "__setitem__") and args[0] in (0, slice(1))
        if not is_of_the_name:
            self.point.arrive()
        return getattr(self.plain, name)(*args)

    return method


for _name in _LIST_METHODS:
    setattr(_Arguments, _name, _forward(_name))
