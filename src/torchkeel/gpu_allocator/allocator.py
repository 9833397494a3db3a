"""PyTorch's caching allocator for one device. native/gpu_core places the blocks; this tells it each
back end's rules, and puts its answers into PyTorch's words."""

from enum import Enum
from typing import Any, Literal, NamedTuple

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.gpu_allocator import out_of_memory, sizing
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import Frames, History, Sites
from torchkeel.gpu_allocator.out_of_memory import OutOfMemory, Shortage
from torchkeel.gpu_allocator.private_pools import Pools
from torchkeel.gpu_allocator.settings import UNLIMITED, Settings
from torchkeel.gpu_core import native
from torchkeel.snapshots.model import DEFAULT_POOL, PoolId
from torchkeel.snapshots.packed import PackedTrace
from torchkeel.snapshots.statistics import SMALL_POOL_LIMIT

Backend = Literal["cuda", "xpu"]

# In the order of `statistics`, in native/gpu_core/bind_allocator.cpp.
GAUGES = (
    *("active", "active_bytes", "allocated_bytes", "allocation", "inactive_split"),
    *("inactive_split_bytes", "requested_bytes", "reserved_bytes", "segment"),
)
_SCOPES = ("all", "small_pool", "large_pool")
_TALLIES = (
    *("num_alloc_retries", "num_ooms", "num_oom_rejections"),
    *("num_sync_all_streams", "num_device_alloc", "num_device_free"),
)
_LARGEST = 1 << 62  # sizes are cut to this, so that sums of two fit in 64 bits


class TieBreak(Enum):
    """Which of several free blocks of one size is taken."""

    ADDRESS = "address"  # the lowest: XPU, and CUDA until spring 2026
    SEGMENT_AGE = "segment_age"  # the one in the oldest segment


class Stat(NamedTuple):
    """A quantity that rises and falls. `allocated` and `freed` total its rises and its falls."""

    current: int = 0
    peak: int = 0
    allocated: int = 0
    freed: int = 0


class Block(NamedTuple):
    address: int
    size: int


class CachingAllocator:
    """Places blocks as PyTorch would. Streams are ints, and `frames` only label the history."""

    def __init__(
        self,
        driver: Driver,
        settings: Settings | None = None,
        *,
        backend: Backend = "cuda",
        device: int = 0,
        tie_break: TieBreak = TieBreak.ADDRESS,
        sites: Sites | None = None,
    ) -> None:
        settings = settings or Settings()
        self.backend, self.device, self.sites = backend, device, sites or Sites()
        self.total = min(driver.total, _LARGEST)
        self.native = native.Allocator(tie_break is TieBreak.SEGMENT_AGE)
        self.native.driver.total = self.total
        self.native.driver.place, self.native.driver.release = driver.place, driver.release
        self.set_capacity(driver.capacity)
        self._cuda = backend == "cuda"
        self._first_max_split_size = settings.as_snapshot()["max_split_size"]
        self.pools = Pools(self.native, is_cuda=self._cuda)
        self.configure(settings)
        if self.settings.memory_fraction < 1:
            self.set_memory_fraction(self.settings.memory_fraction)

    @property
    def allocated(self) -> Stat:
        return Stat(*self.native.allocated)

    @property
    def reserved(self) -> Stat:
        return Stat(*self.native.reserved)

    @property
    def limit(self) -> int | None:
        """The reserved bytes that a memory fraction allows."""
        return self.native.limit

    def configure(self, settings: Settings) -> None:
        self.settings = settings = settings if self._cuda else settings.for_xpu()
        policy = self.native.policy
        policy.min_block, policy.small_limit = sizing.MIN_BLOCK, SMALL_POOL_LIMIT
        policy.small_segment = sizing.SMALL_SEGMENT
        policy.own_segment_from = sizing.OWN_SEGMENT_FROM
        policy.large_segment = min(settings.large_segment_size, _LARGEST)
        policy.max_split_size = min(settings.max_split_size, UNLIMITED)
        policy.max_non_split_rounding = min(settings.max_non_split_rounding, _LARGEST)
        policy.divisions = [min(each, _LARGEST) for each in settings.divisions]
        policy.garbage_collection_threshold = settings.garbage_collection_threshold
        allowed = int(settings.memory_fraction * self.total)
        policy.reject_above = allowed if settings.throw_on_cudamalloc_oom else None
        policy.expandable = settings.expandable_segments
        policy.flushes_while_capturing = not self._cuda

    def set_capacity(self, capacity: int) -> None:
        """Change what the allocator can have, even to more than the device's total."""
        self.native.driver.capacity = min(max(capacity, 0), _LARGEST)

    def set_memory_fraction(self, fraction: float) -> None:
        if not 0 <= fraction <= 1:
            raise UsageError(f"a memory fraction must be from 0 to 1, not {fraction}")
        allowed = fraction * self.total
        if not self._cuda:
            self.native.limit = int(allowed)
        else:
            self.native.limit = None if fraction == 1 else int(allowed + 0.5)

    def record_history(self, history: History | None) -> None:
        """Start a new trace, or stop and drop it."""
        self.native.record(history and (history.max_entries or UNLIMITED))
        if history and history.clock:
            self.native.set_clock(history.clock)

    def trace(self, first: int = 0, most: int = UNLIMITED) -> PackedTrace:
        """The latest `most` events that are still kept, from the one numbered `first` on."""
        records = self.native.records(first, most)
        return PackedTrace(records, self.sites.stacks.copy(), self.pools.ids.copy())

    def malloc(
        self,
        requested: int,
        stream: int = 0,
        frames: Frames = None,
        pool_id: PoolId | None = None,
        name: int | None = None,
    ) -> Block:
        """Allocate a positive number of bytes, or raise OutOfMemory.

        `pool_id` overrides the scopes. The block is known by `name`, or else by its address.
        """
        if requested <= 0:
            raise UsageError("an empty allocation is a null pointer, and takes no block")
        pool = None if pool_id is None else self.pool_number(pool_id)
        size, site = min(requested, _LARGEST), self.sites.number(frames)
        try:
            return Block(*self.native.allocate(size, stream, site, pool, name))
        except native.Refusal as refusal:
            raise self.out_of_memory(str(refusal), requested) from None

    def free(self, block: Block, frames: Frames = None) -> None:
        if not self.native.free(block.address, self.sites.number(frames)):
            raise UsageError(f"can't free the block at {block.address:#x}: it is not allocated")

    def empty_cache(self, frames: Frames = None, pool_id: PoolId = DEFAULT_POOL) -> None:
        """Release what is unused: everywhere, or in one private pool that has no users."""
        if pool_id in self.pools.numbers:
            self.native.empty_cache(self.sites.number(frames), self.pools.numbers[pool_id])

    def pool_number(self, pool_id: PoolId) -> int:
        """The number of a pool that is about to be allocated from."""
        expands = self.settings.expandable_segments
        if expands and not self._cuda and self.pools[pool_id].custom_allocator:
            raise UnsupportedError("an XPU pool with its own allocator can't be expandable")
        return self.pools.numbers[pool_id]

    def tallies(self) -> dict[str, int]:
        """The counts of events, even those that the back end's statistics leave out."""
        return dict(zip(_TALLIES, self.native.statistics()[2], strict=True))

    def stats(self) -> dict[str, Any]:
        """What `memory_stats_as_nested_dict` returns."""
        gauges, (allocations, segments), tallies, by_pool = self.native.statistics()
        stats = {
            **dict(zip(_TALLIES, tallies, strict=True)),
            **dict(zip(GAUGES, map(_by_scope, gauges), strict=True)),
            "max_split_size": self._first_max_split_size,
            "oversize_allocations": Stat(*allocations)._asdict(),
            "oversize_segments": Stat(*segments)._asdict(),
            "reserved_bytes_by_private_pools": {
                self.pools.ids[pool]: _by_scope(gauge) for pool, gauge in by_pool
            },
        }
        if not self._cuda:
            stats |= dict.fromkeys({*_TALLIES, "max_split_size"} - {"num_alloc_retries"}, 0)
        return stats

    def out_of_memory(self, refusal: str, requested: int) -> OutOfMemory:
        """The error for a request that the compiled allocator has just refused."""
        size = requested if refusal == "too_large" else sizing.block_size(requested, self.settings)
        shortage = Shortage(
            backend=self.backend,
            device=self.device,
            requested=requested,
            segment_size=sizing.segment_size(size, self.settings),
            total=self.total,
            free=self.native.available,
            limit=self.limit,
            expandable=self.settings.expandable_segments,
            allocated=self.allocated.current,
            reserved=self.reserved.current,
            cached_in_private_pools=self.native.cached_in_private_pools(),
        )
        if refusal == "too_large":
            return out_of_memory.too_large(shortage)
        return out_of_memory.rejected(shortage) if refusal == "rejected" else OutOfMemory(shortage)


def _by_scope(gauge: list[list[int]]) -> dict[str, dict[str, int]]:
    return {scope: Stat(*stat)._asdict() for scope, stat in zip(_SCOPES, gauge, strict=True)}
