"""Reductions. A long one is spread over blocks, which stage their partial results in memory."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchkeel.ops.rules.common import Needs, accumulator, divide_up, multiprocessors, scratch_of

Dims = int | Sequence[int] | None

_MAX_THREADS, _WARP = 512, 32
_MIN_VALUES_PER_THREAD, _MAX_VALUES_PER_THREAD = 16, 256
_MAX_OFFSET = 2**31 - 1
_VALUE_WITH_INDEX = 16  # bytes


def staging(tensor: Tensor, dims: Dims, partial_size: int, item_size: int | None = None) -> Needs:
    """setReduceConfig and ReduceConfig, in cuda/Reduce.cuh"""
    if tensor.numel() < _MAX_VALUES_PER_THREAD * 4:
        return
    item_size = item_size or tensor.element_size()
    reduced, kept = _coalesced_axes(tensor, dims, item_size)
    inputs, outputs = (math.prod(size for _, size in axes) for axes in (reduced, kept))
    if not reduced:
        return
    along_fastest = not kept or reduced[0][0] < kept[0][0]
    vector = 1
    if along_fastest:
        vectorized = reduced[0][0] == 1 and inputs >= 128 and len(reduced) == 1
        width, height = _block(inputs // 4 if vectorized else inputs, outputs, _MAX_THREADS)
    else:
        if kept[0][0] == 1:
            strides = [stride for stride, _ in (*reduced, *kept[1:])]
            vector = math.gcd(4, kept[0][1], tensor.storage_offset(), *strides)
        width, height = _block(outputs // vector, inputs, _MAX_THREADS // vector)

    per_thread = divide_up(inputs, height * (width if along_fastest else 1))
    grid = outputs if along_fastest else divide_up(outputs // vector, width)
    count, threads_each = multiprocessors(tensor)
    target_grid = count * (threads_each // (width * height))
    if per_thread < _MAX_VALUES_PER_THREAD or grid > target_grid:
        return
    blocks = max(
        min(divide_up(target_grid, grid), divide_up(per_thread, _MIN_VALUES_PER_THREAD)),
        divide_up(per_thread, _MAX_VALUES_PER_THREAD),
    )
    if blocks > 1:
        yield partial_size * outputs * blocks * (1 if along_fastest else width * vector)
        yield 4 * grid  # semaphores


def _coalesced_axes(tensor: Tensor, dims: Dims, item_size: int) -> list[list[list[int]]]:
    """The reduced and the kept axes, each as [stride, size], merged and with the fastest first."""
    chosen = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
    reduced = {dim % tensor.dim() for dim in chosen}
    groups: list[list[list[int]]] = [[], []]
    for dim in sorted(range(tensor.dim()), key=tensor.stride):
        axes, stride, size = groups[dim not in reduced], tensor.stride(dim), tensor.size(dim)
        if axes and axes[-1][0] * axes[-1][1] == stride:
            axes[-1][1] *= size
        elif size > 1:
            axes.append([stride, size])
    # Past 32-bit offsets, the kernel runs on one half of the widest axis at a time.
    everything = groups[0] + groups[1]
    while sum(stride * (size - 1) for stride, size in everything) * item_size > _MAX_OFFSET:
        widest = max(everything, key=lambda axis: axis[0] * (axis[1] - 1))
        widest[1] = divide_up(widest[1], 2)
    return groups


def _block(fast: int, slow: int, threads: int) -> tuple[int, int]:
    fast, slow = (min(1 << max(size, 1).bit_length() - 1, threads) for size in (fast, slow))
    height = min(slow, threads // min(fast, _WARP))
    return min(fast, threads // height), height


@scratch_of("sum.IntList_out", "mean.out", "prod.int_out", "nansum.out")
def accumulate(self: Tensor, dims: Dims, *_: Any, out: Tensor, **_options: Any) -> Needs:
    """make_reduction, in ReduceOpsUtils.h, converts the whole input, unless from half to float."""
    dtype = self.dtype
    if out.dtype not in (dtype, accumulator(dtype)):
        dtype = out.dtype
        yield self.numel() * dtype.itemsize
    yield from staging(self, dims, accumulator(dtype).itemsize, dtype.itemsize)


@scratch_of("linalg_vector_norm.out", "norm.out", "norm.dtype_out")
def norm(self: Tensor, order: Any, dims: Dims, *_: Any, **_options: Any) -> Needs:
    return staging(self, dims, accumulator(self.dtype).itemsize)


@scratch_of("count_nonzero.dim_IntList")
def count_nonzero(self: Tensor, dims: Dims) -> Needs:
    """count_nonzero_cuda, in TensorAdvancedIndexing.cpp, sums a mask."""
    yield self.numel()
    yield self.numel() * torch.int64.itemsize
    yield from staging(self, dims, torch.int64.itemsize, torch.int64.itemsize)


def _plain(partial_size: Callable[[torch.dtype], int]) -> Callable[..., Needs]:
    def rule(self: Tensor, dims: Dims = None, *_: Any, **_options: Any) -> Needs:
        return staging(self, dims, partial_size(self.dtype))

    return rule


scratch_of("max", "min", "amax.out", "amin.out")(_plain(lambda dtype: dtype.itemsize))
scratch_of("any.out", "any.all_out", "all.out", "all.all_out")(_plain(lambda dtype: 1))
scratch_of("max.dim_max", "min.dim_min", "argmax.out", "argmin.out")(
    _plain(lambda dtype: _VALUE_WITH_INDEX)
)
# Welford's method keeps a mean, a sum of squares and two counts.
scratch_of("var.correction", "std.correction", "var_mean.correction", "std_mean.correction")(
    _plain(lambda dtype: 4 * accumulator(dtype).itemsize)
)
