"""A trace as the compiled allocator keeps it, which is cheap to copy and to send."""

import struct
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torchkeel.snapshots.model import Event, PoolId, Stack

# `Record` and `Action`, in native/gpu_core/history.h
_RECORD = struct.Struct("=4Q4I")
_ACTIONS = (
    *("alloc", "free_requested", "free_completed"),
    *("segment_alloc", "segment_free", "segment_map", "segment_unmap", "oom", "snapshot"),
)
_OUT_OF_MEMORY = _ACTIONS.index("oom")


@dataclass(frozen=True)
class PackedTrace:
    records: bytes
    stacks: Sequence[Any]  # by their numbers in the records, as are the pools
    pools: Sequence[PoolId]

    def __len__(self) -> int:
        return len(self.records) // _RECORD.size

    def as_events(self, convert: Callable[[Any], Stack]) -> list[Event]:
        stacks, pools, events = list(map(convert, self.stacks)), self.pools, []
        for address, size, stream, time, action, site, pool, _ in self._rows():
            free = None
            if action == _OUT_OF_MEMORY:
                address, free = 0, address
            name, frames = _ACTIONS[action], stacks[site]
            fields = name, address, size, stream, time, frames, pools[pool], free, None
            events.append(tuple.__new__(Event, fields))  # thrice as fast as calling `Event`
        return events

    def as_dicts(self) -> list[dict[str, Any]]:
        """In PyTorch's format."""
        return [
            {
                "action": _ACTIONS[action],
                "device_free" if action == _OUT_OF_MEMORY else "addr": address,
                "size": size,
                "stream": stream,
                "time_us": time,
                "pool_id": self.pools[pool],
                "frames": self.stacks[site],
            }
            for address, size, stream, time, action, site, pool, _ in self._rows()
        ]

    def _rows(self) -> Iterator[tuple[int, ...]]:
        return _RECORD.iter_unpack(self.records)
