"""Everything that a snapshot tells about one device's run, ready to be played again."""

import bisect
import dataclasses
from functools import cached_property
from operator import attrgetter

from torchkeel.base.errors import InputError, UsageError
from torchkeel.gpu_allocator.allocator import Backend
from torchkeel.gpu_allocator.history import Sites
from torchkeel.gpu_allocator.replay.rewind import Start, by_address, rewind
from torchkeel.gpu_allocator.replay.steps import (
    PoolFinder,
    Squeeze,
    Step,
    StepReader,
    event_of,
    pack,
)
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.snapshots.model import (
    DEFAULT_POOL,
    PAGE_ACTIONS,
    SEGMENT_ACTIONS,
    Event,
    PoolId,
    Snapshot,
)


@dataclasses.dataclass
class Script:
    device: int
    backend: Backend
    settings: Settings
    start: Start
    steps: list[Step]
    on_gpu: bool  # False for our CPU recordings, whose segments follow other rules
    allocations: int
    squeezes: list[Squeeze]
    fatal: Squeeze | None  # an out-of-memory error that no allocation follows
    peak_reserved: int  # as recorded
    limit: int | None  # known if torchkeel made the recording
    stopped_early: bool  # the program went on between the last event and the snapshot
    fixed_pools: set[PoolId]  # private pools that didn't expand, having their own allocator
    sites: Sites = dataclasses.field(default_factory=Sites)

    @cached_property
    def packed_steps(self) -> bytes:
        return pack(self.steps, self.sites)

    @cached_property
    def allocation_positions(self) -> list[int]:
        """Where the trace's allocations are among the steps."""
        events = enumerate(map(event_of, self.steps))
        return [position for position, event in events if event and event.action == "alloc"]


def read_script(snapshot: Snapshot, device: int) -> Script:
    trace, final = snapshot.trace_of(device), snapshot.segments_of(device)
    device_type = snapshot.recording.device_type if snapshot.recording else None
    on_gpu = device_type != "cpu"
    if not on_gpu:
        trace = [event for event in trace if event.action not in SEGMENT_ACTIONS]
    settings = _recorded_settings(snapshot, device) if on_gpu else Settings()
    start = rewind(trace, final, settings)
    if not on_gpu:
        start.held = []

    reader = StepReader(settings, sum(held.size for held in start.held))
    reader.read(trace, _pool_finder(snapshot, device))
    fixed_pools = {segment.pool_id for segment in final if not segment.is_expandable}
    # XPU's snapshots have only the settings that its allocator heeds.
    like_xpu = (
        "PYTORCH_ALLOC_CONF" in snapshot.settings and "max_split_size" not in snapshot.settings
    )
    return Script(
        device=device,
        backend="xpu" if device_type == "xpu" or (like_xpu and device_type is None) else "cuda",
        settings=settings,
        start=start,
        steps=reader.steps,
        on_gpu=on_gpu,
        allocations=reader.allocations,
        squeezes=reader.squeezes,
        fatal=reader.fatal,
        peak_reserved=reader.peak_reserved,
        limit=snapshot.recording.limit_bytes if snapshot.recording else None,
        stopped_early=_stopped_early(snapshot, device),
        fixed_pools=fixed_pools - {DEFAULT_POOL} if settings.expandable_segments else set(),
    )


def _recorded_settings(snapshot: Snapshot, device: int) -> Settings:
    # The segments know better than the settings: old versions store none, and some platforms
    # accept expandable_segments but ignore it.
    recorded = dict(snapshot.settings)
    kinds = {segment.is_expandable for segment in snapshot.segments_of(device)}
    actions = map(attrgetter("action"), snapshot.trace_of(device))
    if True in kinds or not PAGE_ACTIONS.isdisjoint(actions):
        recorded["expandable_segments"] = True
    elif kinds:
        recorded["expandable_segments"] = False
    try:
        return Settings.from_snapshot(recorded)
    except UsageError as error:
        raise InputError(f"the snapshot's allocator settings are malformed: {error}") from None


def _stopped_early(snapshot: Snapshot, device: int) -> bool:
    last_events = by_address(snapshot.trace_of(device))
    segments = snapshot.segments_of(device)
    active = {b.address for segment in segments for b in segment.blocks if b.state != "inactive"}
    return any(e.action == "alloc" and e.address not in active for e in last_events.values())


def _pool_finder(snapshot: Snapshot, device: int) -> PoolFinder | None:
    """Older events name no pool, but the segment that they lie in may be there at the end."""
    private = [s for s in snapshot.segments_of(device) if s.pool_id != DEFAULT_POOL]
    if not private:
        return None
    starts = [segment.address for segment in private]
    trace = snapshot.trace_of(device)
    born = {e.address: index for index, e in enumerate(trace) if e.action == "segment_alloc"}

    def find(index: int, event: Event) -> PoolId:
        segment = private[bisect.bisect(starts, event.address) - 1]
        inside = 0 <= event.address - segment.address < segment.total_size
        return segment.pool_id if inside and index > born.get(segment.address, -1) else DEFAULT_POOL

    return find
