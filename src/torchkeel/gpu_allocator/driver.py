"""The device under the allocator: how much memory it has, and where that lies."""

from torchkeel.gpu_allocator.sizing import SMALL_SEGMENT, round_up
from torchkeel.snapshots.fields import WORD


class Driver:
    """Hands out rising addresses, so that both tie-breaks choose alike."""

    def __init__(self, total: int, capacity: int | None = None, base: int = 0x7F << 40) -> None:
        self.total = total
        # What the allocator starts with: less than `total` beside a context or other processes.
        self.capacity = total if capacity is None else capacity
        self._next_address = base

    def place(self, size: int, expandable: bool) -> int:
        """Choose the address of a new segment."""
        address = self._next_address
        self._next_address = (address + round_up(size, SMALL_SEGMENT)) % WORD
        return address

    def release(self, address: int) -> None:
        """The segment at `address` is gone."""
