"""Works out which blocks a mask of flex attention keeps, since its time depends on that.

`create_block_mask` evaluates the mask at every score, which is more than a plan computes. It still
runs on the card, for its memory and its time. Then a smaller copy of the call runs on the host,
with a sample of each block's positions, and gives the result its values.
"""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from torchkeel.base import patching
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import is_on_card, platform
from torchkeel.virtual_gpu.state.values import host_view

_MOST_SCORES = 1 << 24  # all those of 4,096 tokens

Create = Callable[..., Any]


def install(gpu: VirtualGpu) -> None:
    @patching.wrap("torch.nn.attention.flex_attention:create_block_mask")
    def create(original: Create, /, *args: Any, **kwargs: Any) -> Any:
        mask = original(*args, **kwargs)
        if not torch.compiler.is_compiling():
            _settle(gpu, mask, inspect.unwrap(original), args, kwargs)
        return mask

    @patching.wrap("torch:compile")
    def compile_model(original: Any, model: Any = None, **options: Any) -> Any:
        compiled = original(model, **options)
        if getattr(model, "__name__", None) != "create_block_mask" or not _is_pytorchs(model):
            return compiled
        return functools.wraps(compiled)(functools.partial(create, compiled))


def _is_pytorchs(function: Create) -> bool:
    return function.__module__ == "torch.nn.attention.flex_attention"


def _settle(gpu: VirtualGpu, mask: Any, create: Create, args: Any, kwargs: Any) -> None:
    counts = mask.kv_num_blocks
    if not (gpu.values and is_on_card(counts) and gpu.holds_invented_values(counts)):
        return
    side = math.isqrt(_MOST_SCORES // mask.kv_indices.numel())  # of each block's sample
    if side < 2:
        return
    (rows, height), (columns, width) = (
        _sample(length, block, side)
        for length, block in zip(mask.seq_lengths, mask.BLOCK_SIZE, strict=True)
    )
    call = inspect.signature(create).bind(*args, **kwargs).arguments
    keeps = call["mask_mod"]
    call.update(
        mask_mod=lambda batch, head, query, key: keeps(batch, head, rows[query], columns[key]),
        Q_LEN=len(rows),
        KV_LEN=len(columns),
        BLOCK_SIZE=(height, width),
        device="cpu",
        _compile=False,
    )
    try:
        with _OnHost(gpu):
            known = create(**call)
    except Exception:  # as when it reads unknown values; the mask then stays unknown
        return
    for name, tensor in vars(mask).items():
        if is_on_card(tensor):
            host_view(tensor).copy_(getattr(known, name))
            gpu.values.mark(tensor, None)


def _sample(length: int, block: int, count: int) -> tuple[Tensor, int]:
    """Positions, and how many of them each block has. They include its first and its last, so
    that bands, prefixes and documents come out exactly."""
    if count >= block:
        return torch.arange(length, device="cpu"), block
    offsets = torch.linspace(0, block - 1, count, device="cpu").round().long()
    starts = torch.arange(0, length, block, device="cpu")
    return (starts[:, None] + offsets).flatten().clamp(max=length - 1), count


class _OnHost(TorchDispatchMode):
    """Runs operators on the CPU, with the values of the card's tensors, and leaves no trace."""

    def __init__(self, gpu: VirtualGpu) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = tree_map(self._to_host, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _to_host(self, value: Any) -> Any:
        if isinstance(value, torch.device) and value.type == platform().device_type:
            return torch.device("cpu")
        if isinstance(value, Tensor) and self._gpu.holds_invented_values(value):
            raise LookupError("its values are unknown")
        return host_view(value) if is_on_card(value) else value
