"""`torch.cuda` as a ROCm build has it."""

import dataclasses
from types import SimpleNamespace

from torchkeel.base import patching
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.virtual_gpu import cuda
from torchkeel.virtual_gpu.bridge.native import MIOPEN_VERSION
from torchkeel.virtual_gpu.cuda import devices, libraries, patches
from torchkeel.virtual_gpu.gpu import VirtualGpu

ROCM_VERSION = "7.2.0"


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    major, minor, patch = MIOPEN_VERSION
    miopen = SimpleNamespace(  # `torch.backends.cudnn` speaks for it
        is_cuda=False,
        RNNMode=libraries.RNNMode,
        getVersionInt=lambda: major * 1_000_000 + minor * 1000 + patch,
        getRuntimeVersion=lambda: MIOPEN_VERSION,
        getCompileVersion=lambda: MIOPEN_VERSION,
    )
    return cuda.bindings(gpu, _properties_of) | {"_cudnn": miopen}


def patch(gpu: VirtualGpu) -> None:
    patches.install(gpu)
    patching.replace("torch.version:cuda", None)
    patching.replace("torch.version:hip", ROCM_VERSION)
    patching.define("torch.version:rocm", ROCM_VERSION)
    patching.replace("torch.cuda:_device_count_amdsmi", lambda: gpu.device_count)
    patching.replace("torch.cuda:_get_amdsmi_handler", patches.sensor_refusal(gpu, "an AMD SMI"))
    patching.replace(
        "triton.backends.nvidia.driver:CudaDriver.is_active", staticmethod(lambda: False)
    )


def _properties_of(card: DeviceProfile, index: int) -> devices.DeviceProperties:
    name = card.architecture
    is_instinct = name.startswith("gfx9")
    return dataclasses.replace(
        devices.properties_of(card, index),
        major=int(name[3:-2]),  # so gfx942 passes for Hopper where a program asks only this
        minor=int(name[-2]),
        gcnArchName=name + ":sramecc+:xnack-" * is_instinct,
        warp_size=64 if is_instinct else 32,
        shared_memory_per_block=card.shared_memory_per_block_optin,
    )
