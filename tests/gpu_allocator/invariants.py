"""What must hold of the allocator between any two calls."""

import itertools
from typing import NamedTuple

from torchkeel.gpu_allocator.sizing import MIN_BLOCK, page_size
from torchkeel.gpu_allocator.snapshots import ALLOCATED, FREE, PENDING, UNMAPPED


class Block(NamedTuple):
    address: int
    size: int
    requested: int
    state: int
    segment: int
    is_small: bool
    is_expandable: bool
    is_split: bool


def check(allocator):
    segments = [
        [Block(*row[:4], number, is_small, is_expandable, len(rows) > 1) for row in rows]
        for number, _, _, is_small, is_expandable, _, rows in allocator.native.segments()
    ]
    for segment in segments:
        check_segment(segment, allocator.settings)
    blocks = sorted(block for segment in segments for block in segment)
    for lower, upper in itertools.pairwise(blocks):
        assert lower.address + lower.size <= upper.address

    stats = allocator.stats()
    for scope, small in [("all", None), ("small_pool", True), ("large_pool", False)]:
        own = [block for block in blocks if small in (None, block.is_small)]
        for name, count in recount(own).items():
            stat = stats[name][scope]
            assert stat["current"] == count, (name, scope)
            assert stat["peak"] >= count
    assert allocator.native.live_blocks == stats["allocation"]["all"]["current"]
    assert allocator.reserved.current <= allocator.native.driver.capacity


def check_segment(blocks, settings):
    for lower, upper in itertools.pairwise(blocks):
        assert lower.address + lower.size == upper.address
        assert not (lower.state == upper.state and lower.state in (FREE, UNMAPPED))
    for block in blocks:
        assert block.size > 0
        assert block.size % MIN_BLOCK == 0
        if block.state == UNMAPPED:
            page = page_size(block.is_small, settings)
            assert (block.address - blocks[0].address) % page == 0
            assert block.size % page == 0
        elif block.state != FREE:
            assert block.requested <= block.size


def recount(blocks):
    allocated = [block for block in blocks if block.state == ALLOCATED]
    active = [block for block in blocks if block.state in (ALLOCATED, PENDING)]
    fixed = [block for block in blocks if not block.is_expandable]
    splinters = [block for block in fixed if block.state == FREE and block.is_split]
    return {
        "allocation": len(allocated),
        "allocated_bytes": sum(block.size for block in allocated),
        "active": len(active),
        "active_bytes": sum(block.size for block in active),
        "requested_bytes": sum(block.requested for block in active),
        "segment": len({block.segment for block in fixed}),
        "reserved_bytes": sum(block.size for block in blocks if block.state != UNMAPPED),
        "inactive_split": len(splinters),
        "inactive_split_bytes": sum(block.size for block in splinters),
    }
