"""The part of cudnn/RNN.cpp that leads to `_cudnn_rnn`. The real one asks cuDNN at every turn.

It stands in for the other vendors' fused layers too.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.cpu_kernels.seeds import next_seed
from torchkeel.virtual_gpu.cuda.libraries import RNNMode
from torchkeel.virtual_gpu.seam import platform


def kernels() -> dict[str, Callable[..., Any]]:
    return {"aten::_cudnn_rnn_flatten_weight": _flatten_weights}


def install(aten: torch.library.Library, is_fused: Callable[[Tensor], bool]) -> None:
    key = platform().dispatch_key
    for mode in RNNMode:
        for overload in ("input", "data"):
            name = f"aten::{mode.name}.{overload}"
            for each in (f"Autograd{key}", key):  # above autograd, to differentiate what we call
                aten.impl(name, functools.partial(_layer, name, mode, is_fused), each)


def _flatten_weights(weights: list[Tensor], *_: object) -> Tensor:
    flat = weights[0].new_empty(sum(weight.numel() for weight in weights))
    for weight, part in zip(weights, flat.split([w.numel() for w in weights]), strict=True):
        weight.set_(part.view_as(weight).copy_(weight))
    return flat


def _layer(
    name: str, mode: RNNMode, is_fused: Callable[[Tensor], bool], input: Tensor, *args: Any
) -> tuple[Tensor, ...]:
    if not is_fused(input):
        op = _torch.find_overload(name)
        return _torch.call_kernel(op, "CompositeImplicitAutograd", (input, *args), {})  # type: ignore[no-any-return]
    if name.endswith(".data"):
        batch_sizes, state, weights, _, layers, dropout, training, bidirectional = args
        batch_sizes, batch_first = batch_sizes.tolist(), False
    else:
        state, weights, _, layers, dropout, training, bidirectional, batch_first = args
        batch_sizes = []
    states = state if mode is RNNMode.lstm else [state]
    if torch.is_autocast_enabled(input.device.type):  # cudnn/AutocastRNN.cpp
        dtype = torch.get_autocast_dtype(input.device.type)
        input, states, weights = input.to(dtype), _cast(states, dtype), _cast(weights, dtype)

    hx, cx = states[0], states[1] if mode is RNNMode.lstm else None
    hidden = states[-1].size(-1)
    projected = hx.size(-1) if hx.size(-1) != hidden else 0
    is_flat = len({_torch.storage_address(weight) for weight in weights}) == 1
    # In place of cuDNN's dropout state goes a seed, which the backward pass is given too.
    seed = torch.tensor(next_seed() if dropout and training else 0, device="cpu")
    with torch.autocast(input.device.type, enabled=False):
        results = torch.ops.aten._cudnn_rnn(
            *(input, weights, len(weights) // len(hx), weights[0].detach() if is_flat else None),
            *(hx, cx, int(mode), hidden, projected, layers, batch_first, dropout, training),
            *(bidirectional, batch_sizes, seed),
        )
    return tuple(results[: 1 + len(states)])


def _cast(tensors: list[Tensor], dtype: torch.dtype) -> list[Tensor]:
    return [tensor.to(dtype) for tensor in tensors]
