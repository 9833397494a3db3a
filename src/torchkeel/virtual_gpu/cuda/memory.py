"""The memory calls of `torch.cuda` and `torch.accelerator`, served by the allocator model."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch

from torchkeel.gpu_allocator.allocator import CachingAllocator, Stat
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.cuda import pools
from torchkeel.virtual_gpu.gpu import VirtualGpu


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
    reset_totals = on_device(lambda allocator: allocator.native.reset_accumulated())
    free_and_total = on_device(_free_and_total)
    empty_cache = on_all_devices(CachingAllocator.empty_cache)
    set_fraction = on_device(CachingAllocator.set_memory_fraction)
    configure = on_all_devices(lambda each, text: each.configure(each.settings.updated(text)))
    return {
        **pools.bindings(memory, on_device, refuse("a MemPool with its own allocator")),
        "_cuda_memoryStats": stats,
        "_cuda_resetPeakMemoryStats": reset_peaks,
        "_cuda_resetAccumulatedMemoryStats": reset_totals,
        "_cuda_emptyCache": empty_cache,
        "_cuda_setMemoryFraction": lambda fraction, device: set_fraction(device, fraction),
        "_cuda_getMemoryFraction": on_device(_fraction),
        "_cuda_attach_out_of_memory_observer": observe_overflows,
        "_cuda_cudaCachingAllocator_set_allocator_settings": configure,
        "_cuda_cudaCachingAllocator_is_enabled": lambda: True,
        "_cuda_cudaCachingAllocator_enable": refuse("caching_allocator_enable"),
        "_cuda_cudaCachingAllocator_raw_delete": memory.free,
        "_cuda_cudaCachingAllocator_raw_alloc": lambda size, stream: (
            size and memory.allocate(size, bridge.current_device(), stream)
        ),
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
    total, reserved = allocator.total, allocator.reserved.current
    return max(0, min(allocator.native.available, total - reserved)), total  # even under keep_going


def _fraction(allocator: CachingAllocator) -> float:
    return 1.0 if allocator.limit is None else allocator.limit / allocator.total


def _observed(shortage: Any) -> tuple[int, int, int, int]:
    return shortage.device, shortage.segment_size, shortage.limit or shortage.total, shortage.free


def _no_host_stats() -> dict[str, Any]:
    """Pinned memory is ordinary host memory here, with no cache to count."""
    names = ("allocations", "allocated_bytes", "active_requests", "active_bytes")
    return {name: Stat()._asdict() for name in names} | {"num_host_alloc": 0, "num_host_free": 0}
