"""The memory of the virtual devices: the allocator model, made safe for a running program."""

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from torchkeel.base.sizes import MAX_SIZE, format_size
from torchkeel.gpu_allocator.allocator import CachingAllocator
from torchkeel.gpu_allocator.blocks import FREE, Block
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import History, wall_microseconds
from torchkeel.gpu_allocator.out_of_memory import OutOfMemory
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_allocator.snapshots import snapshot
from torchkeel.gpu_allocator.supply import TieBreak
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.snapshots.model import Frame, PoolId
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.stacks import snapshot_frames

_FREED = -1  # the stream of a notice that is a free


class Held(NamedTuple):
    """The live blocks that one stack has allocated."""

    nbytes: int
    blocks: int
    newest: int
    """The address of the latest."""


class _MappingDriver(Driver):
    """Backs each segment with host addresses, so a block's address is its tensor's `data_ptr`."""

    def __init__(self, total: int, capacity: int, findings: Findings) -> None:
        super().__init__(total, capacity)
        self._findings = findings
        self._sizes: dict[int, int] = {}
        self.releases = 0

    def place(self, size: int, expandable: bool) -> int:
        address: int | None = bridge.map(size)
        if address is None:
            raise self._findings.refuse(
                f"an allocation of {format_size(size)}",
                "the system refused that much address space, though it would take no RAM; "
                "check `ulimit -v` and vm.overcommit_memory",
            )
        self._sizes[address] = size
        return address

    def release(self, address: int) -> None:
        bridge.unmap(address, self._sizes.pop(address))
        self.releases += 1

    def is_mapped(self, address: int) -> bool:
        return any(0 <= address - start < size for start, size in self._sizes.items())


class Memory:
    """One allocator per device, under one lock. Use them inside `settled`."""

    def __init__(
        self,
        profile: DeviceProfile,
        findings: Findings,
        *,
        device_count: int,
        settings: Settings | None,
        context_bytes: int,
        keep_going: bool,
        record: bool,
        max_entries: int | None,
    ) -> None:
        total = profile.total_memory
        self._findings = findings
        self._settings = settings
        self._keep_going = keep_going
        self._drivers = [
            _MappingDriver(total, total - context_bytes, findings) for _ in range(device_count)
        ]
        self.allocators = self._make_allocators(settings)
        self.always_records = record
        self._max_entries = max_entries
        self.clock: Callable[[], int] = wall_microseconds  # for the history
        self.histories: list[History] = []
        self.free_observers: list[Callable[[int], object]] = [findings.guessed_sizes.forget]
        # While recording, each gets the device, the address and the length of the trace.
        self.allocation_observers: list[Callable[[int, int, int], object]] = []
        self.blocks: dict[int, tuple[CachingAllocator, Block]] = {}
        self.cublas_workspaces: dict[tuple[int, int, int], object] = {}  # by thread, device, stream
        self.deleted_pools: list[tuple[int, PoolId]] = []  # whose caches are yet to be emptied
        self._earlier_peaks = [(0, 0)] * device_count
        self._started = False
        self._sites: dict[int, Any] = {}
        self._paddings: dict[int, int] = {}
        self._notice_stream = ctypes.c_int64()
        self._lock = threading.RLock()
        os.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._lock.release,
        )

    def start(self) -> None:
        """Read the settings as late as PyTorch does, since scripts set them after importing it."""
        if not self._started:
            if self._settings is None:
                self.allocators = self._make_allocators(Settings.from_environment(os.environ))
            if self.always_records:
                self.record(self._max_entries)
            self._started = True

    @contextlib.contextmanager
    def settled(self) -> Iterator[None]:
        """Hold the lock, with every free so far accounted for."""
        with self._lock:
            self._take_notices()
            yield

    def allocate(self, size: int, device: int, stream: int) -> int:
        """Return a block's address, or raise OutOfMemory."""
        if not self._started:
            self.start()
        allocator = self.allocators[device]
        frames = snapshot_frames() if self.histories else None
        try:
            with self._lock:
                self._take_notices()
                block = allocator.malloc(size, stream, frames)
                self.blocks[block.address] = allocator, block
                for observer in self.allocation_observers if self.histories else ():
                    observer(device, block.address, len(self.histories[device].events))
                return block.address
        except OutOfMemory as error:
            driver = self._drivers[device]
            goes_on = self._keep_going and driver.capacity < MAX_SIZE
            self._findings.overflow(str(error), error.shortage, raised=not goes_on)
            if not goes_on:
                raise
        driver.capacity, allocator.limit = MAX_SIZE, None
        return self.allocate(size, device, stream)

    def keep_cublas_workspace(self, device: int, size: Callable[[], int]) -> None:
        """cuBLAS keeps one for each handle and stream, and each thread has its own handle."""
        key = (threading.get_ident(), device, bridge.current_stream(device))
        if key not in self.cublas_workspaces:
            import torch

            where = torch.device("cuda", device)
            self.cublas_workspaces[key] = torch.empty(size(), dtype=torch.uint8, device=where)

    def free(self, address: int) -> None:
        with self._lock:
            allocator, block = self.blocks.pop(address)
            for observer in self.free_observers:
                observer(address)
            allocator.free(block)
            if address in self._paddings:
                self.free(self._paddings.pop(address))

    def requested(self, address: int) -> int:
        """The bytes that were asked for the live block at `address`, or 0 if there is none."""
        with self.settled():
            return self.blocks[address][1].requested if address in self.blocks else 0

    def pad(self, address: int, size: int) -> None:
        """Allocate `size` bytes that are freed with the block at `address`, unless it has some."""
        import torch

        if self.requested(address) and address not in self._paddings:
            device = self.blocks[address][0].device
            try:
                self._paddings[address] = self.allocate(size, device, bridge.current_stream(device))
            except OutOfMemory as error:
                raise torch.OutOfMemoryError(str(error)) from None

    def padding_of(self, address: int) -> int:
        return self.requested(self._paddings.get(address, 0))

    @property
    def has_paddings(self) -> bool:
        with self.settled():
            return bool(self._paddings)

    def held_by_site(self) -> dict[int, Held]:
        held: dict[int, Held] = {}
        with self.settled():
            for address, (_, block) in self.blocks.items():
                self._sites[site := id(block.frames)] = block.frames
                nbytes, blocks, _newest = held.get(site, (0, 0, 0))
                held[site] = Held(nbytes + block.requested, blocks + 1, address)
        return held

    def frames_of(self, site: int) -> tuple[Frame, ...]:
        return tuple(Frame(**frame) for frame in self._sites[site] or ())

    def layout_hash(self) -> int:
        with self.settled():
            segments = [each for on in self.allocators for each in on.supply.segments]
            free = [(b.address, b.size) for s in segments for b in s.blocks() if b.state is FREE]
            return hash((frozenset((s.address, s.size) for s in segments), frozenset(free)))

    def record_stream(self, address: int, stream: int) -> None:
        with self._lock:
            if address in self.blocks:
                allocator, block = self.blocks[address]
                allocator.record_stream(block, stream)

    @property
    def segments_released(self) -> int:
        return sum(driver.releases for driver in self._drivers)

    def is_mapped(self, address: int) -> bool:
        with self._lock:
            return address in self.blocks or any(d.is_mapped(address) for d in self._drivers)

    def peaks(self, device: int) -> tuple[int, int]:
        """The peak allocated and reserved bytes of the whole run."""
        counters = self.allocators[device].counters.all
        allocated, reserved = self._earlier_peaks[device]
        return (
            max(allocated, counters.allocated_bytes.peak),
            max(reserved, counters.reserved_bytes.peak),
        )

    def reset_peaks(self, device: int) -> None:
        with self.settled():
            self._earlier_peaks[device] = self.peaks(device)
            self.allocators[device].counters.reset_peaks()

    def record(self, max_entries: int | None) -> None:
        with self.settled():
            self.histories = [History(max_entries, lambda: self.clock()) for _ in self.allocators]
            for allocator, history in zip(self.allocators, self.histories, strict=True):
                allocator.record_history(history)

    def stop_recording(self) -> None:
        with self.settled():
            self.histories = []
            for allocator in self.allocators:
                allocator.record_history(None)

    def snapshot(self) -> dict[str, Any]:
        with self.settled():
            return snapshot(*self.allocators)

    def _make_allocators(self, settings: Settings | None) -> list[CachingAllocator]:
        # By age, because the system's choice of addresses must not change a result.
        return [
            CachingAllocator(driver, settings, device=device, tie_break=TieBreak.SEGMENT_AGE)
            for device, driver in enumerate(self._drivers)
        ]

    def _take_notices(self) -> None:
        stream = self._notice_stream
        while self.blocks and (address := bridge.take_notice(stream)):
            if stream.value == _FREED:
                self.free(address)
            else:
                self.record_stream(address, stream.value)
        while self.deleted_pools:
            device, pool = self.deleted_pools.pop()
            self.allocators[device].empty_cache(pool_id=pool)
