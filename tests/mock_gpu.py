"""Makes PyTorch's own probes answer as the card of a profile would. It computes nothing."""

from types import SimpleNamespace

import torch

from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.catalog import find_profile


def pretend(patch, profile, count=1):
    """`patch` is a pytest MonkeyPatch."""
    profile = find_profile(profile) if isinstance(profile, str) else profile
    software = Capabilities.from_profile(profile).software
    module = getattr(torch, profile.device_type)
    properties = _properties(profile)
    patch.setattr(module, "is_available", lambda: True)
    patch.setattr(module, "device_count", lambda: count)
    patch.setattr(module, "current_device", lambda: 0)
    patch.setattr(module, "get_device_properties", lambda device=None: properties)
    if profile.backend != "xpu":
        number = (properties.major, properties.minor)
        patch.setattr(module, "get_device_capability", lambda device=None: number)
    versions = {
        "cuda": ("cuda", ".".join(map(str, software.cuda))),
        "rocm": ("hip", ".".join(map(str, software.rocm)) + ".51831-a3e329ad8"),
        "xpu": ("xpu", "20250201"),
    }
    for name in ("cuda", "hip", "xpu"):
        patch.setattr(torch.version, name, None)
    patch.setattr(torch.version, *versions[profile.backend])
    cudnn = {"cuda": 91002, "rocm": 3005000, "xpu": None}[profile.backend]
    patch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    has_flash = profile.backend != "xpu"
    patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: has_flash)


def hide_gpus(patch):
    for module in (torch.cuda, torch.xpu):
        patch.setattr(module, "is_available", lambda: False)
        patch.setattr(module, "device_count", lambda: 0)


def _properties(profile):
    common = {"name": profile.product, "total_memory": profile.total_memory}
    if profile.backend == "xpu":
        return SimpleNamespace(
            **common,
            gpu_subslice_count=profile.multi_processor_count,
            has_bfloat16_conversions=profile.features["bf16"],
            has_subgroup_matrix_multiply_accumulate=profile.features["tf32"],
        )
    digits = profile.architecture.removeprefix("gfx")  # ROCm reports gfx942 as 9.4
    major, minor = profile.compute_capability or (int(digits[:-2]), int(digits[-2]))
    suffix = ":sramecc+:xnack-"
    return SimpleNamespace(
        **common,
        major=major,
        minor=minor,
        gcnArchName=profile.architecture + suffix if profile.backend == "rocm" else profile.product,
        multi_processor_count=profile.multi_processor_count,
    )
