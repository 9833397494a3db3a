"""Convolutions. cuDNN chooses its workspace by benchmarks and heuristics, so that is not here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel.ops._torch import suggested_memory_format
from torchkeel.ops.rules.common import Needs, accumulator, contiguous_copy, results_of, scratch_of
from torchkeel.ops.rules.reductions import staging

Ints = list[int]


def layout_of_either(input: Tensor, weight: Tensor) -> torch.memory_format:
    """cudnn_conv_suggest_memory_format, in ConvUtils.h: channels last if either tensor is."""
    if input.dtype == torch.float64:
        return torch.contiguous_format
    layout = suggested_memory_format(input)
    return suggested_memory_format(weight) if layout == torch.contiguous_format else layout


def output_of(input: Tensor, weight: Tensor, *geometry: Any) -> Tensor:
    if input.dtype != weight.dtype:
        raise RuntimeError(
            f"Input type ({input.dtype}) and weight type ({weight.dtype}) should be the same"
        )
    plain = torch.convolution(input, weight, None, *geometry)
    return torch.empty_like(plain, memory_format=layout_of_either(input, weight))


@results_of("cudnn_convolution")
def cudnn_convolution(
    input: Tensor, weight: Tensor, padding: Ints, stride: Ints, dilation: Ints, groups: int, *_: Any
) -> Tensor:
    """cudnn/ConvShared.cpp"""
    return output_of(input, weight, stride, padding, dilation, False, [0], groups)


@results_of("cudnn_convolution_transpose")
def cudnn_convolution_transpose(input: Tensor, weight: Tensor, *options: Any) -> Tensor:
    padding, output_padding, stride, dilation, groups, *_ = options
    return output_of(input, weight, stride, padding, dilation, True, output_padding, groups)


@results_of("_conv_depthwise2d", "conv_depthwise3d")
def depthwise(input: Tensor, weight: Tensor, size: Ints, bias: Any, *geometry: Ints) -> Tensor:
    """cuda/DepthwiseConv2d.cu and cuda/DepthwiseConv3d.cu"""
    return output_of(input, weight, *geometry, False, [0], input.size(1)).contiguous()


@results_of("_slow_conv2d_forward", "slow_conv_dilated2d", "slow_conv_dilated3d")
def without_cudnn(input: Tensor, weight: Tensor, size: Ints, bias: Any, *geometry: Ints) -> Tensor:
    """cuda/ConvolutionMM2d.cu and cuda/NaiveDilatedConvolution.cu"""
    stride, padding, dilation = (*geometry, [1])[:3]
    return output_of(input, weight, stride, padding, dilation, False, [0], 1).contiguous()


@results_of("slow_conv_transpose3d")
def transpose_without_cudnn(input: Tensor, weight: Tensor, *options: Any) -> Tensor:
    """cuda/NaiveConvolutionTranspose3d.cu"""
    *_, stride, padding, output_padding, dilation = options
    return output_of(input, weight, stride, padding, dilation, True, output_padding, 1).contiguous()


def enter_backward(layout_of: Callable[[Tensor, Tensor], torch.memory_format]) -> None:
    """convolution_backward, in Convolution.cpp, for a library that chooses its layout so."""

    @results_of("convolution_backward")
    def backward(grad: Tensor, input: Tensor, weight: Tensor, *options: Any) -> Any:
        layout, mask = layout_of(input, weight), options[-1]
        return (
            torch.empty_like(input, memory_format=layout) if mask[0] else None,
            torch.empty_like(weight, memory_format=layout) if mask[1] else None,
            grad.new_empty(grad.size(1)) if mask[2] else None,
        )

    @scratch_of("convolution_backward")
    def backward_scratch(grad: Tensor, input: Tensor, weight: Tensor, *options: Any) -> Needs:
        layout, mask = layout_of(input, weight), options[-1]
        yield from (contiguous_copy(tensor, layout) for tensor in (weight, input, grad))
        if mask[2]:
            yield from staging(grad, [0, *range(2, grad.dim())], accumulator(grad.dtype).itemsize)


enter_backward(layout_of_either)
