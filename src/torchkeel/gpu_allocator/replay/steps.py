"""Turns a trace into what the program asked of the allocator.

The allocator's answers are left out. A segment event gives only an address for the driver to
offer, or shows that the cache was emptied or that the device was full.
"""

from array import array
from collections.abc import Callable, Sequence
from enum import Enum, auto
from typing import Any, NamedTuple

from torchkeel.gpu_allocator import sizing
from torchkeel.gpu_allocator.history import Sites
from torchkeel.gpu_allocator.settings import UNLIMITED, Settings
from torchkeel.snapshots.model import (
    ACQUIRES,
    COMPLETES,
    DEFAULT_POOL,
    RELEASES,
    SEGMENT_ACTIONS,
    Event,
    PoolId,
    Stack,
)
from torchkeel.snapshots.statistics import SMALL_POOL_LIMIT

PoolFinder = Callable[[int, Event], PoolId]


class Rare(Enum):
    """The kinds of step besides plain allocations and frees, each with its subject."""

    DEFER = auto()  # Event: a free that waits for another stream
    COMPLETE = auto()  # Event: that stream has finished
    SQUEEZE = auto()  # Squeeze
    USE_POOL = auto()  # PoolId
    RELEASE_POOL = auto()  # PoolId
    EMPTY_CACHE = auto()  # Event: a release from the default pool, or else from a private one
    OFFER = auto()  # Event: where the driver put a segment


class RareStep(NamedTuple):
    action: Rare
    subject: Any


# An allocation, or a free that completes at once, is its own event.
Step = Event | RareStep


class Squeeze(NamedTuple):
    """A request that found the device full. Its event is an "alloc", or an "oom"."""

    event: Event
    reserved: int  # by the end of the request
    released: int  # on its behalf
    # What the device had left. None if that was enough, so a memory fraction refused it.
    spare: int | None


# `Step`, in native/gpu_core/playback.h, is five words: its kind, address, size, stream and site.
_ALLOCATE, _FREE, _RARE = range(3)
_STEP_WORDS, _SIZE_WORD = 5, 2


def pack(steps: Sequence[Step], sites: Sites) -> bytes:
    """The steps as the compiled allocator plays them. It stops at each rare one."""
    words, site_of = array("Q"), sites.number
    for step in steps:
        if isinstance(step, RareStep):
            words.extend((_RARE, 0, 0, 0, 0))
        elif step.action == "alloc":
            words.extend((_ALLOCATE, step.address, step.size, step.stream, site_of(step.frames)))
        else:
            words.extend((_FREE, step.address, 0, 0, site_of(step.frames)))
    return words.tobytes()


def resized(packed: bytes, sizes: dict[int, int]) -> bytes:
    """The same steps, with other sizes at some positions."""
    words = array("Q", packed)
    for position, size in sizes.items():
        words[position * _STEP_WORDS + _SIZE_WORD] = size
    return words.tobytes()


def event_of(step: Step) -> Event | None:
    subject = step.subject if isinstance(step, RareStep) else step
    event = subject.event if isinstance(subject, Squeeze) else subject
    return event if isinstance(event, Event) else None


class StepReader:
    def __init__(self, settings: Settings, reserved: int) -> None:
        self.steps: list[Step] = []
        self.allocations = 0
        self.squeezes: list[Squeeze] = []
        self.fatal: Squeeze | None = None  # an out-of-memory error that no allocation follows
        self.reserved = self.peak_reserved = reserved
        self._settings = settings
        # Other settings release all of the cache or none of it.
        self._releases_parts = bool(
            settings.max_split_size != UNLIMITED or settings.garbage_collection_threshold
        )
        self._changes: list[Event] = []  # the segment events since the last request or free
        self._created_by: dict[int, Stack] = {}
        self._pool = DEFAULT_POOL
        self._failed_after = -1

    def read(self, trace: Sequence[Event], find_pool: PoolFinder | None) -> None:
        steps, changes = self.steps, self._changes
        # PyTorch can be told to leave either kind of free out of the trace.
        has_requests = any(event.action == "free_requested" for event in trace)
        has_both = has_requests and any(event.action in COMPLETES for event in trace)
        frees = {"free_requested"} if has_requests else COMPLETES
        freeing = None  # the previous event, if it asked for a free
        for index, event in enumerate(trace):
            action = event.action
            if freeing is not None:
                # A free that needn't wait is completed by the same call.
                same_call = event.address == freeing.address and event.frames is freeing.frames
                freeing, asked = None, freeing
                if same_call and action in COMPLETES:
                    continue
                steps[-1] = RareStep(Rare.DEFER, asked)
            if action in frees:
                if changes:
                    self._explain_changes()
                steps.append(event)
                freeing = event if has_both else None
            elif action in ("alloc", "oom") and event.size:
                pool = event.pool_id or (find_pool(index, event) if find_pool else DEFAULT_POOL)
                self.allocations += action == "alloc"
                if changes or action == "oom" or pool != self._pool:
                    self._explain_request(event, pool)
                else:
                    steps.append(event)
            elif action in COMPLETES:
                if changes and not self._continues_request(event):
                    self._explain_changes()
                steps.append(RareStep(Rare.COMPLETE, event))
            elif action in SEGMENT_ACTIONS:
                changes.append(event)
                self.reserved += event.size if action in ACQUIRES else -event.size
                self.peak_reserved = max(self.peak_reserved, self.reserved)
        if freeing is not None:
            steps[-1] = RareStep(Rare.DEFER, freeing)
        self._explain_changes()
        if self._failed_after != self.allocations:
            self.fatal = None

    def _continues_request(self, completion: Event) -> bool:
        """Whether a flush completed this free, after a first try had mapped or released some."""
        last = self._changes[-1]
        return last.action in ACQUIRES or (
            self._releases_parts and last.frames is completion.frames
        )

    def _explain_request(self, request: Event, pool: PoolId) -> None:
        failed = request.action == "oom"
        acquired = [event for event in self._changes if event.action in ACQUIRES]
        forced = [e for e in self._changes if (acquired or failed) and self._was_forced(e, request)]
        # A flush completes frees itself, too late for the lookup that led to it.
        late = []
        if (forced or failed) and self._only_flushed(request, forced):
            while self.steps and self.steps[-1].action is Rare.COMPLETE:
                late.append(self.steps.pop())
        self._explain_changes(forced)
        if pool != self._pool:
            self._pool = pool
            self.steps.append(RareStep(Rare.USE_POOL, pool))
        for event in acquired:
            self._created_by[event.address] = event.frames
        if acquired:
            self.steps.append(RareStep(Rare.OFFER, acquired[-1]))
        if not (forced or failed):
            self.steps.append(request)
            return
        released = sum(event.size for event in forced)
        squeeze = Squeeze(request, self.reserved, released, self._spare(request))
        self.squeezes.append(squeeze)
        self.steps += [RareStep(Rare.SQUEEZE, squeeze), *reversed(late)]
        if failed:
            self.fatal, self._failed_after = squeeze, self.allocations

    def _spare(self, request: Event) -> int | None:
        spare = request.device_free or 0
        if request.limit_bytes is not None:
            spare = max(min(spare, request.limit_bytes - self.reserved), 0)
        needed = sizing.segment_size(request.size, self._settings)
        if self._settings.expandable_segments:
            page = sizing.page_size(request.size <= SMALL_POOL_LIMIT, self._settings)
            needed = sizing.round_up(needed, page)
        return spare if spare < needed else None

    def _only_flushed(self, request: Event, forced: list[Event]) -> bool:
        """Whether the request led to a flush, and no `empty_cache` came just before it."""
        if sum(event.action in RELEASES for event in self._changes) > len(forced):
            return False
        if request.action == "oom":
            return True
        oversize = all(event.size >= self._settings.max_split_size for event in forced)
        return not (oversize or self._settings.garbage_collection_threshold)

    def _was_forced(self, event: Event, request: Event) -> bool:
        """Whether the allocator released this for the request, rather than for `empty_cache`."""
        if event.action not in RELEASES:
            return False
        if not request.frames:
            return request.action == "oom" or self._releases_parts
        # Without stacks for frees, a release has the stack that created its segment.
        ambiguous = self._created_by.get(event.address) is request.frames
        return event.frames is request.frames and not (ambiguous and request.action == "alloc")

    def _explain_changes(self, forced: Sequence[Event] = ()) -> None:
        releases = [event for event in self._changes if event.action in RELEASES]
        self._changes.clear()
        private = {event.pool_id or DEFAULT_POOL for event in releases} - {DEFAULT_POOL}
        self.steps += [RareStep(Rare.RELEASE_POOL, pool_id) for pool_id in sorted(private)]
        skipped = set(map(id, forced))
        by_pool = {e.pool_id or DEFAULT_POOL: e for e in releases if id(e) not in skipped}
        flushes = [by_pool[DEFAULT_POOL]] if DEFAULT_POOL in by_pool else by_pool.values()
        self.steps += [RareStep(Rare.EMPTY_CACHE, event) for event in flushes]
