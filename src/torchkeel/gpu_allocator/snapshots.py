"""The allocators' state and traces in the format of PyTorch's snapshots."""

import itertools
from collections.abc import Iterator
from operator import itemgetter
from typing import Any

from torchkeel.gpu_allocator.allocator import CachingAllocator

# `State`, in native/gpu_core/blocks.h. The first three have words in PyTorch's snapshots.
ALLOCATED, PENDING, FREE, UNMAPPED = range(4)
_STATES = ("active_allocated", "active_pending_free", "inactive")


def snapshot(*allocators: CachingAllocator, packed: bool = False) -> dict[str, Any]:
    """What `torch.cuda.memory._snapshot` returns, for the devices of one process.

    With `packed`, each trace is a PackedTrace, which `from_dict` also reads.
    """
    traces: list[Any] = [[] for _ in range(1 + max(each.device for each in allocators))]
    segments = []
    for allocator in allocators:
        # Read together and converted afterwards, so that other threads hardly get in between.
        trace, rows = allocator.trace(), allocator.native.segments()
        allocator.native.note_snapshot()
        traces[allocator.device] = trace if packed else trace.as_dicts()
        segments += _describe(allocator, rows)
    return {
        "segments": segments,
        "device_traces": traces,
        "allocator_settings": _settings_of(allocators[0]),
        "external_annotations": [],
    }


def _settings_of(allocator: CachingAllocator) -> dict[str, Any]:
    """XPU's are fewer, which is how a replay tells its snapshots from CUDA's."""
    settings = allocator.settings
    if allocator.backend == "cuda":
        return settings.as_snapshot()
    return {
        "PYTORCH_ALLOC_CONF": settings.text,
        "expandable_segments": settings.expandable_segments,
    }


def segments_of(allocator: CachingAllocator) -> list[dict[str, Any]]:
    """What `memory_snapshot` returns."""
    return _describe(allocator, allocator.native.segments())


def _describe(allocator: CachingAllocator, rows: list[Any]) -> list[dict[str, Any]]:
    stacks, described = allocator.sites.stacks, []
    for _, pool, stream, is_small, is_expandable, site, all_blocks in rows:
        for run in _mapped_runs(all_blocks):
            blocks = [
                {
                    "address": address,
                    "size": size,
                    "requested_size": requested,
                    "state": _STATES[state],
                    "frames": stacks[block_site],
                }
                for address, size, requested, state, block_site in run
            ]
            active = [block for block in blocks if block["state"] != _STATES[FREE]]
            allocated = [block for block in active if block["state"] == _STATES[ALLOCATED]]
            described.append(
                {
                    "device": allocator.device,
                    "address": blocks[0]["address"],
                    "total_size": sum(block["size"] for block in blocks),
                    "allocated_size": sum(block["size"] for block in allocated),
                    "active_size": sum(block["size"] for block in active),
                    "requested_size": sum(block["requested_size"] for block in active),
                    "stream": stream,
                    "segment_type": "small" if is_small else "large",
                    "segment_pool_id": allocator.pools.ids[pool],
                    "is_expandable": is_expandable,
                    "frames": stacks[site],
                    "blocks": blocks,
                }
            )
    return sorted(described, key=itemgetter("address"))


def _mapped_runs(blocks: list[Any]) -> Iterator[list[Any]]:
    """As in PyTorch, each mapped run of an expandable segment counts as a segment."""
    for is_unmapped, run in itertools.groupby(blocks, lambda block: block[3] == UNMAPPED):
        if not is_unmapped:
            yield list(run)
