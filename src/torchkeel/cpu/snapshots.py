"""Describes the heap, and its history, in PyTorch's snapshot format."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING

from torchkeel.base.ranks import own_rank
from torchkeel.cpu import limits, recording
from torchkeel.cpu.native import native
from torchkeel.snapshots.model import (
    Block,
    Event,
    Frame,
    PeakBlock,
    RecordedPeak,
    Recording,
    Segment,
    Snapshot,
    Stack,
)

if TYPE_CHECKING:
    from torchkeel.cpu._native import _History, _State

_Holders = dict[int, tuple[Stack, int]]  # by address: the stack and the stream that allocated it

_BLOCK_ACTIONS = {"allocate": ["alloc"], "free": ["free_requested", "free_completed"]}
# The heap's own segments grow and shrink by pages, like CUDA's expandable ones.
_EXPANDABLE_ACTIONS = _BLOCK_ACTIONS | {"gain": ["segment_map"], "loss": ["segment_unmap"]}
_PLUGIN_ACTIONS = _BLOCK_ACTIONS | {"gain": ["segment_alloc"], "loss": ["segment_free"]}


def take_snapshot(with_trace: bool = True) -> Snapshot:
    state = native.state(with_trace)
    history, options = state["history"], recording.current()
    details = Recording("cpu", rank=own_rank(), limit_bytes=limits.current().bytes)
    if history is None or options is None:
        return Snapshot(_segments(state, {}), [[]], recording=details)

    stacks = _stacks(history)
    holders = {
        address: (stacks[stack], stream) for address, _, stack, *_, stream in history["live"]
    }
    events = list(_events(history, stacks, state["expandable"], options.skipped_actions))
    surplus = max(len(events) - options.max_entries, 0)
    details = details._replace(
        dropped_events=history["dropped_events"] + surplus, peaks=(_peak(history, stacks),)
    )
    return Snapshot(_segments(state, holders), [events[surplus:]], recording=details)


def _block_size(requested: int) -> int:
    return -(-requested // native.ALIGNMENT) * native.ALIGNMENT


def _stacks(history: _History) -> list[Stack]:
    frames = [Frame(*frame) for frame in history["frames"]]
    stacks = [tuple(frames[index] for index in stack) for stack in history["stacks"]]
    unique: dict[Stack, Stack] = {}  # several calls on one line give equal stacks
    return [unique.setdefault(stack, stack) for stack in stacks]


def _segments(state: _State, holders: _Holders) -> list[Segment]:
    live = deque(sorted(state["allocations"]))
    return [
        Segment(
            0,
            address,
            size,
            tuple(_blocks(address, address + size, live, holders)),
            segment_type=pool,
            is_expandable=state["expandable"],
        )
        for address, size, pool in sorted(state["segments"])
    ]


def _blocks(
    begin: int, end: int, live: deque[tuple[int, int]], holders: _Holders
) -> Iterator[Block]:
    """Takes the live blocks up to `end`, and fills the gaps between them."""
    while live and live[0][0] < end:
        address, requested = live.popleft()
        if begin < address:
            yield Block(begin, address - begin, 0, "inactive")
        size = _block_size(requested)
        yield Block(address, size, requested, "active_allocated", *holders.get(address, ((), 0)))
        begin = address + size
    if begin < end:
        yield Block(begin, end - begin, 0, "inactive")


def _events(
    history: _History, stacks: list[Stack], expandable: bool, skipped: frozenset[str]
) -> Iterator[Event]:
    actions = _EXPANDABLE_ACTIONS if expandable else _PLUGIN_ACTIONS
    for action, address, size, stack, time_us, available, stream in history["events"]:
        if action != "out_of_memory":
            for name in actions[action]:
                if name not in skipped:
                    yield Event(name, address, size, stream, time_us, stacks[stack])
        elif "oom" not in skipped:
            limit = address or None
            yield Event("oom", 0, size, stream, time_us, stacks[stack], None, available, limit)


def _peak(history: _History, stacks: list[Stack]) -> RecordedPeak:
    blocks = (
        PeakBlock(
            address,
            _block_size(size),
            size,
            born,
            stacks[stack],
            died or None,
            stacks[last],
            stream,
        )
        for address, size, stack, born, last, died, stream in sorted(history["held_at_peak"])
    )
    return RecordedPeak(0, *history["peak"], tuple(blocks))
