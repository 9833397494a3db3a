"""What an allocator's trace keeps, and the stacks that it refers to by number."""

import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

# A stack, innermost frame first. The model only passes it on.
Frames = Sequence[Any] | None


def wall_microseconds() -> int:
    return time.time_ns() // 1000


class History(NamedTuple):
    """The latest `max_entries` events, or all. `clock` gives microseconds, unless one is set."""

    max_entries: int | None = None
    clock: Callable[[], int] | None = wall_microseconds


class Sites:
    """Numbers stacks by their identity. The empty one is 0."""

    def __init__(self) -> None:
        self.stacks: list[Sequence[Any]] = [[]]
        self._numbers: dict[int, int] = {}

    def number(self, frames: Frames) -> int:
        if not frames:
            return 0
        if id(frames) not in self._numbers:
            self.stacks.append(frames)
            self._numbers[id(frames)] = len(self.stacks) - 1
        return self._numbers[id(frames)]
