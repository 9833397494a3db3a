"""Normalisation. On CUDA the saved statistics are floats even for half inputs."""

from typing import Any

import torch
from torch import Tensor

from torchkeel.ops._torch import suggested_memory_format
from torchkeel.ops.rules.common import accumulator, results_of


def _statistic(input: Tensor, *size: int) -> Tensor:
    return input.new_empty(size, dtype=accumulator(input.dtype))


def _per_row(input: Tensor, shape: list[int]) -> Tensor:
    rows = input.dim() - len(shape)
    if list(input.shape[rows:]) != list(shape):
        raise RuntimeError(
            f"Given normalized_shape={shape}, expected input with shape [*, "
            f"{', '.join(map(str, shape))}], but got input of size{list(input.shape)}"
        )
    return _statistic(input, *input.shape[:rows], *[1] * len(shape))


def _wanted(mask: list[bool], *like: Tensor | None) -> tuple[Tensor | None, ...]:
    return tuple(
        tensor.new_empty(tensor.shape) if wanted and tensor is not None else None
        for wanted, tensor in zip(mask, like, strict=True)
    )


def _in_suggested_format(input: Tensor) -> Tensor:
    return torch.empty_like(input, memory_format=suggested_memory_format(input))


@results_of("native_layer_norm")
def layer_norm(input: Tensor, shape: list[int], weight: Tensor | None, *_: Any) -> Any:
    """layer_norm_cuda, in cuda/layer_norm_kernel.cu"""
    if weight is not None and weight.dtype != input.dtype:
        raise RuntimeError(f"expected scalar type {input.dtype} but found {weight.dtype}")
    return input.new_empty(input.shape), _per_row(input, shape), _per_row(input, shape)


@results_of("native_layer_norm_backward")
def layer_norm_backward(grad: Tensor, input: Tensor, *rest: Any) -> Any:
    *_, weight, bias, mask = rest
    return _wanted(mask, input, weight, bias)


@results_of("_fused_rms_norm")
def rms_norm(input: Tensor, shape: list[int], *_: Any) -> Any:
    """_fused_rms_norm_cuda, in cuda/layer_norm_kernel.cu"""
    return input.new_empty(input.shape), _per_row(input, shape)


@results_of("_fused_rms_norm_backward")
def rms_norm_backward(grad: Tensor, input: Tensor, *rest: Any) -> Any:
    *_, weight, mask = rest
    return _wanted(mask, input, weight)


@results_of("native_group_norm")
def group_norm(input: Tensor, weight: Any, bias: Any, batch: int, *rest: Any) -> Any:
    """native_group_norm, in group_norm.cpp. Unlike the others, it keeps the input's type."""
    *_, groups, _epsilon = rest
    return input.new_empty(input.shape), *(input.new_empty(batch, groups) for _ in range(2))


@results_of("native_group_norm_backward")
def group_norm_backward(grad: Tensor, input: Tensor, mean: Any, rstd: Any, *rest: Any) -> Any:
    weight, *_, mask = rest
    return _wanted(mask, input, weight, weight)


@results_of("native_batch_norm")
def batch_norm(input: Tensor, *_: Any) -> Any:
    """batch_norm_cuda, in cuda/Normalization.cu"""
    return torch.empty_like(input), *(_statistic(input, input.size(1)) for _ in range(2))


@results_of("native_batch_norm_backward")
def batch_norm_backward(grad: Tensor, input: Tensor, weight: Tensor | None, *rest: Any) -> Any:
    mask = rest[-1]
    return _in_suggested_format(input) if mask[0] else None, *_wanted(mask[1:], weight, weight)


@results_of("cudnn_batch_norm")
def cudnn_batch_norm(input: Tensor, weight: Tensor, *rest: Any) -> Any:
    """cudnn/BatchNorm.cpp. cuDNN alone knows the size of its reserve, which is taken as zero."""
    *_, training, _momentum, _epsilon = rest
    statistics = (weight.new_empty(len(weight) if training else 0) for _ in range(2))
    return _in_suggested_format(input), *statistics, input.new_empty(0, dtype=torch.uint8)


@results_of("cudnn_batch_norm_backward")
def cudnn_batch_norm_backward(input: Tensor, grad: Tensor, weight: Tensor, *_: Any) -> Any:
    return _in_suggested_format(input), torch.empty_like(weight), torch.empty_like(weight)


# The pieces of SyncBatchNorm, in cuda/Normalization.cu.


@results_of("batch_norm_stats", "batch_norm_gather_stats", "batch_norm_gather_stats_with_counts")
def batch_statistics(input: Tensor, *_: Any) -> Any:
    return tuple(_statistic(input, input.size(1)) for _ in range(2))


@results_of("batch_norm_elemt", "batch_norm_backward_elemt")
def batch_norm_elementwise(first: Tensor, *_: Any) -> Tensor:
    return _in_suggested_format(first)


@results_of("batch_norm_backward_reduce")
def batch_norm_reduce(grad: Tensor, input: Tensor, mean: Tensor, invstd: Any, *rest: Any) -> Any:
    weight, for_input, for_weight, for_bias = rest
    return _wanted([for_input, for_input, for_weight, for_bias], mean, mean, weight, weight)
