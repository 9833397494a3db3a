"""Triton and `torch.compile` on the virtual GPU. See docs/libraries.md."""

from importlib.util import find_spec

from torchkeel.virtual_gpu.compiler import (
    block_masks,
    caches,
    dynamo,
    eager,
    inductor,
    triton,
    tuning,
)
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform


def install_for_computing(gpu: VirtualGpu) -> None:
    dynamo.install()
    triton.install_for_computing(gpu)
    eager.install(gpu)


def install_for_plans(gpu: VirtualGpu) -> None:
    dynamo.install()
    triton.install_for_plans(gpu)
    if platform().device_type != "cuda" or find_spec("triton") is None:
        eager.install(gpu, on_use=eager.note_overestimate)
    else:
        block_masks.install(gpu)
        caches.install()
        inductor.install(gpu)
        tuning.install(gpu)
