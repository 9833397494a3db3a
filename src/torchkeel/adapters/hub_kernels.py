"""The `kernels` library, which loads compiled kernels from the hub: FlashAttention's are modelled.

A program that can't load them usually falls back to other attention, which takes other memory.
"""

import importlib
import re
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from torchkeel.adapters import flash_attn
from torchkeel.base import patching
from torchkeel.hardware.platforms import NVIDIA
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform

FLASH_REPOSITORY = re.compile(r"[\w-]+/(vllm-)?flash-att(n|ention)-?[234]?(@.*)?")


def install(gpu: VirtualGpu) -> None:
    def is_modelled(repository: str) -> bool:
        is_flash = bool(FLASH_REPOSITORY.fullmatch(repository))
        return is_flash and platform() is NVIDIA and flash_attn.runs_on(gpu)

    @patching.wrap("kernels:has_kernel", optional=True)
    def has_kernel(original: Callable[..., bool], repo_id: str, *args: Any, **kwargs: Any) -> bool:
        return is_modelled(repo_id) or original(repo_id, *args, **kwargs)

    @patching.wrap("kernels:get_kernel", optional=True)
    def get_kernel(original: Callable[..., Any], repo_id: str, *args: Any, **kwargs: Any) -> Any:
        if not is_modelled(repo_id):
            return original(repo_id, *args, **kwargs)
        flash_attn.note_other_version(gpu, repo_id)
        interface = importlib.import_module(f"{flash_attn.__name__}.interface")
        functions = {name: getattr(interface, name) for name in interface.__all__}
        return SimpleNamespace(flash_attn_interface=interface, **functions)
