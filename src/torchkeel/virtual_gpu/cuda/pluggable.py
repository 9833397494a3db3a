"""A program's own allocator, from a shared library. Only computed values make use of its bytes."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torchkeel.base import patching
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import card_module, platform

# The calls that PyTorch's pluggable allocators refuse, by their names in C++.
_REFUSED = {
    "_cuda_memoryStats": "getDeviceStats",
    "_cuda_resetPeakMemoryStats": "resetPeakStats",
    "_cuda_resetAccumulatedMemoryStats": "resetAccumulatedStats",
    "_cuda_memorySnapshot": "snapshot",
    "_accelerator_getDeviceStats": "getDeviceStats",
    "_accelerator_resetPeakStats": "resetPeakStats",
    "_accelerator_resetAccumulatedStats": "resetAccumulatedStats",
}


class Allocator(NamedTuple):
    """The addresses of its two functions. The caching allocator has none."""

    allocate: int | None = None
    free: int | None = None


def refuse_plugins(gpu: VirtualGpu) -> None:
    @patching.wrap(f"torch._C:_{platform().device_type}_changeCurrentAllocator")
    def change(original: Any, allocator: Allocator) -> None:
        if allocator.allocate:
            raise gpu.findings.refuse(
                "change_current_allocator", "a plan counts only PyTorch's caching allocator"
            )
        original(allocator)


def bindings(others: Mapping[str, Any]) -> dict[str, object]:
    current = Allocator()
    refused = _REFUSED | (
        {"_cuda_emptyCache": "emptyCache"} if platform().device_type == "xpu" else {}
    )

    def change(allocator: Allocator) -> None:
        nonlocal current
        if card_module().is_initialized():
            raise RuntimeError("Can't swap an already initialized allocator")
        bridge.use_plugin(*allocator)
        current = allocator

    def unless_plugged(name: str) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            if current.allocate:
                owner = f"{platform().dispatch_key}PluggableAllocator"
                raise RuntimeError(f"{owner} does not yet support {refused[name]}.")
            return others[name](*args)

        return call

    return {
        **{name: unless_plugged(name) for name in refused},
        "_cuda_CUDAAllocator": Allocator,
        "_cuda_customAllocator": lambda allocate, free: Allocator(allocate, free),
        "_cuda_changeCurrentAllocator": change,
        "_cuda_getAllocator": lambda: current,
        "_cuda_getAllocatorBackend": lambda: "pluggable" if current.allocate else "native",
    }
