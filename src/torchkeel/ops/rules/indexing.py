"""Sorting, and the kernels that sort their indices so as to add up rows in a fixed order."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkeel.ops.rules.common import (
    LONG,
    Needs,
    accumulator,
    contiguous_copy,
    is_dense,
    scratch_of,
)

_MAX_SORTED_IN_PLACE = 4096
_MAX_UNSORTED_EMBEDDING_INDICES = 3072
_ROWS_PER_THREAD = 10
_SORTED_BY_ONE_BLOCK = 256 * 9  # threads, and 8-byte items for each


def _radix_sort(count: int, key_size: int) -> int:
    """CUB's temporary storage is a second copy of the keys and values, and small histograms."""
    return count * (key_size + LONG) if count > _SORTED_BY_ONE_BLOCK else 1


@scratch_of("sort.values_stable")
def sort(self: Tensor, *, dim: int = -1, **_options: Any) -> Needs:
    """sort_cuda_kernel, in cuda/Sort.cpp, and launch_stable_sort_kernel, in cuda/SortStable.cu"""
    length = self.size(dim) if self.dim() else 1
    if length <= _MAX_SORTED_IN_PLACE:
        yield length * LONG
        return
    if not (is_dense(self) and self.stride(dim) == 1):
        yield from (self.nbytes, self.nbytes, self.numel() * LONG)  # input, values and indices
    yield from _segmented_sort(self.numel(), length, self.element_size())


def _segmented_sort(count: int, length: int, key_size: int) -> Needs:
    segments = count // length
    if segments == 1 or length >= 1_000_000:  # one segment at a time
        yield from (length * LONG, _radix_sort(length, key_size))
    elif segments < 128:  # all at once, each index paired with its segment
        yield from (2 * count * LONG, count * key_size, _radix_sort(count, key_size))
    else:
        yield from (count * LONG, _radix_sort(count, key_size))


@scratch_of("topk.values")
def topk(
    self: Tensor, k: int, dim: int, largest: bool, ordered: bool, *, values: Tensor, **_: Any
) -> Needs:
    """topk_out_cuda, in cuda/TensorTopK.cpp"""
    yield contiguous_copy(self)
    if ordered and k > _MAX_SORTED_IN_PLACE:
        yield from (values.numel() * LONG, values.nbytes)
        yield from _segmented_sort(values.numel(), k, values.element_size())


@scratch_of("multinomial", "multinomial.out")
def multinomial(self: Tensor, count: int, replacement: bool, **_options: Any) -> Needs:
    """multinomial_out, in Distributions.cpp: exponential noise, or a normalised running sum."""
    yield self.nbytes
    if replacement and count > 1:
        yield from (self.nbytes, self.nbytes)


@scratch_of("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, indices: Tensor, rows: int, padding: int, by_frequency: bool
) -> Needs:
    """cuda/Embedding.cu, and the two-pass kernel of cuda/EmbeddingBackwardKernel.cu"""
    yield from (contiguous_copy(indices), contiguous_copy(grad))
    count, index_size = indices.numel(), indices.element_size()
    if count <= _MAX_UNSORTED_EMBEDDING_INDICES and not by_frequency:
        return
    segments = min(count, rows)
    partials = count // _ROWS_PER_THREAD + segments
    yield from (size * index_size for size in (count, count, count, segments, segments, partials))
    yield partials * grad.size(-1) * accumulator(grad.dtype).itemsize


@scratch_of("_index_put_impl_")
def index_put(
    self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool
) -> Needs:
    """index_put_with_sort_kernel, in cuda/Indexing.cu"""
    if not accumulate and not torch.are_deterministic_algorithms_enabled():
        return
    given = [index for index in indices if index is not None]
    if any(index.element_size() == 1 for index in given):  # a mask selects as many as are written
        count = len(values) if values.dim() else 1
    else:
        count = math.prod(torch.broadcast_shapes(*(index.shape for index in given)))
    yield from (contiguous_copy(self), count * LONG, contiguous_copy(values))
    yield from (count * LONG, count * LONG, count * LONG, _radix_sort(count, LONG))
