"""Calls that a card refuses however much memory it has: too large a grid, or index, for the kernel.

These are the limits of PyTorch 2.13 and 2.14, with their messages. Earlier releases have more.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from torchkeel.base.errors import refused_by_card
from torchkeel.ops._torch import suggested_memory_format
from torchkeel.ops.rules.common import describe, overloads_of

Arguments = Mapping[str, Any]
Check = Callable[[Arguments], None]

MAX_GRID_HEIGHT = 65_535  # blocks along y, and along z
_INT_MAX = 2**31 - 1


def check_grid(*heights: int) -> None:
    """The extents along y and z of a kernel's grid."""
    if max(heights) > MAX_GRID_HEIGHT:
        raise refused_by_card(torch.AcceleratorError("CUDA error: invalid configuration argument"))


def _require(condition: bool, message: str) -> None:
    if not condition:
        raise refused_by_card(RuntimeError(message))


def _limit_of(*operators: str) -> Callable[[Check], Check]:
    def enter(check: Check) -> Check:
        describe(overloads_of(*operators), check_limits=check)
        return check

    return enter


def _has_32_bit_indices(tensor: Tensor) -> bool:
    """canUse32BitIndexMath, in IndexingUtils.cpp. A small view of a large tensor may fail it."""
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return not tensor.numel() or max(tensor.numel(), last) < _INT_MAX


@_limit_of("_scaled_dot_product_flash_attention")
def flash_attention(call: Arguments) -> None:
    """run_flash_fwd, in flash_fwd_launch_template.h: blocks for each sequence and each head."""
    check_grid(*call["query"].shape[:2])


@_limit_of("_flash_attention_forward", "_efficient_attention_forward")
def direct_attention(call: Arguments) -> None:
    """The heads come after the positions, and sequences may be packed."""
    query, starts = call["query"], call.get("cum_seq_q", call.get("cu_seqlens_q"))
    check_grid(len(query) if starts is None else len(starts) - 1, query.size(-2))


@_limit_of("_scaled_dot_product_efficient_attention")
def efficient_attention(call: Arguments) -> None:
    """attention.cu splits a large batch, and getBlocksGrid in kernel_forward.h has the heads."""
    batch, heads = call["query"].shape[:2]
    _require(
        batch <= MAX_GRID_HEIGHT or not call["dropout_p"],
        "Efficient attention cannot produce valid seed and offset outputs when the batch size "
        f"exceeds ({MAX_GRID_HEIGHT}).",
    )
    check_grid(heads)


@_limit_of("_scaled_dot_product_cudnn_attention")
def cudnn_attention(call: Arguments) -> None:
    _require(
        max(call["query"].shape[:2]) <= MAX_GRID_HEIGHT,
        f"cuDNN SDPA does not support batch size or num_heads greater than {MAX_GRID_HEIGHT}",
    )


@_limit_of("reflection_pad2d", "reflection_pad3d", "replication_pad2d")
def padding(call: Arguments) -> None:
    """cuda/ReflectionPad.cu and cuda/ReplicationPadding.cu"""
    _require(_has_32_bit_indices(call["self"]), "input tensor must fit into 32-bit index math")


@_limit_of("reflection_pad1d_backward", "reflection_pad3d_backward")
def reflection_backward(call: Arguments) -> None:
    padding(call)
    padding({"self": call["grad_output"]})


@_limit_of("replication_pad2d_backward", "replication_pad3d_backward")
def replication_backward(call: Arguments) -> None:
    padding(call)
    _require(
        _has_32_bit_indices(call["grad_output"]),
        "output gradient tensor must fit into 32-bit index math",
    )


def _convolved_elements(call: Arguments) -> int:
    input, weight = call["self"], call["weight"]
    axes = (input.shape[2:], weight.shape[2:], call["stride"], call["padding"], call["dilation"])
    extents = (
        (size + 2 * margin - dilation * (kernel - 1) - 1) // stride + 1
        for size, kernel, stride, margin, dilation in zip(*axes, strict=True)
    )
    return len(input) * len(weight) * math.prod(extents)


@_limit_of("_conv_depthwise2d")
def depthwise_2d(call: Arguments) -> None:
    """conv_depthwise2d_forward_out, in cuda/DepthwiseConv2d.cu"""
    _require(
        max(call["self"].numel(), _convolved_elements(call)) < _INT_MAX,
        "Expected canUse32BitIndexMath(input) && canUse32BitIndexMath(output) to be true, "
        "but got false.",
    )


@_limit_of("conv_depthwise3d")
def depthwise_3d(call: Arguments) -> None:
    """cuda/DepthwiseConv3d.cu"""
    _require(call["self"].numel() <= _INT_MAX, "Input tensor is too large.")
    _require(_convolved_elements(call) <= _INT_MAX, "Output tensor is too large.")


@_limit_of("upsample_nearest1d", "_upsample_nearest_exact1d")
def nearest_1d(call: Arguments) -> None:
    """cuda/UpSampleNearest1d.cu"""
    if (size := call.get("output_size")) and "self" in call:
        _require(
            call["self"].shape[:2].numel() * size[0] <= _INT_MAX,
            "Expected output.numel() <= std::numeric_limits<int32_t>::max() to be true, "
            "but got false.",
        )


@_limit_of("upsample_nearest2d_backward", "_upsample_nearest_exact2d_backward")
def nearest_2d_backward(call: Arguments) -> None:
    """cuda/UpSampleNearest2d.cu: only its channels-last kernel has the limit."""
    grad = call["grad_output"]
    if suggested_memory_format(grad) == torch.channels_last and grad.size(1) >= 4:
        for name, shape in {"grad_input": call["input_size"], "grad_output": grad.shape}.items():
            _require(
                math.prod(shape) < _INT_MAX,
                f"upsample_nearest_nhwc only supports {name} tensors with less than INT_MAX "
                f"elements, but got {list(shape)}",
            )


@_limit_of("_adaptive_avg_pool2d")
def adaptive_pooling(call: Arguments) -> None:
    """cuda/AdaptiveAveragePooling.cu: likewise."""
    input = call["self"]
    _require(
        input.numel() < _INT_MAX or suggested_memory_format(input) != torch.channels_last,
        "input_.numel() < std::numeric_limits<int32_t>::max() INTERNAL ASSERT FAILED",
    )


@_limit_of("sort")
def sort(call: Arguments) -> None:
    """sort_cuda_kernel, in cuda/Sort.cpp"""
    values = call["self"]
    _require(
        values.numel() <= _INT_MAX or values.size(call["dim"]) <= _INT_MAX,
        "The dimension being sorted can not have more than INT_MAX elements.",
    )


@_limit_of("_unique", "_unique2")
def unique(call: Arguments) -> None:
    """cuda/UniqueCub.cu, which sorts all but booleans."""
    _require(
        call["self"].numel() <= _INT_MAX or call["self"].dtype == torch.bool,
        "cub sort does not support sorting more than INT_MAX elements",
    )


@_limit_of("multinomial")
def multinomial(call: Arguments) -> None:
    """multinomial_out, in Distributions.cpp"""
    categories = call["self"].shape[-1:].numel()
    _require(categories <= 2**24, "number of categories cannot exceed 2^24")
