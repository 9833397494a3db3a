"""Accelerate's device maps, which may leave weights off the GPU, where they don't count."""

from collections import Counter
from typing import Any

from torchkeel.base import patching
from torchkeel.base.sizes import format_size
from torchkeel.virtual_gpu import VirtualGpu

_OFF_THE_GPU = {"cpu": "the host", "disk": "the disk"}
_AMPLE_HOST_BYTES = 1 << 44


def assume_ample_host_memory(gpu: VirtualGpu) -> None:
    patching.wrap("accelerate.utils.modeling:get_max_memory")(_with_ample_host_memory)


def _with_ample_host_memory(original: Any, max_memory: Any = None) -> Any:
    """This machine's free RAM says nothing of the GPU machine's, and would send weights to disk."""
    budgets = original(max_memory)
    if max_memory is None and "cpu" in budgets:
        budgets["cpu"] = _AMPLE_HOST_BYTES
    return budgets


def install(gpu: VirtualGpu) -> None:
    placed: Counter[str] = Counter()  # the bytes of weights in each place, over all models

    @patching.wrap("accelerate.big_modeling:dispatch_model")
    def dispatch_model(
        original: Any, model: Any, device_map: Any, *args: Any, **kwargs: Any
    ) -> Any:
        for name, weight in model.named_parameters():
            placed[_place_of(name, device_map)] += weight.numel() * weight.element_size()
        if offloaded := sum(placed[place] for place in _OFF_THE_GPU):
            where = " and ".join(words for place, words in _OFF_THE_GPU.items() if placed[place])
            share = f"{offloaded / placed.total():.0%} of the weights ({format_size(offloaded)})"
            gpu.findings.note("offloaded", f"{share} offloaded to {where}")
        return original(model, device_map, *args, **kwargs)


def _place_of(name: str, device_map: Any) -> str:
    """The innermost module that the map names decides."""
    while name and name not in device_map:
        name = name.rpartition(".")[0]
    return str(device_map.get(name))
