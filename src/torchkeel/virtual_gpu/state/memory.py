"""The memory of the virtual devices. The compiled core allocates, and asks here when stuck."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from torchkeel.base.sizes import MAX_SIZE, format_size
from torchkeel.gpu_allocator.allocator import CachingAllocator, TieBreak
from torchkeel.gpu_allocator.driver import Driver
from torchkeel.gpu_allocator.history import Frames, History, Sites
from torchkeel.gpu_allocator.settings import Settings
from torchkeel.gpu_allocator.snapshots import snapshot
from torchkeel.gpu_core import native
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.snapshots.model import Frame, Stack
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.state import stacks
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.stacks import NO_MODULE, WORKSPACE_MODULE

if TYPE_CHECKING:
    from torchkeel.virtual_gpu.state.modules import ModuleTracker

_NO_LIMIT = 2**64 - 1
_as_dict = functools.cache(Frame._asdict)


class Memory:
    """One allocator for each device. Frees are queued, so read them inside `settled`."""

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
        self._findings, self._device_count = findings, device_count
        self._sites = Sites()
        self._site_numbers: dict[Stack, int] = {}
        self.always_records = record
        self._max_entries = max_entries
        self.modules: ModuleTracker | None = None  # set before the first allocation, or never
        self._workspaces: dict[tuple[int, str, int, int], int] = {}
        self._earlier_peaks = [(0, 0)] * device_count
        self.configure(profile, settings, context_bytes, keep_going)
        self.first_event_time: float | None = None  # of a recorded allocation, since the epoch
        self._lock = threading.RLock()
        os.register_at_fork(
            before=self._lock.acquire,
            after_in_parent=self._lock.release,
            after_in_child=self._lock.release,
        )

    def configure(
        self,
        profile: DeviceProfile,
        settings: Settings | None,
        context_bytes: int,
        keep_going: bool,
    ) -> None:
        """Make new allocators. The old ones must have allocated nothing."""
        self.profile, self._settings, self._keep_going = profile, settings, keep_going
        self._driver = Driver(profile.total_memory, profile.total_memory - context_bytes)
        self.allocators = self._make_allocators(settings)
        self._started = False
        native.remove_devices()

    def start(self) -> None:
        """Read the settings as late as PyTorch does, since scripts set them after importing it."""
        with self._lock:
            if self._started:
                return
            if self._settings is None:
                settings = Settings.from_environment(os.environ)
                self.allocators = self._make_allocators(settings)
            stacks.prepare_reader()
            # It is the segment that the driver refuses, and those grow by 2 MiB.
            bridge.limit_allocations(self.profile.max_allocation >> 21 << 21 or _NO_LIMIT)
            if self.always_records:
                self.record(self._max_entries)
            for allocator in self.allocators:
                native.add_device(allocator.native)
            self._started = True

    @contextlib.contextmanager
    def settled(self) -> Iterator[None]:
        """Account for every free so far. Other threads may still allocate meanwhile."""
        with self._lock:
            native.settle()
            yield

    def allocate(self, size: int, device: int, stream: int, module: int = NO_MODULE) -> int:
        """The address of a block that no tensor owns."""
        while not (address := native.allocate(size, device, stream, module)):
            self.clear_obstacle(size, device)
        return address

    def clear_obstacle(self, size: int, device: int) -> None:
        """Remove what stopped this thread's latest request, or raise PyTorch's error for it."""
        kind, subject = native.obstacle()
        if kind == "no_allocator":
            self.start()
        elif kind == "new_stack":
            self._describe_stack(subject)
        elif kind == "new_module":
            assert self.modules is not None
            with self._lock:
                self.modules.name_running_module(subject)
        elif kind == "no_addresses":
            raise self._findings.refuse(
                f"an allocation of {format_size(size)}",
                "the system refused that much address space, though it would take no RAM; "
                "check `ulimit -v` and vm.overcommit_memory",
            )
        else:
            self._overflow(self.allocators[device], kind, size)

    def refuse_allocation(self, size: int, device: int) -> None:
        """For a request above the card's largest allocation, however much is free."""
        self._overflow(self.allocators[device], "full", size)

    def free(self, address: int) -> None:
        with self.settled():
            if not self.requested(address):
                raise RuntimeError(f"invalid device pointer: {address:#x}")
            native.free(address)

    def requested(self, address: int) -> int:
        """The bytes that were asked for the live block at `address`, or 0 if there is none."""
        return native.block_at(address)[1]

    def frames_of(self, address: int) -> Frames:
        return self._sites.stacks[native.block_at(address)[2]] or None

    def record_stream(self, address: int, stream: int) -> None:
        device, requested, _ = native.block_at(address)
        if requested:
            self.allocators[device].native.record_stream(address, stream)

    def keep_blas_workspace(self, device: int, library: str, size: int) -> None:
        """A library keeps one for each handle and stream, and each thread has its own handle."""
        stream = bridge.current_stream(device)
        key = threading.get_ident(), library, device, stream
        if key not in self._workspaces and size:
            self._workspaces[key] = self.allocate(size, device, stream, WORKSPACE_MODULE)

    def free_cublas_workspaces(self, only_on: tuple[int, int] | None = None) -> None:
        """Those of one device and stream, or all."""
        native.forget_memo()  # a remembered product would not ask for its workspace again
        native.settle()
        for key in list(self._workspaces):
            if only_on in (None, key[2:]):
                native.free(self._workspaces.pop(key, 0))

    def peaks(self, device: int) -> tuple[int, int]:
        """The peak allocated and reserved bytes of the whole run."""
        allocator = self.allocators[device]
        allocated, reserved = self._earlier_peaks[device]
        return max(allocated, allocator.allocated.peak), max(reserved, allocator.reserved.peak)

    def reset_peaks(self, device: int) -> None:
        with self.settled():
            self._earlier_peaks[device] = self.peaks(device)
            self.allocators[device].native.reset_peaks()

    def record(self, max_entries: int | None) -> None:
        with self.settled():
            for allocator in self.allocators:
                allocator.record_history(History(max_entries, clock=None))  # the core has one

    def stop_recording(self) -> None:
        with self.settled():
            for allocator in self.allocators:
                allocator.record_history(None)

    def trace_lengths(self) -> list[int]:
        """How many events each device has recorded, with those that it no longer keeps."""
        with self.settled():
            return [allocator.native.trace_length for allocator in self.allocators]

    def snapshot(self, *, packed: bool = False) -> dict[str, Any]:
        with self.settled():
            return snapshot(*self.allocators, packed=packed)

    def _make_allocators(self, settings: Settings | None) -> list[CachingAllocator]:
        # By age, because the system's choice of addresses must not change a result.
        make = functools.partial(
            CachingAllocator,
            backend=self.profile.platform.device_type,
            tie_break=TieBreak.SEGMENT_AGE,
            sites=self._sites,
        )
        return [make(self._driver, settings, device=n) for n in range(self._device_count)]

    def _describe_stack(self, number: int) -> None:
        """Stacks that differ only within their lines are one site."""
        stack = stacks.stack_numbered(number)
        self.first_event_time = self.first_event_time or time.time()
        with self._lock:
            if stack not in self._site_numbers:
                self._site_numbers[stack] = self._sites.number(list(map(_as_dict, stack)))
            role = self.modules.role_in(stack) if self.modules else (0, 0, NO_MODULE)
            native.describe_stack(number, self._site_numbers[stack], *role)

    def _overflow(self, allocator: CachingAllocator, refusal: str, size: int) -> None:
        import torch

        error = allocator.out_of_memory(refusal, size)
        goes_on = self._keep_going and allocator.native.driver.capacity < MAX_SIZE
        self._findings.overflow(str(error), error.shortage, raised=not goes_on)
        if not goes_on:
            raise torch.OutOfMemoryError(str(error))
        allocator.set_capacity(MAX_SIZE)
        allocator.native.limit = None
        bridge.limit_allocations(_NO_LIMIT)
