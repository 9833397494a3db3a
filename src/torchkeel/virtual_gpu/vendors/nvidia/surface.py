"""`torch.cuda` as a CUDA build has it."""

import torch

from torchkeel.base import patching
from torchkeel.virtual_gpu import cuda
from torchkeel.virtual_gpu.bridge import native
from torchkeel.virtual_gpu.cuda import devices, patches
from torchkeel.virtual_gpu.gpu import VirtualGpu


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    return cuda.bindings(gpu, devices.properties_of)


def patch(gpu: VirtualGpu) -> None:
    patches.install(gpu)
    if torch.version.cuda is None:
        patching.replace("torch.version:cuda", "{}.{}".format(*native.CUDA_VERSION))
    patching.replace("torch.version:hip", None)
    patching.replace(
        "triton.backends.nvidia.driver:CudaDriver.is_active", staticmethod(lambda: True)
    )
