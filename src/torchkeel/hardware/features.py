"""Which number formats and kernels a device has: one rule for a real card and for its profile.

The ranges are those that PyTorch's own kernels check (sdp_utils.cpp) or that its tests assume
(common_cuda.py). tests/hardware/test_common_cuda.py lists where we differ from the latter.
"""

from collections.abc import Callable

from torchkeel.hardware.answer import Answer, answer
from torchkeel.hardware.cpu import Cpu
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.hardware.software import Software, Version

_NEWEST_SM = (12, 1)
_FIRST_SM = {
    "bf16": (8, 0),
    "tf32": (8, 0),
    "fp8": (8, 9),
    "mx_gemm": (10, 0),
    "flash_attention": (8, 0),
    "efficient_attention": (5, 0),
    "cudnn_attention": (8, 0),
}
# Tensors of these types exist on every device; without the hardware, PyTorch converts them.
_EMULATED = {"bf16", "fp8"}

CDNA_GENERATIONS = {"gfx908": 1, "gfx90a": 2, "gfx942": 3, "gfx950": 4, "gfx1250": 5}
_RDNA3 = {"gfx1100", "gfx1101", "gfx1102", "gfx1103", "gfx1150", "gfx1151"}
_RDNA4 = {"gfx1200", "gfx1201"}
_KNOWN_GFX = {"gfx900", "gfx906", "gfx1030", *CDNA_GENERATIONS, *_RDNA3, *_RDNA4}
_ROCM_ATTENTION = {"gfx90a", "gfx942", "gfx950", "gfx1100", "gfx1201"}
_EXPERIMENTAL_ROCM_ATTENTION = {"gfx1101", "gfx1102", "gfx1150", "gfx1151", "gfx1200"}
_XE_WITH_FLASH = {"xe-hpc", "xe2-hpg"}
_ANY: Version = ()
# For each feature, the architectures that have it, and the first ROCm that can use it there.
_FIRST_ROCM: dict[str, dict[str, Version]] = {
    "bf16": dict.fromkeys({*CDNA_GENERATIONS, *_RDNA3, *_RDNA4}, _ANY),
    "tf32": {"gfx942": _ANY, "gfx950": _ANY},
    "fp8": {"gfx942": _ANY, "gfx950": (6, 5), "gfx1250": (7, 14)} | dict.fromkeys(_RDNA4, (6, 3)),
    "mx_gemm": {"gfx950": (7, 0), "gfx1250": (7, 14)},
    "flash_attention": dict.fromkeys(_ROCM_ATTENTION | _EXPERIMENTAL_ROCM_ATTENTION, _ANY),
    "efficient_attention": dict.fromkeys(_ROCM_ATTENTION | _EXPERIMENTAL_ROCM_ATTENTION, _ANY),
    "cudnn_attention": {},
}


def gpu_feature(feature: str, gpu: DeviceProfile, software: Software) -> Answer:
    if feature in gpu.features:
        declared = gpu.features[feature]
        reason = f"{gpu.product} declares that it {'has' if declared else 'lacks'} {feature}"
        hardware = _hardware(feature, declared, reason)
    else:
        hardware = _RULES[gpu.backend](feature, gpu)
    if hardware and (obstacle := _software_obstacle(feature, gpu, software)):
        return answer(False, obstacle)
    return hardware


def has_float64(gpu: DeviceProfile) -> bool:
    return gpu.architecture != "xe-hpg"


def format_obstacle(name: str, gpu: DeviceProfile) -> str | None:
    """Why the card can't compute in "float64", or multiply in a type such as "float8_e4m3fn"."""
    if name == "float64":
        return None if has_float64(gpu) else "Required aspect fp64 is not supported on the device"
    # Without the hardware, oneDNN converts them.
    if gpu.backend != "xpu" and not _RULES[gpu.backend]("fp8", gpu) and not gpu.features.get("fp8"):
        return (
            "torch._scaled_mm is only supported on CUDA devices with compute capability >= 9.0 "
            "or 8.9, or ROCm MI300+"
        )
    if name.endswith("fnuz") != (uses_fnuz := gpu.architecture == "gfx942"):
        return f"{gpu.product} can't multiply {name}; use float8_e4m3fn{'uz' * uses_fnuz}"
    return None


def cpu_feature(feature: str, cpu: Cpu) -> Answer:
    if feature != "bf16":
        return _hardware(feature, False, f"{feature} needs a GPU")
    if cpu.amx_initialized or cpu.instruction_sets & {"avx512_bf16", "arm_bf16"}:
        return answer(True, "the CPU has bf16 instructions")
    return _hardware(feature, False, "the CPU has no bf16 instructions")


def dotted(version: Version) -> str:
    return ".".join(map(str, version))


def _nvidia(feature: str, gpu: DeviceProfile) -> Answer:
    sm, first = gpu.compute_capability, _FIRST_SM[feature]
    if sm is None or sm > _NEWEST_SM:
        return _unknown(feature, gpu)
    reason = f"{feature} needs SM {dotted(first)} or later, and {gpu.product} is SM {dotted(sm)}"
    return _hardware(feature, sm >= first, reason)


def _amd(feature: str, gpu: DeviceProfile) -> Answer:
    if gpu.architecture not in _KNOWN_GFX:
        return _unknown(feature, gpu)
    present = gpu.architecture in _FIRST_ROCM[feature]
    reason = f"{gpu.product} is {gpu.architecture}, which {'has' if present else 'lacks'} {feature}"
    return _hardware(feature, present, reason)


def _intel(feature: str, gpu: DeviceProfile) -> Answer:
    if feature in ("bf16", "tf32"):  # the driver declares these; a profile that doesn't is silent
        return _unknown(feature, gpu)
    if feature == "efficient_attention":
        return Answer("emulated", f"on {gpu.product}, {feature} runs the math kernel")
    if feature == "flash_attention" and gpu.architecture == "xe":
        return _unknown(feature, gpu)
    present = feature == "flash_attention" and gpu.architecture in _XE_WITH_FLASH
    reason = f"PyTorch has {'' if present else 'no native '}{feature} for {gpu.product}"
    return _hardware(feature, present, reason)


_RULES: dict[str, Callable[[str, DeviceProfile], Answer]] = {
    "cuda": _nvidia,
    "rocm": _amd,
    "xpu": _intel,
}


def _software_obstacle(feature: str, gpu: DeviceProfile, software: Software) -> str | None:
    if feature == "flash_attention" and not software.flash_attention:
        return "this PyTorch was built without flash attention"
    if feature == "cudnn_attention" and software.cudnn < (9,):
        return "cudnn_attention needs cuDNN 9 or later"
    if gpu.backend == "cuda" and feature == "mx_gemm" and software.cuda < (12, 8):
        return f"mx_gemm needs CUDA 12.8 or later, and PyTorch has {dotted(software.cuda)}"
    if software.rocm < (first := _FIRST_ROCM[feature].get(gpu.architecture, _ANY)):
        return f"{feature} needs ROCm {dotted(first)} here, and PyTorch has {dotted(software.rocm)}"
    experimental = "attention" in feature and gpu.architecture in _EXPERIMENTAL_ROCM_ATTENTION
    if experimental and not software.experimental_rocm_attention:
        return f"on {gpu.architecture}, {feature} needs TORCH_ROCM_AOTRITON_ENABLE_EXPERIMENTAL=1"
    return None


def _hardware(feature: str, present: bool, reason: str) -> Answer:
    if not present and feature in _EMULATED:
        return Answer("emulated", f"{reason}, so it is only emulated")
    return answer(present, reason)


def _unknown(feature: str, gpu: DeviceProfile) -> Answer:
    return answer(
        False,
        f"torchkeel doesn't know whether {gpu.product} ({gpu.architecture}) has {feature}; "
        f"if it does, write a profile for that product with features = {{ {feature} = true }}",
    )
