"""What a program gets when it imports a GPU library that is not installed on this machine.

flash-attn gets a stand-in. A library that we don't support says so in its ImportError, since
installing it would not help.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from typing import Any

from torchkeel.adapters.import_site import importing_frames, is_probe
from torchkeel.virtual_gpu import VirtualGpu

_USE_TORCH_ATTENTION = "use PyTorch's scaled_dot_product_attention, which needs about as much"
_MEASURE = "turn off the option that uses it, or measure on a real GPU"
# For each library that is not supported, what its user can do.
UNSUPPORTED = {
    "sglang": "it claims a fixed share of the card, so plan without it and add that share",
    "xformers": _USE_TORCH_ATTENTION,
    "flash_attn_interface": "call FlashAttention 2 (flash_attn), which needs about as much",
    "apex": "use PyTorch's fused optimizers and norms, which need about as much",
    "transformer_engine": "plan in bfloat16 with PyTorch's own layers, or measure on a real GPU",
    "cupy": "it allocates outside PyTorch, so plan without it and add what its arrays take",
    "flashinfer": _MEASURE,
    "mamba_ssm": _MEASURE,
    "causal_conv1d": _MEASURE,
}


def install(gpu: VirtualGpu) -> None:
    sys.meta_path.append(_LastFinder(gpu))


def _is_asked_by_vllm() -> bool:
    """It has its own FlashAttention, and would take a stand-in for the faster, real one."""
    return any(
        str(each.f_globals.get("__name__")).startswith("vllm") for each in importing_frames()[:1]
    )


class _LastFinder:
    """It is asked only about the modules that no other finder has."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        if name in UNSUPPORTED and not is_probe():
            raise ModuleNotFoundError(
                f"No module named {name!r}. Installing it would not help, because torchkeel's "
                f"virtual GPU does not support {name}: {UNSUPPORTED[name]}",
                name=name,
            )
        if name.partition(".")[0] == "flash_attn" and not _is_asked_by_vllm():
            from torchkeel.adapters import flash_attn

            return flash_attn.find_stand_in(self._gpu, name)
        return None

    def find_distributions(self, context: Any) -> Iterator[Any]:
        if adapter := sys.modules.get("torchkeel.adapters.flash_attn"):
            yield from adapter.distributions(context.name)
