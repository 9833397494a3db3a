"""Puts an allocator into the state in which a trace began."""

from collections.abc import Callable, Mapping

from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.gpu_allocator.replay.rewind import Home, Start
from torchkeel.snapshots.fields import WORD
from torchkeel.snapshots.model import PoolId


def restore_layout(
    allocator: CachingAllocator,
    pool_number: Callable[[PoolId], int],
    start: Start,
    ages: Mapping[int, int],
) -> set[int]:
    """Recreate the segments, and the blocks that lie in them. Returns those blocks' addresses.

    `ages` ranks segments by their address. Without a rank, the lower one counts as older.
    """
    native, site_of = allocator.native, allocator.sites.number
    held_runs = [held for held in start.held if held.address + held.size < WORD]
    ends = {held.home: held.address + held.size for held in held_runs}  # the last of each
    expandable: dict[Home, int] = {}
    segments = {}
    for held in sorted(
        held_runs, key=lambda held: 0 if held.is_expandable else ages.get(held.address, 0)
    ):
        home, site = held.home, site_of(held.frames)
        cache = pool_number(home.pool_id), home.stream, home.small
        if not held.is_expandable:
            segments[held.address] = native.add_segment(*cache, held.address, held.size, site)
            continue
        if home not in expandable:
            base = start.bases[home]
            reach = min(max(ends[home] - base, 0) + 1, WORD - 1)
            expandable[home] = native.add_expandable(*cache, base, reach)
        segments[held.address] = expandable[home]
        native.map_above(expandable[home], held.address, held.size, site)

    placed = set()
    blocks = list(reversed(start.blocks))
    for held in held_runs:
        while blocks and blocks[-1].address < held.address + held.size:
            block = blocks.pop()
            place = segments[held.address], block.address, min(block.size, WORD - 1)
            if native.allocate_at(*place, block.requested, site_of(block.frames)):
                placed.add(block.address)
    return placed
