"""Sorting, and the kernels that sort their indices so as to add up rows in a fixed order."""

import math
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor

from torchkeel.ops.rules.common import (
    LONG,
    TORCH_RELEASE,
    Needs,
    accumulator,
    contiguous_copy,
    divide_up,
    is_dense,
    is_deterministic,
    multiprocessors,
    round_up,
    scratch_of,
)

_MAX_SORTED_IN_PLACE = 4096
_MAX_UNSORTED_EMBEDDING_INDICES = 3072
_ROWS_PER_THREAD = 10
_MAX_ATOMIC_BLOCKS_PER_SM = 4
_SORTED_BY_ONE_BLOCK = 256 * 9  # threads, and 8-byte items for each


def _radix_sort(count: int, key_size: int, value_size: int = LONG) -> int:
    """CUB's temporary storage is a second copy of the keys and values, and small histograms."""
    return count * (key_size + value_size) if count > _SORTED_BY_ONE_BLOCK else 1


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
    """cuda/Embedding.cu"""
    yield from (contiguous_copy(indices), contiguous_copy(grad))
    if indices.numel() > _MAX_UNSORTED_EMBEDDING_INDICES or by_frequency:
        yield from _sum_by_row(grad, indices, rows, may_use_atomics=TORCH_RELEASE >= (2, 11))


@scratch_of("_embedding_bag_backward")
def embedding_bag_backward(grad: Tensor, indices: Tensor, *rest: Any) -> Needs:
    """embedding_bag_backward_cuda_sum_avg, in cuda/EmbeddingBag.cu"""
    rows, takes_maximum = rest[4], rest[6] == 2
    yield contiguous_copy(grad)
    if indices.numel() and not takes_maximum:
        yield from _sum_by_row(grad, indices, rows, may_use_atomics=False)


def _sum_by_row(grad: Tensor, indices: Tensor, rows: int, *, may_use_atomics: bool) -> Needs:
    """cuda/EmbeddingBackwardKernel.cu adds up partial sums, or for few rows adds atomically."""
    count, index_size, width = indices.numel(), indices.element_size(), grad.size(-1)
    segments = min(count, rows)
    partials = count // _ROWS_PER_THREAD + segments
    yield from (size * index_size for size in (count, count, count, segments, segments, partials))
    threads = round_up(max(width, 1), 32)
    blocks = divide_up(segments * threads, min(threads, 1024))
    sms, _ = multiprocessors(grad)
    is_narrow = blocks < sms * _MAX_ATOMIC_BLOCKS_PER_SM and partials > 4 * blocks
    sum_type = accumulator(grad.dtype)
    if may_use_atomics and is_narrow and not is_deterministic():
        yield partials * index_size
        yield 0 if sum_type == grad.dtype else rows * width * sum_type.itemsize
    else:
        yield partials * width * sum_type.itemsize


@scratch_of("_index_put_impl_")
def index_put(
    self: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool, unsafe: bool
) -> Needs:
    """index_put_with_sort_kernel, in cuda/Indexing.cu"""
    if not accumulate and not is_deterministic():
        return
    given = [index for index in indices if index is not None]
    if any(index.element_size() == 1 for index in given):  # a mask selects as many as are written
        count, written = len(values) if values.dim() else 1, values.numel()
    else:
        count = math.prod(torch.broadcast_shapes(*(index.shape for index in given)))
        whole = [size for size, index in zip_longest(self.shape, indices) if index is None]
        written = count * math.prod(whole)
    expanded = written * values.element_size() if written > values.numel() else 0
    yield from _sorted_put(self, count, expanded or contiguous_copy(values))


def _sorted_put(self: Tensor, count: int, copy_of_values: int) -> Needs:
    yield from (contiguous_copy(self), count * LONG, copy_of_values)
    yield from (count * LONG, count * LONG, count * LONG, _radix_sort(count, LONG))


@scratch_of("scatter.src_out", "scatter_add.out")
def scatter(self: Tensor, dim: int, index: Tensor, source: Tensor, *, out: Tensor) -> Needs:
    """_scatter_via_index_put, in TensorAdvancedIndexing.cpp, is the deterministic one."""
    if not is_deterministic() or not index.dim() or not index.numel():
        return
    dim %= index.dim()
    takes_rows = not any(index.stride(other) for other in range(index.dim()) if other != dim)
    is_whole = source.shape == index.shape and source.is_contiguous()
    copy = 0 if is_whole else index.numel() * source.element_size()
    yield from _sorted_put(out, index.size(dim) if takes_rows else index.numel(), copy)


@scratch_of("scatter_reduce.two_out")
def scatter_reduce(
    self: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, out: Tensor, **_: Any
) -> Needs:
    """scatter_reduce_two, in TensorAdvancedIndexing.cpp: a mean adds up ones to get its counts."""
    if reduce == "mean":
        yield from (source.nbytes, out.nbytes, out.numel())
    if reduce in ("sum", "mean"):
        yield from scatter(self, dim, index, source, out=out)


@scratch_of("masked_scatter_")
def masked_scatter(self: Tensor, mask: Tensor, source: Tensor) -> Needs:
    """masked_scatter__cuda, in cuda/IndexKernel.cpp, takes a prefix sum of the broadcast mask."""
    yield self.numel() * LONG
    yield 0 if mask.numel() == self.numel() and mask.is_contiguous() else self.numel()
    yield contiguous_copy(source)


@scratch_of("randperm.generator_out")
def randperm(count: int, *, out: Tensor, **_options: Any) -> Needs:
    """cuda/Randperm.cu sorts a range by random keys, long enough that they rarely collide."""
    possible_keys = count - (6 * count**2 + 1) / (12 * math.log(0.9))
    key_size = 4 if possible_keys <= 2**32 else 8
    yield from (count * out.element_size(), count * key_size, count * key_size)
    yield _radix_sort(count, key_size, out.element_size())


@scratch_of("_unique", "_unique2")
def unique(self: Tensor, ordered: bool, return_inverse: bool, *_: Any) -> Needs:
    """cuda/UniqueCub.cu sorts a copy, except of booleans, which it counts."""
    yield contiguous_copy(self)
    if self.dtype != torch.bool:
        yield self.nbytes
        yield from [self.numel() * LONG] * 2 * return_inverse
        yield _radix_sort(self.numel(), self.element_size(), LONG * return_inverse)
