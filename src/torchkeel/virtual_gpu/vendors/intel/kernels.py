"""Where Intel's kernels differ: oneDNN's attention and convolutions, and those of torch-xpu-ops."""

import functools
from typing import Any

import torch
from torch import Tensor

from torchkeel.hardware.features import gpu_feature
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.hardware.software import Software
from torchkeel.ops.rules import convolution
from torchkeel.ops.rules.attention import gradients_for_each_head
from torchkeel.ops.rules.common import (
    FLOAT,
    TORCH_RELEASE,
    Needs,
    contiguous_copy,
    describe,
    is_deterministic,
    results_of,
    round_up,
    scratch_of,
)
from torchkeel.virtual_gpu.cpu_kernels import attention
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels.attention_choice import (
    CUDNN,
    EFFICIENT,
    FLASH,
    MATH,
    OVERRIDEABLE,
    AttentionChoice,
    Request,
    heads_match,
    is_training,
    suits_flash,
)
from torchkeel.virtual_gpu.kernels.registration import library_for
from torchkeel.virtual_gpu.kernels.vendor import Vendor
from torchkeel.virtual_gpu.vendors import borrowing

aten = torch.ops.aten

_ONEDNN_ATTENTION = "_scaled_dot_product_fused_attention_overrideable"


def _onednn_accepts(request: Request, _card: DeviceProfile) -> bool:
    """mkldnn/xpu/Attention.cpp. Up to PyTorch 2.14, it has no backward pass."""
    mask = request.attn_mask
    return (
        not is_training(request)
        and not (mask is not None and mask.requires_grad and torch.is_grad_enabled())
        and not request.dropout
        and request.query.dtype != torch.float64
        and max(request.query.size(-1), request.value.size(-1)) <= 576
        and heads_match(request, may_group=True)
        and not is_deterministic()
    )


def _flash_accepts(request: Request, card: DeviceProfile) -> bool:
    """transformers/xpu/sdp_utils.cpp. It takes no mask, so padded batches train on math."""
    return (
        ((2, 11) if is_training(request) else (2, 10)) <= TORCH_RELEASE
        and bool(gpu_feature("flash_attention", card, Software()))
        and suits_flash(request, widest=256)
        and (TORCH_RELEASE >= (2, 13) or request.query.size(-1) in (64, 96, 128, 192))
        and (TORCH_RELEASE >= (2, 14) or not request.dropout)
        and not is_deterministic()
    )


def _efficient_accepts(request: Request, _card: DeviceProfile) -> bool:
    """PyTorch accepts the request, and runs the math kernel."""
    return heads_match(request, may_group=False)


def _attend(
    choice: AttentionChoice,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """scaled_dot_product_attention, in transformers/attention.cpp, which other builds can't run."""
    if not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("Expected query, key, and value to have the same dtype")
    if mask is not None and causal:
        raise RuntimeError("Explicit attn_mask should not be set when is_causal=True")
    tensors = query, key, value
    backend = choice.choose(*tensors, mask, dropout, causal, enable_gqa=enable_gqa)
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(mask, 0.0, query.new_full((), -torch.inf))
    if backend == FLASH:
        return aten._scaled_dot_product_flash_attention(*tensors, dropout, causal, scale=scale)[0]
    if backend == OVERRIDEABLE:
        return getattr(aten, _ONEDNN_ATTENTION)(*tensors, mask, dropout, causal, scale=scale)[0]
    options = {"scale": scale, "enable_gqa": enable_gqa}
    return aten._scaled_dot_product_attention_math(*tensors, mask, dropout, causal, **options)[0]


@scratch_of("_scaled_dot_product_flash_attention_backward")
def _flash_backward(
    grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **_options: Any
) -> Needs:
    """mha_bwd.cpp, in torch-xpu-ops"""
    batch, heads, length, width = query.shape
    yield from gradients_for_each_head(query, key, value)
    yield batch * heads * length * FLOAT  # the softmax's row sums
    yield batch * heads * round_up(length, 128) * width * FLOAT  # the query's gradient
    yield batch * heads * round_up(key.size(2), 128) * 256 * query.element_size()


@scratch_of("_softmax_backward_data.out")
def _softmax_backward(grad: Tensor, output: Tensor, *_: Any, **_options: Any) -> Needs:
    """SoftMaxKernels.cpp, in torch-xpu-ops, makes no product of the two first."""
    yield from map(contiguous_copy, (grad, output))


@results_of("convolution_overrideable")
def _convolution(input: Tensor, weight: Tensor, _bias: Any, *geometry: Any) -> Tensor:
    """mkldnn/xpu/Conv.cpp"""
    return convolution.output_of(input, weight, *geometry)


@scratch_of("convolution_overrideable")
def _convolution_copies(input: Tensor, weight: Tensor, *_: Any) -> Needs:
    layout = convolution.layout_of_either(input, weight)
    yield from (contiguous_copy(tensor, layout) for tensor in (input, weight))


def _onednn_on_cpu(
    query: Tensor, key: Tensor, value: Tensor, bias: Any, *rest: Any, scale: Any = None
) -> Any:
    return attention.cudnn(query, key, value, bias, True, *rest, scale=scale)


describe(["convolution_overrideable"], cpu_kernel=torch.convolution, uses_cudnn_workspace=True)
describe([_ONEDNN_ATTENTION], route="python", cpu_kernel=_onednn_on_cpu)


def _install(gpu: VirtualGpu, choice: AttentionChoice) -> None:
    borrowing.doubt_limits(gpu)
    library = library_for("aten")
    for key in ("AutogradXPU", "XPU"):  # above autograd, which differentiates what we call
        library.impl("scaled_dot_product_attention", functools.partial(_attend, choice), key)


VENDOR = Vendor(
    attention={OVERRIDEABLE: _onednn_accepts, FLASH: _flash_accepts, EFFICIENT: _efficient_accepts},
    attention_order=lambda _: [OVERRIDEABLE, FLASH, MATH, EFFICIENT, CUDNN],
    workspace=lambda *_: ("oneDNN", 0),  # it takes a scratchpad for each call, and keeps none
    fuses_recurrence=lambda _: not torch.is_grad_enabled(),  # use_mkldnn, in RNN.cpp
    install=_install,
    watch_for_doubts=borrowing.note_borrowed_rules,
)
