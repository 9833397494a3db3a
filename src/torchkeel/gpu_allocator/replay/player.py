"""Plays a script on the model."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, cast

from sortedcontainers import SortedDict

from torchkeel.gpu_allocator.allocator import Backend, CachingAllocator, TieBreak
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import Frames, History
from torchkeel.gpu_allocator.out_of_memory import OutOfMemory, Shortage
from torchkeel.gpu_allocator.replay.restore import restore_layout
from torchkeel.gpu_allocator.replay.script import Script
from torchkeel.gpu_allocator.replay.steps import Rare, RareStep, Squeeze, event_of, resized
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_core import native
from torchkeel.snapshots.fields import WORD
from torchkeel.snapshots.model import DEFAULT_POOL, Event, PoolId

_UNBOUNDED = 1 << 62
_UNKNOWN_TOTAL = 1 << 42  # so large that a fraction of it limits nothing
_NEVER_SERVED = WORD - 1  # the name of a request that got no address in the recording


@dataclasses.dataclass(frozen=True)
class Setup:
    """The conditions of one run."""

    settings: Settings
    backend: Backend
    tie_break: TieBreak = TieBreak.ADDRESS
    ages: Mapping[int, int] = dataclasses.field(default_factory=dict)  # see restore_layout
    capacity: int | None = None
    total: int | None = None  # what a memory fraction applies to
    as_recorded: bool = False  # the device is full where the trace shows that it was
    repack: bool = False  # inherited blocks are allocated afresh, not put where they were


@dataclasses.dataclass(frozen=True)
class Failure:
    allocation: int  # how many of the trace's allocations came before
    event: Event | None  # None if the inherited blocks didn't fit
    shortage: Shortage


@dataclasses.dataclass(frozen=True)
class Outcome:
    setup: Setup
    peak_allocated: int
    peak_reserved: int
    matched: int
    retries: int
    device_allocations: int
    limit: int | None  # from a memory fraction
    failure: Failure | None


class Player:
    """The compiled allocator knows each block by the address that it had in the recording."""

    def __init__(self, script: Script, setup: Setup, sizes: Sequence[int] | None = None) -> None:
        """`sizes` replace those of the trace's allocations, in their order."""
        self._script, self._setup = script, setup
        self._sizes = dict(zip(script.allocation_positions, sizes, strict=True)) if sizes else {}
        self._driver = _RecordedDriver(script, setup)
        self.allocator = CachingAllocator(
            self._driver,
            setup.settings,
            backend=setup.backend,
            device=script.device,
            tie_break=setup.tie_break,
            sites=script.sites,
        )
        self._native, self._playback = self.allocator.native, native.Playback()
        self._native.streams_lag = True
        if setup.as_recorded and setup.settings.garbage_collection_threshold:
            self._native.limit = _UNBOUNDED  # blocks age only under a limit
        self._pool_id = DEFAULT_POOL

    def play(self, *, until_mismatch: bool = False, history: History | None = None) -> Outcome:
        """Play to the end, or to the first failure."""
        failure, playback, has_begun = None, self._playback, False
        try:
            self._restore()
            has_begun = True
            self.allocator.record_history(history)
            self._play_steps(until_mismatch)
        except OutOfMemory as error:
            event = event_of(self._script.steps[playback.position]) if has_begun else None
            free, limit = self._room_at_failure(event, error.shortage.free)
            shortage = dataclasses.replace(error.shortage, free=free, limit=limit)
            failure = Failure(playback.served, event, shortage)
        tallies = self.allocator.tallies()
        return Outcome(
            setup=self._setup,
            peak_allocated=self.allocator.allocated.peak,
            peak_reserved=self.allocator.reserved.peak,
            matched=playback.matched,
            retries=tallies["num_alloc_retries"],
            device_allocations=tallies["num_device_alloc"],
            limit=self._limit,
            failure=failure,
        )

    def record(self) -> list[Event]:
        """Play, and return the new trace. Each event has the time of the one that caused it."""
        self.play(history=History(clock=None))  # so its time is the position of its step
        events = self.allocator.trace().as_events(tuple)
        for index, event in enumerate(events):
            cause = event_of(self._script.steps[event.time_us or 0])
            events[index] = Event(*event[:4], cause and cause.time_us, *event[5:])
            if event.action == "oom":
                free, limit = self._room_at_failure(cause, event.device_free or 0)
                events[index] = events[index]._replace(device_free=free, limit_bytes=limit)
        return events

    def follow_ties(self) -> set[tuple[int, int]]:
        """Settle ties between inherited segments as the recording did. Returns who lost to whom."""
        self._playback.inherited = len(self._script.start.held)
        self.play(until_mismatch=True)
        return self._playback.losers_and_winners

    @property
    def _limit(self) -> int | None:
        return self.allocator.limit if self._setup.total else None

    def _room_at_failure(self, cause: Event | None, free: int) -> tuple[int, int | None]:
        """The free bytes and the limit. As recorded, our driver only pretends to be full."""
        if self._setup.as_recorded and cause and cause.action == "oom":
            return cause.device_free or 0, cause.limit_bytes
        return free, self._limit

    def _restore(self) -> None:
        allocator, start, placed = self.allocator, self._script.start, set()
        if not self._setup.repack:
            placed = restore_layout(allocator, self._pool_number, start, self._setup.ages)
        # What outlives the trace, such as weights, was most likely allocated first.
        for block in sorted(start.blocks, key=lambda block: not block.survives):
            if block.address not in placed:
                self._pool_number(block.pool_id)
                request = block.requested, block.stream, block.frames, block.pool_id
                allocator.malloc(*request, name=block.address)
        for block in start.blocks:
            if block.pending:
                self._defer(block.address, None)
        self._native.reset_peaks()
        self._native.reset_accumulated()

    def _play_steps(self, until_mismatch: bool) -> None:
        playback, steps, packed = self._playback, self._script.steps, self._script.packed_steps
        packed = resized(packed, self._sizes) if self._sizes else packed
        try:
            while playback.play(self._native, packed, self._pool_number(), until_mismatch):
                self._play_rare_step(*cast(RareStep, steps[playback.position]))
                playback.position += 1
        except native.Refusal as refusal:
            size = self._size_of(cast(Event, steps[playback.position]))
            raise self.allocator.out_of_memory(str(refusal), size) from None

    def _play_rare_step(self, action: Rare, subject: Any) -> None:
        match action:
            case Rare.OFFER:
                self._driver.offer = subject
            case Rare.DEFER:
                self._defer(subject.address, subject.frames)
            case Rare.COMPLETE:
                self._native.synchronize(_stream_for(subject.address))
                self._native.poll(self._script.sites.number(subject.frames))
            case Rare.EMPTY_CACHE:
                self.allocator.empty_cache(subject.frames, subject.pool_id or DEFAULT_POOL)
            case Rare.USE_POOL:
                self._pool_id = subject
            case Rare.RELEASE_POOL:
                self._native.pool(self._pool_number(subject)).users = 0
            case Rare.SQUEEZE:
                self._squeeze(subject)

    def _pool_number(self, pool_id: PoolId | None = None) -> int:
        """Of the pool in use, by default. A pool is created when it is first named."""
        pool_id, pools = pool_id or self._pool_id, self.allocator.pools
        if pool_id not in pools.numbers:
            pools.acquire(pool_id, custom_allocator=pool_id in self._script.fixed_pools)
        return self.allocator.pool_number(pool_id)

    def _size_of(self, request: Event) -> int:
        return self._sizes.get(self._playback.position, request.size)

    def _defer(self, address: int, frames: Frames) -> None:
        self._native.record_stream(address, _stream_for(address))
        self._native.free(address, self._script.sites.number(frames))

    def _squeeze(self, squeeze: Squeeze) -> None:
        allocator, setup, event = self.allocator, self._setup, squeeze.event
        site, is_fatal = self._script.sites.number(event.frames), squeeze is self._script.fatal
        if setup.as_recorded:
            if setup.settings.garbage_collection_threshold and event.action == "alloc":
                self._native.collect_garbage(min(squeeze.released, _UNBOUNDED), site)
            allocator.set_capacity(squeeze.reserved)
        name = event.address if event.action == "alloc" else _NEVER_SERVED
        request = self._size_of(event), event.stream, event.frames, self._pool_id, name
        try:
            block = allocator.malloc(*request)
        except OutOfMemory:
            if event.action == "oom" and not is_fatal:
                # The program caught it. Where it reserved addresses in vain shows only later.
                self._native.drop_unmapped(self._pool_number(), event.stream)
                return
            if event.action == "oom" or not setup.as_recorded:
                raise
            # The model has strayed from the recording, which did find room.
            allocator.set_capacity(_UNBOUNDED)
            block = allocator.malloc(*request)
        finally:
            allocator.set_capacity(setup.capacity or _UNBOUNDED)

        if event.action == "alloc":
            self._playback.served += 1
            self._playback.matched += block.address == event.address
        elif not is_fatal:
            self._native.free(name, site)  # the rest of the trace did without it


def _stream_for(address: int) -> int:
    """A trace says when a free completed, not which stream it waited for: each gets its own."""
    return ~address % WORD


class _RecordedDriver(Driver):
    """Puts a segment where the real driver put its latest one, if that place is free."""

    def __init__(self, script: Script, setup: Setup) -> None:
        # Invented addresses lie above those of any 48-bit address space.
        super().__init__(setup.total or _UNKNOWN_TOTAL, setup.capacity or _UNBOUNDED, base=1 << 56)
        self.offer: Event | None = None
        self._as_recorded = setup.as_recorded
        held = [] if setup.repack else script.start.held
        self._ends = SortedDict(
            (h.address, h.address + h.size) for h in held if not h.is_expandable
        )

    def place(self, size: int, expandable: bool) -> int:
        offer, self.offer = self.offer, None
        # Under other conditions we may need a segment where the real one only grew.
        if offer is not None and expandable and offer.action == "segment_map" and self._as_recorded:
            return offer.address
        if offer is None or expandable or not self._is_free(offer.address, size):
            address = super().place(size, expandable)
        else:
            address = offer.address
        self._ends[address] = address + size
        return address

    def release(self, address: int) -> None:
        self._ends.pop(address, None)

    def _is_free(self, address: int, size: int) -> bool:
        below = self._ends.irange(maximum=address + size - 1, reverse=True)
        return all(self._ends[start] <= address for start in itertools.islice(below, 1))
