"""Reserved ranges of addresses, for undoing a trace's segment events from the final state."""

from typing import Any, Generic, Protocol, TypeVar

from sortedcontainers import SortedDict


class _Range(Protocol):
    """A named tuple with these fields, among others."""

    @property
    def address(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def is_expandable(self) -> bool: ...
    def _replace(self, *, address: int = ..., size: int = ...) -> Any: ...


Range = TypeVar("Range", bound=_Range)


class Ranges(Generic[Range]):
    def __init__(self) -> None:
        self._by_address: SortedDict[int, Range] = SortedDict()

    def in_order(self) -> list[Range]:
        return list(self._by_address.values())

    def put(self, new: Range) -> list[Range]:
        """Add a range, and return what it displaced."""
        displaced = self.cut_out(new.address, new.size)
        if new.size:
            self._by_address[new.address] = new
        return displaced

    def cut_out(self, start: int, size: int) -> list[Range]:
        """Remove and return what lies there. Only an expandable range can remain in part."""
        ranges, end = self._by_address, start + size
        pieces = []
        while size and (at := next(ranges.irange(maximum=end - 1, reverse=True), None)) is not None:
            old = ranges[at]
            old_end = at + old.size
            if old_end <= start:
                break
            del ranges[at]
            low, high = max(start, at), min(end, old_end)
            pieces.append(old._replace(address=low, size=high - low))
            if old.is_expandable and at < low:
                ranges[at] = old._replace(size=low - at)
            if old.is_expandable and high < old_end:
                ranges[high] = old._replace(address=high, size=old_end - high)
        return pieces
