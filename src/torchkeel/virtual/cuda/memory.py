"""The memory calls of `torch.cuda` and `torch.accelerator`, served by the allocator model."""

import itertools
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from torchkeel.gpu.allocator import CachingAllocator
from torchkeel.snapshots.statistics import Stat
from torchkeel.virtual.gpu import VirtualGpu
from torchkeel.virtual.memory import Memory
from torchkeel.virtual.native import bridge

PoolId = tuple[int, int]


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    memory = gpu.memory

    def on_device(action: Callable[..., Any]) -> Callable[..., Any]:
        def call(device: int, *args: Any) -> Any:
            memory.start()
            if device >= gpu.device_count:
                raise RuntimeError(f"Invalid device argument {device}: did you call init?")
            with memory.settled():
                index = bridge.current_device() if device < 0 else device
                return action(memory.allocators[index], *args)

        return call

    def on_all_devices(action: Callable[..., object]) -> Callable[..., None]:
        def call(*args: Any) -> None:
            for device in range(gpu.device_count):
                on_device(action)(device, *args)

        return call

    def refuse(name: str) -> Callable[..., None]:
        def call(*_args: object) -> None:
            raise gpu.findings.refuse(name, "only PyTorch's caching allocator is modelled")

        return call

    def observe_overflows(observer: Callable[[int, int, int, int], object]) -> None:
        gpu.on_overflow(
            lambda overflow: overflow.raised and observer(*_observed(overflow.shortage))
        )

    stats = on_device(_stats)
    reset_peaks = on_device(lambda allocator: memory.reset_peaks(allocator.device))
    reset_totals = on_device(lambda allocator: allocator.counters.reset_accumulated())
    free_and_total = on_device(_free_and_total)
    empty_cache = on_all_devices(CachingAllocator.empty_cache)
    set_fraction = on_device(CachingAllocator.set_memory_fraction)
    configure = on_all_devices(lambda each, text: each.configure(each.settings.updated(text)))
    return {
        **_history_bindings(memory),
        **_pool_bindings(on_device),
        "_cuda_memoryStats": stats,
        "_cuda_resetPeakMemoryStats": reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": reset_totals,
        "_cuda_emptyCache": empty_cache,
        "_cuda_setMemoryFraction": lambda fraction, device: set_fraction(device, fraction),
        "_cuda_getMemoryFraction": on_device(_fraction),
        "_cuda_attach_out_of_memory_observer": observe_overflows,
        "_cuda_getAllocatorBackend": lambda: "native",
        "_cuda_cudaCachingAllocator_set_allocator_settings": configure,
        "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
        "_cuda_cudaCachingAllocator_enable": refuse("caching_allocator_enable"),
        "_cuda_cudaCachingAllocator_raw_delete": memory.free,
        "_cuda_cudaCachingAllocator_raw_alloc": lambda size, stream: (
            size and memory.allocate(size, bridge.current_device(), stream)
        ),
        "_cuda_CUDAAllocator": type("_cuda_CUDAAllocator", (), {}),
        "_cuda_customAllocator": refuse("CUDAPluggableAllocator"),
        "_cuda_changeCurrentAllocator": refuse("change_current_allocator"),
        "_cuda_hostMemoryStats": _no_host_stats,
        "_cuda_resetPeakHostMemoryStats": lambda: None,
        "_cuda_resetAccumulatedHostMemoryStats": lambda: None,
        "_host_emptyCache": lambda: None,
        "_accelerator_isAllocatorInitialized": lambda: True,
        "_accelerator_getDeviceStats": stats,
        "_accelerator_resetPeakStats": reset_peaks,
        "_accelerator_resetAccumulatedStats": reset_totals,
        "_accelerator_getMemoryInfo": free_and_total,
        "_accelerator_emptyCache": empty_cache,
        "_accelerator_emptyHostCache": lambda: None,
        "_accelerator_setAllocatorSettings": configure,
        "_accelerator_getAllocatorSettings": lambda: memory.allocators[0].settings.text,
        "_cudart": SimpleNamespace(
            cudaMemGetInfo=free_and_total,
            cudaError=SimpleNamespace(success=0),
            cudaProfilerStart=lambda: 0,
            cudaProfilerStop=lambda: 0,
            cudaHostRegister=lambda address, size, flags: 0,
            cudaHostUnregister=lambda address: 0,
        ),
    }


def _stats(allocator: CachingAllocator) -> dict[str, Any]:
    stats = allocator.stats()
    if torch.__version__ < "2.13":  # whose `memory_stats` can't flatten a pool's id
        stats.pop("reserved_bytes_by_private_pools", None)
    return stats


def _free_and_total(allocator: CachingAllocator) -> tuple[int, int]:
    supply = allocator.supply
    total = supply.driver.total
    return max(0, min(supply.available, total - supply.reserved)), total  # even under keep_going


def _fraction(allocator: CachingAllocator) -> float:
    return 1.0 if allocator.limit is None else allocator.limit / allocator.supply.driver.total


def _observed(shortage: Any) -> tuple[int, int, int, int]:
    return shortage.device, shortage.segment_size, shortage.limit or shortage.total, shortage.free


def _no_host_stats() -> dict[str, Any]:
    """Pinned memory is ordinary host memory here, with no cache to count."""
    names = ("allocations", "allocated_bytes", "active_requests", "active_bytes")
    return {name: Stat().as_dict() for name in names} | {"num_host_alloc": 0, "num_host_free": 0}


def _history_bindings(memory: Memory) -> dict[str, object]:
    # While the whole run is being recorded, the program sees its own part of that one history.
    starts: list[int] = []
    most_entries = sys.maxsize
    metadata = [""]

    def record(enabled: bool, max_entries: int, clear: bool) -> None:
        nonlocal starts, most_entries
        memory.start()
        most_entries = max(1, max_entries)
        if not enabled:
            starts = []
            if not memory.always_records:
                memory.stop_recording()
        elif clear or not starts:
            if not memory.always_records:
                memory.record(most_entries)
            with memory.settled():
                starts = [len(history.events) for history in memory.histories]

    def snapshot(pool: tuple[Any, ...] | None = None) -> dict[str, Any]:
        taken = memory.snapshot()
        traces = taken["device_traces"]
        for device, trace in enumerate(traces):
            traces[device] = trace[starts[device] :][-most_entries:] if starts else []
        if pool is not None and pool[:2] != (0, 0):
            taken["segments"] = [s for s in taken["segments"] if s["segment_pool_id"] == pool[:2]]
        return taken

    def traceback(address: int) -> object:
        with memory.settled():
            return memory.blocks[address][1].frames if address in memory.blocks else None

    return {
        "_cuda_record_memory_history": lambda enabled, _context, _stacks, entries, clear, *_: (
            record(enabled is not None, entries, clear)
        ),
        "_cuda_record_memory_history_legacy": lambda enabled, _context, entries, *_: record(
            enabled, entries, clear=False
        ),
        "_cuda_isHistoryEnabled": lambda: bool(starts),
        "_cuda_memorySnapshot": snapshot,
        "_cuda_allocationTraceback": traceback,
        "_cuda_setMemoryMetadata": lambda text: metadata.__setitem__(0, text),
        "_cuda_memoryMetadataSupported": lambda: False,
        "_cuda_annotateMemory": lambda *_: None,
        "_cuda_getMemoryMetadata": lambda: metadata[0],
    }


def _pool_bindings(on_device: Callable[..., Callable[..., Any]]) -> dict[str, object]:
    numbers = itertools.count(1)
    acquire = on_device(lambda allocator, pool, flags: allocator.pools.acquire(pool, **flags))
    release = on_device(lambda allocator, pool: allocator.pools.release(pool))

    class MemPool:
        allocator = None

        def __init__(
            self, _allocator: None, _by_user: bool, use_on_oom: bool = False, no_split: bool = False
        ) -> None:
            flags = {"use_on_oom": use_on_oom, "no_split": no_split}
            self._pair = acquire(bridge.current_device(), (0, next(numbers)), flags)

        @property
        def id(self) -> Any:
            return self._pair.id

        def use_count(self) -> int:
            return int(self._pair.users)

        def __del__(self) -> None:
            self._pair.users -= 1  # not through the allocator, which the collector may interrupt

    def begin_for_thread(allocator: CachingAllocator, pool: PoolId) -> None:
        thread = threading.get_ident()
        allocator.pools.begin(pool, lambda stream: threading.get_ident() == thread)

    return {
        "_MemPool": MemPool,
        "_cuda_beginAllocateToPool": on_device(lambda allocator, pool: allocator.pools.begin(pool)),
        "_cuda_beginAllocateCurrentThreadToPool": on_device(begin_for_thread),
        "_cuda_endAllocateToPool": on_device(lambda allocator, pool: allocator.pools.end(pool)),
        "_cuda_releasePool": release,
    }
