"""The counters behind `memory_stats`, for every allocator."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# A block of at most this many bytes belongs to the small pool.
SMALL_POOL_LIMIT = 1 << 20


def flatten(nested: Mapping[Any, object]) -> OrderedDict[str, int]:
    """Turn `memory_stats_as_nested_dict` into `memory_stats`."""
    return OrderedDict(sorted(_leaves("", nested)))


def _leaves(prefix: str, nested: Mapping[Any, object]) -> Iterator[tuple[str, int]]:
    for key, value in nested.items():
        if isinstance(key, tuple):  # the id of a private pool
            key = "_".join(map(str, key))
        if isinstance(value, int):
            yield f"{prefix}{key}", value
        elif isinstance(value, Mapping):
            yield from _leaves(f"{prefix}{key}.", value)
        else:
            raise TypeError(f"the statistic {prefix}{key} is a {type(value).__name__}, not a count")
