"""`torch.xpu` as an XPU build has it. Most of its bindings are CUDA's under other names."""

import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

from torchkeel.base import patching
from torchkeel.hardware.features import has_float64
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.virtual_gpu import cuda
from torchkeel.virtual_gpu.cuda import devices, patches
from torchkeel.virtual_gpu.events import HostWait
from torchkeel.virtual_gpu.gpu import VirtualGpu

_ONEAPI_VERSION = "20250302"
_STATISTICS = ("allocated_bytes", "reserved_bytes", "active_bytes", "requested_bytes")
_RENAMED = {
    "_XpuStreamBase": "_CudaStreamBase",
    "_XpuEventBase": "_CudaEventBase",
    "_XPUGraph": "_CUDAGraph",
    "_XPUMemPool": "_MemPool",
    "_xpu_XPUAllocator": "_cuda_CUDAAllocator",
    "_xpu_graph_pool_handle": "_graph_pool_handle",
    "_xpu_recordMemoryHistory": "_cuda_record_memory_history",
    "_xpu_getMemoryInfo": "_accelerator_getMemoryInfo",
}


@dataclass(frozen=True, kw_only=True)
class DeviceProperties:
    name: str
    total_memory: int
    uuid: uuid.UUID
    gpu_subslice_count: int
    gpu_eu_count: int
    max_compute_units: int
    local_mem_size: int
    last_level_cache_size: int
    memory_clock_rate: int
    memory_bus_width: int
    is_integrated_gpu: bool
    has_fp64: bool
    has_bfloat16_conversions: bool
    has_subgroup_matrix_multiply_accumulate: bool
    has_subgroup_matrix_multiply_accumulate_tensor_float32: bool
    has_subgroup_2d_block_io: bool
    # As an Arc Pro B60 reports them.
    platform_name: str = "Intel(R) oneAPI Unified Runtime over Level-Zero V2"
    vendor: str = "Intel(R) Corporation"
    type: str = "gpu"
    driver_version: str = "1.13.36015+8"
    max_work_group_size: int = 1024
    max_num_sub_groups: int = 64
    sub_group_sizes: list[int] = field(default_factory=lambda: [16, 32])
    has_fp16: bool = True
    has_atomic64: bool = True
    # Not in a profile.
    version: str = ""
    device_id: int = 0
    architecture: int = 0


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    same: dict[str, Any] = cuda.bindings(gpu, _properties_of)

    def statistics(device: int) -> dict[str, Any]:
        """torch/csrc/xpu/Module.cpp leaves out the counts."""
        every = same["_cuda_memoryStats"](device)
        return {name: every[name] for name in _STATISTICS}

    def set_fraction(fraction: float, device: int) -> None:
        if not 0 < fraction <= 1:
            raise ValueError(f"invalid fraction:{fraction:g}. Please set within (0, 1].")
        same["_cuda_setMemoryFraction"](fraction, device)

    return {
        **{name: each for name, each in same.items() if name.startswith("_accelerator_")},
        **{
            f"_xpu{name[5:]}": each
            for name, each in same.items()
            if name.startswith("_cuda_") and "observer" not in name
        },
        **{name: same[cuda_name] for name, cuda_name in _RENAMED.items()},
        "_has_xpu": True,
        "_has_cuda": False,
        "_has_cudnn": False,
        "_is_flash_attention_available": lambda: True,
        "_XpuDeviceProperties": DeviceProperties,
        "_xpu_memoryStats": statistics,
        "_xpu_setMemoryFraction": set_fraction,
        "_xpu_synchronize": lambda device: gpu.events.emit(HostWait(device, "device")),
    }


def patch(gpu: VirtualGpu) -> None:
    def refuse_triton() -> NoReturn:
        raise gpu.findings.refuse("Triton's driver for Intel", "only plain launches are followed")

    @patching.wrap("torch.xpu.memory:XPUPluggableAllocator.__init__", optional=True)
    def load(
        original: Callable[..., None],
        allocator: object,
        path_to_lib_file: str,
        *args: str,
        **kwargs: str,
    ) -> None:
        library = Path(path_to_lib_file)
        if library.is_file() and b"libsycl" in library.read_bytes():  # it would follow a null queue
            raise gpu.findings.refuse(library.name, "there is no SYCL queue; use host memory")
        original(allocator, path_to_lib_file, *args, **kwargs)

    patches.install_for_any_card()
    patching.replace("torch.version:xpu", _ONEAPI_VERSION)
    patching.replace("torch.version:cuda", None)
    patching.replace("torch.version:hip", None)
    patching.replace("torch.xpu:_device_count_zes", lambda: gpu.device_count, optional=True)
    patching.replace(
        "torch.xpu:_import_pyzes", patches.sensor_refusal(gpu, "a Level Zero"), optional=True
    )
    patching.replace("triton.runtime.driver:_create_driver", refuse_triton)


def _properties_of(card: DeviceProfile, index: int) -> DeviceProperties:
    common = devices.properties_of(card, index)
    is_alchemist = card.architecture == "xe-hpg"
    units = card.multi_processor_count * (16 if is_alchemist else 8)
    return DeviceProperties(
        name=card.product,
        total_memory=card.total_memory,
        uuid=common.uuid,
        gpu_subslice_count=card.multi_processor_count,
        gpu_eu_count=units,
        max_compute_units=units,
        local_mem_size=card.shared_memory_per_block_optin,
        last_level_cache_size=common.L2_cache_size,
        memory_clock_rate=common.memory_clock_rate // 1000,
        memory_bus_width=common.memory_bus_width,
        is_integrated_gpu=card.is_integrated,
        has_fp64=has_float64(card),
        has_bfloat16_conversions=card.features.get("bf16", False),
        has_subgroup_matrix_multiply_accumulate=card.features.get("tf32", False),
        has_subgroup_matrix_multiply_accumulate_tensor_float32=not is_alchemist,
        has_subgroup_2d_block_io=not is_alchemist,
    )
