"""Kernels whose only hidden cost is a copy of an argument, in the layout or type that they need."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkeel.ops._torch import suggested_memory_format
from torchkeel.ops.rules.common import (
    Needs,
    contiguous_copy,
    is_dense,
    scratch_of,
)

# The positions of the arguments on which each kernel calls `contiguous()`.
_MADE_CONTIGUOUS = {
    # cuda/SoftMax.cu
    "_softmax.out": [0],
    "_log_softmax.out": [0],
    "_log_softmax_backward_data.out": [0, 1],
    # cuda/Loss.cu and cuda/NLLLoss2d.cu
    "nll_loss_forward.output": [0, 1],
    "nll_loss2d_forward": [0, 1],
    "nll_loss2d_backward": [2],
    # cuda/layer_norm_kernel.cu and group_norm.cpp
    "native_layer_norm": [0],
    "native_layer_norm_backward": [0, 1],
    "native_group_norm": [0],  # before PyTorch 2.14, its callers make these copies
    "native_group_norm_backward": [0, 1],
    "_fused_rms_norm": [0],
    "_fused_rms_norm_backward": [0, 1],
    # cuda/DepthwiseConv2d.cu, cuda/Im2Col.cu, cuda/Col2Im.cu and cuda/TensorTransformations.cu
    "_conv_depthwise2d": [0, 1],
    "im2col": [0],
    "col2im": [0],
    "roll": [0],
    # cuda/ReflectionPad.cu
    "reflection_pad2d": [0],
    "reflection_pad2d_backward": [0],
}
# These keep channels last: the position of the argument that chooses the layout, then those copied.
_MADE_CONTIGUOUS_LIKE = {
    # cuda/DilatedMaxPool2d.cu and cuda/AveragePool2d.cu
    "max_pool2d_with_indices.out": (0, [0]),
    "max_pool2d_with_indices_backward.grad_input": (1, [1, 0]),
    "avg_pool2d.out": (0, [0]),
    "avg_pool2d_backward.grad_input": (1, [1, 0]),
    # cuda/UpSampleNearest2d.cu and cuda/UpSampleBilinear2d.cu
    "upsample_nearest2d.out": (0, [0]),
    "upsample_nearest2d_backward.grad_input": (0, [0]),
    "upsample_bilinear2d_backward.grad_input": (0, [0]),
}


def _copies(positions: list[int], like: int | None = None) -> Callable[..., Needs]:
    def rule(*args: Any, **_options: Any) -> Needs:
        layout = torch.contiguous_format if like is None else suggested_memory_format(args[like])
        return (contiguous_copy(args[position], layout) for position in positions)

    return rule


for _name, _positions in _MADE_CONTIGUOUS.items():
    scratch_of(_name)(_copies(_positions))
for _name, (_like, _positions) in _MADE_CONTIGUOUS_LIKE.items():
    scratch_of(_name)(_copies(_positions, _like))


@scratch_of("_softmax_backward_data.out")
def softmax_backward(grad: Tensor, output: Tensor, *_: Any, **_options: Any) -> Needs:
    """softmax_backward_cuda_out, in cuda/SoftMax.cu, first multiplies the two."""
    yield grad.nbytes
    yield contiguous_copy(grad) if is_dense(grad) else 0  # the product inherits the layout
    yield contiguous_copy(output)


@scratch_of("mse_loss.out", "smooth_l1_loss.out")
def elementwise_loss(self: Tensor, target: Tensor, reduction: int, *_: Any, **_out: Any) -> Needs:
    """Loss.cpp: the loss of each element is stored before it is reduced."""
    yield max(self.nbytes, target.nbytes) if reduction else 0


@scratch_of("cumsum.out", "cumprod.out")
def scan(self: Tensor, dim: int, *, out: Tensor, **_options: Any) -> Needs:
    """impl_func_cum_ops, in ReduceOps.cpp, and scan_dim, in cuda/ScanUtils.cuh."""
    yield out.nbytes if self.dtype != out.dtype else 0
    yield 0 if self.is_contiguous() else out.nbytes


@scratch_of("copy_")
def transfer(target: Tensor, source: Tensor, non_blocking: bool = False) -> Needs:
    """copy_kernel_cuda, in cuda/Copy.cu: only like bytes in a like order cross to the host."""
    same_type = target.dtype == source.dtype
    same_layout = (target.is_contiguous() and source.is_contiguous()) or (
        target.stride() == source.stride() and is_dense(target)
    )
    if target.is_cpu == source.is_cpu or (same_type and same_layout):
        return
    on_gpu, on_host = (source, target) if target.is_cpu else (target, source)
    if non_blocking and not same_type:  # only then is the type converted on the GPU
        yield target.numel() * on_host.element_size()
    else:
        yield contiguous_copy(on_gpu)
