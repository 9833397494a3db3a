"""The fused attention kernels, in transformers/cuda. PyTorch's own fakes give their results.

Queries, keys and values come as [batch, heads, length, width].
"""

from typing import Any

import torch
from torch import Tensor

from torchkeel.ops.rules.common import (
    FLOAT,
    Needs,
    contiguous_copy,
    divide_up,
    is_deterministic,
    multiprocessors,
    round_up,
    scratch_of,
)


def _by_position(tensor: Tensor) -> int:
    """The kernels want [batch, length, heads, width] to be contiguous."""
    length, heads, width = tensor.size(2), tensor.size(1), tensor.size(3)
    wanted = (length * heads * width, width, heads * width, 1)
    pairs = zip(tensor.shape, tensor.stride(), wanted, strict=True)
    return 0 if all(size == 1 or got == want for size, got, want in pairs) else tensor.nbytes


def _gradient_accumulators(query: Tensor, key: Tensor, splits: int = 1, rows: int = 0) -> Needs:
    batch, heads, length, width = query.shape
    rows = heads * (rows or batch * round_up(length, 128))
    yield rows * FLOAT  # the softmax's row sums
    yield (
        splits * rows * round_up(width, 32 if width <= 128 else 64) * FLOAT
    )  # the query's gradient
    yield from gradients_for_each_head(query, key, key)


def gradients_for_each_head(query: Tensor, key: Tensor, value: Tensor) -> Needs:
    """With grouped queries, each query head gets a key and a value gradient, to be summed."""
    if key.size(1) != query.size(1):
        yield from (each.nbytes * query.size(1) // key.size(1) for each in (key, value))


def _flash_splits(query: Tensor, batch: int) -> int:
    """To be deterministic, flash gives each block of threads an accumulator of its own."""
    if not is_deterministic(strictly=True):
        return 1
    return divide_up(multiprocessors(query)[0], max(1, batch * query.size(1)))


@scratch_of("_scaled_dot_product_flash_attention_backward")
def flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, out: Tensor, *_: Any, **_options: Any
) -> Needs:
    """_flash_attention_backward, in attention_backward.cu, and mha_bwd, in flash_api.cpp"""
    yield from (_by_position(grad), _by_position(out))
    yield from _gradient_accumulators(query, key, _flash_splits(query, len(query)))


@scratch_of("_flash_attention_backward")
def direct_flash_backward(*args: Any, **_options: Any) -> Needs:
    """It takes [batch, length, heads, width], or [tokens, heads, width] for mha_varlen_bwd."""
    tensors, starts = args[:5], args[6]
    if tensors[1].dim() == 4:
        yield from flash_backward(*(each.transpose(1, 2) for each in tensors))
        return
    grad, query, key, _, out = (each.transpose(0, 1)[None] for each in tensors)
    batch = len(starts) - 1
    yield from (_by_position(grad), _by_position(out))
    rows = query.size(2) + 128 * batch
    yield from _gradient_accumulators(query, key, _flash_splits(query, batch), rows)


@scratch_of("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad: Tensor, query: Tensor, key: Tensor, *_: Any, **_options: Any) -> Needs:
    """cuDNN sizes this workspace itself. It runs the algorithm of flash, so we assume as much."""
    yield contiguous_copy(grad) if grad.stride(-1) != 1 else 0
    yield from _gradient_accumulators(query, key)


@scratch_of("_scaled_dot_product_efficient_attention")
def efficient(query: Tensor, key: Tensor, value: Tensor, *_: Any, **_options: Any) -> Needs:
    """_efficient_attention_forward, in attention.cu: wide half heads are summed in floats."""
    if query.dtype != torch.float32 and value.size(-1) > 128:
        yield query.shape[:3].numel() * value.size(-1) * FLOAT


@scratch_of("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **_options: Any
) -> Needs:
    """_efficient_attention_backward, and workspace_size in mem_eff_attention/kernel_backward.h"""
    batch, heads, length, width = query.shape
    yield _by_position(grad)
    yield from gradients_for_each_head(query, key, value)
    yield batch * heads * length * FLOAT  # the softmax's row sums
    tiles = round_up(length, 64) * round_up(width, 64) // 64**2
    yield batch * heads * tiles * (64**2 * FLOAT + 16)  # the query's gradient, a lock to each tile


@scratch_of("_efficient_attention_backward")
def direct_efficient_backward(*args: Any, **_options: Any) -> Needs:
    return efficient_backward(*(each.transpose(1, 2) for each in args[:4]))
