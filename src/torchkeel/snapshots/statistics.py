"""The counters behind `memory_stats`, for every allocator."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A block of at most this many bytes belongs to the small pool.
SMALL_POOL_LIMIT = 1 << 20


class Stat:
    """A quantity that rises and falls. `allocated` and `freed` total its rises and its falls."""

    # No dataclass: importing that module would delay the start of every program under `run`.
    __slots__ = ("allocated", "current", "freed", "peak")

    def __init__(self, current: int = 0, peak: int = 0, allocated: int = 0, freed: int = 0) -> None:
        self.current = current
        self.peak = peak
        self.allocated = allocated
        self.freed = freed

    def __repr__(self) -> str:
        return f"Stat({', '.join(f'{key}={value}' for key, value in self.as_dict().items())})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Stat) and self.as_dict() == other.as_dict()

    def increase(self, amount: int) -> None:
        self.current += amount
        self.allocated += amount
        if self.current > self.peak:
            self.peak = self.current

    def decrease(self, amount: int) -> None:
        self.current -= amount
        self.freed += amount

    def reset_peak(self) -> None:
        self.peak = self.current

    def reset_accumulated(self) -> None:
        self.allocated = self.freed = 0

    def as_dict(self) -> dict[str, int]:
        return {
            "current": self.current,
            "peak": self.peak,
            "allocated": self.allocated,
            "freed": self.freed,
        }


def flatten(nested: Mapping[Any, object]) -> OrderedDict[str, int]:
    """Turn `memory_stats_as_nested_dict` into `memory_stats`. A leaf is an int or a `Stat`."""
    return OrderedDict(sorted(_leaves("", nested)))


def _leaves(prefix: str, nested: Mapping[Any, object]) -> Iterator[tuple[str, int]]:
    for key, value in nested.items():
        if isinstance(key, tuple):  # the id of a private pool
            key = "_".join(map(str, key))
        if isinstance(value, int):
            yield f"{prefix}{key}", value
        elif isinstance(value, Stat):
            yield from _leaves(f"{prefix}{key}.", value.as_dict())
        elif isinstance(value, Mapping):
            yield from _leaves(f"{prefix}{key}.", value)
        else:
            raise TypeError(f"the statistic {prefix}{key} is a {type(value).__name__}, not a count")
