"""Asks PyTorch about the GPUs of this machine, through its public calls alone."""

import dataclasses
import os
from typing import Any

from torchkeel.base.errors import UsageError
from torchkeel.hardware.catalog import device_profiles
from torchkeel.hardware.profile import DeviceProfile, is_architecture

GPU_TYPES = ("cuda", "xpu")
GFX_OVERRIDE = "PYTORCH_DEBUG_FLASH_ATTENTION_GCN_ARCH_OVERRIDE"


def visible_gpu_types() -> list[str]:
    """The types that count a device. Counting starts no context, so it is safe before a fork."""
    import torch

    return [kind for kind in GPU_TYPES if getattr(torch, kind).device_count()]


def usable_gpu_count(kind: str) -> int:
    import torch

    module = getattr(torch, kind)
    return int(module.device_count()) if module.is_available() else 0


def default_device_type() -> str:
    """What `device=None` means everywhere: a usable GPU, or else the CPU."""
    import torch

    return next((kind for kind in GPU_TYPES if getattr(torch, kind).is_available()), "cpu")


def why_no_gpu(kind: str | None) -> str:
    import torch

    built = {"cuda": torch.version.cuda or torch.version.hip, "xpu": torch.version.xpu}
    if not any(version for name, version in built.items() if kind in (name, None)):
        return f"PyTorch {torch.__version__} was built without {kind or 'GPU'} support"
    masks = ("CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
    hints = [f"{name} is {os.environ[name]!r}" for name in masks if name in os.environ]
    return f"PyTorch finds no usable GPU ({', '.join(hints) or 'is there a card and a driver?'})"


def read_gpu(kind: str, index: int | None) -> DeviceProfile:
    """The profile of a real device; None is the current one."""
    import torch

    properties = getattr(torch, kind).get_device_properties(index)
    if kind == "xpu":
        return _with_declared_features(_from_xpu(properties))
    return _with_declared_features(_from_cuda(properties, is_amd=bool(torch.version.hip)))


def _from_cuda(properties: Any, is_amd: bool) -> DeviceProfile:
    optional = (
        "shared_memory_per_block_optin",
        "shared_memory_per_multiprocessor",
        "max_threads_per_multi_processor",
    )
    figures: dict[str, Any] = {name: getattr(properties, name, 0) for name in optional}
    return DeviceProfile(
        name=properties.name,
        product=properties.name,
        architecture=_gfx(properties) if is_amd else f"sm_{properties.major}{properties.minor}",
        total_memory=properties.total_memory,
        multi_processor_count=properties.multi_processor_count,
        is_integrated=bool(getattr(properties, "is_integrated", False)),
        **figures,
    )


def _gfx(properties: Any) -> str:
    override = os.environ.get(GFX_OVERRIDE)
    name = str(override or properties.gcnArchName).partition(":")[0]  # "gfx90a:sramecc+:xnack-"
    if override and not (name.startswith("gfx") and is_architecture(name)):
        raise UsageError(f"{GFX_OVERRIDE} is {override!r}; write it like gfx942, or unset it")
    return name


def _from_xpu(properties: Any) -> DeviceProfile:
    is_integrated = bool(getattr(properties, "is_integrated_gpu", False))
    return DeviceProfile(
        name=properties.name,
        product=properties.name,
        architecture="xe",  # the driver gives only a number, and declares the features instead
        total_memory=properties.total_memory,
        multi_processor_count=properties.gpu_subslice_count,
        shared_memory_per_block_optin=getattr(properties, "local_mem_size", 0),
        is_integrated=is_integrated,
        features={
            "bf16": properties.has_bfloat16_conversions,
            "tf32": properties.has_subgroup_matrix_multiply_accumulate,
            # Of the cards, Max and Battlemage have both, and Alchemist has neither.
            "flash_attention": properties.has_subgroup_2d_block_io and not is_integrated,
        },
    )


def _with_declared_features(gpu: DeviceProfile) -> DeviceProfile:
    """A profile of the same product fills in what the driver leaves unsaid."""
    declared: dict[str, bool] = {}
    for profile in device_profiles():
        if profile.product == gpu.product:
            declared |= profile.features
    return dataclasses.replace(gpu, features={**declared, **gpu.features})


def numba_finds_cuda() -> bool:
    try:
        from numba import cuda  # type: ignore[import-not-found, unused-ignore]

        return bool(cuda.is_available())
    except (ImportError, RuntimeError, OSError):
        return False
