"""Where ROCm's kernels differ: attention by AOTriton, MIOpen, and two BLAS libraries.

Its other kernels are compiled from the CUDA sources that ops/rules follows.
"""

import os
from typing import Any

import torch
from torch import Tensor

from torchkeel.hardware.features import gpu_feature
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.hardware.software import Software, experimental_rocm_attention, rocm_version
from torchkeel.ops.rules import convolution, normalization
from torchkeel.ops.rules.common import (
    FLOAT,
    TORCH_RELEASE,
    Needs,
    contiguous_copy,
    describe,
    results_of,
    scratch_of,
)
from torchkeel.virtual_gpu.cpu_kernels import attention, layers
from torchkeel.virtual_gpu.execution.scratch import configured_workspace
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels.attention_choice import (
    EFFICIENT,
    FLASH,
    HALVES,
    Request,
    suits_flash,
)
from torchkeel.virtual_gpu.kernels.vendor import Vendor
from torchkeel.virtual_gpu.operators import Call
from torchkeel.virtual_gpu.vendors import borrowing

_PREFER_HIPBLASLT = ("gfx90a", "gfx942", "gfx950", "gfx120")  # cuda/detail/CUDAHooks.cpp
_ONLY_IN_ROCBLAS = ("addmv", "dot", "vdot", "linalg_solve_triangular")


def _workspace(card: DeviceProfile, call: Call | None) -> tuple[str, int]:
    """cuda/CublasHandlePool.cpp. A product with a bias goes to hipBLASLt on any card."""
    if call and call.operator.family not in _ONLY_IN_ROCBLAS:
        first = call.inputs[0]
        has_bias = "addmm" in call.operator.family and first.dim() == 1
        if first.dtype != torch.float64 and (
            has_bias or card.architecture.startswith(_PREFER_HIPBLASLT)
        ):
            return "hipBLASLt", (76 if TORCH_RELEASE < (2, 15) else 80) << 20
    usual = (128 if card.architecture.startswith(("gfx94", "gfx95")) else 32) << 20
    return "rocBLAS", configured_workspace(
        "CUBLAS_WORKSPACE_CONFIG", configured_workspace("HIPBLAS_WORKSPACE_CONFIG", usual)
    )


def _has(feature: str, card: DeviceProfile) -> bool:
    software = Software(
        rocm=rocm_version(), experimental_rocm_attention=experimental_rocm_attention()
    )
    return bool(gpu_feature(feature, card, software))


def _widest_head(card: DeviceProfile) -> int:
    return 256 if card.architecture.startswith("gfx11") else 512


def _flash_accepts(request: Request, card: DeviceProfile) -> bool:
    """This and the next are the ROCm branches of transformers/cuda/sdp_utils.cpp."""
    return _has("flash_attention", card) and suits_flash(request, widest=_widest_head(card))


def _efficient_accepts(request: Request, card: DeviceProfile) -> bool:
    query, mask = request.query, request.attn_mask
    widths = query.size(-1), request.value.size(-1)
    return (
        _has("efficient_attention", card)
        and query.dtype in (*HALVES, torch.float32)
        and query.size(1) == request.key.size(1)
        and all(n % (16 // query.dtype.itemsize) == 0 and n <= _widest_head(card) for n in widths)
        and (mask is None or mask.dtype in (torch.bool, query.dtype))
    )


@scratch_of("_scaled_dot_product_flash_attention_backward")
@scratch_of("_scaled_dot_product_efficient_attention_backward")
def _attention_backward(grad: Tensor, query: Tensor, *_: Any, **_options: Any) -> Needs:
    """mha_bwd_aot, in mha_all_aot.hip: two floats for each row, and no accumulators."""
    yield contiguous_copy(grad.transpose(1, 2))
    yield from [query.shape[:3].numel() * FLOAT] * 2


@scratch_of("_scaled_dot_product_efficient_attention")
def _efficient(*_: Any, **_options: Any) -> Needs:
    yield 0


def _efficient_on_cpu(*args: Any, **options: Any) -> Any:
    """AOTriton doesn't pad the rows of the log-sum-exp."""
    output, logsumexp, *rest = attention.efficient(*args, **options)
    return output, logsumexp[..., : output.size(2)], *rest


def _miopen_convolution(name: str, rule: Any, on_cpu: Any) -> None:
    """It takes the arguments of cuDNN's, and a bias after the weight."""

    def compute(input: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
        output = on_cpu(input, weight, *options)
        return output if bias is None else output + bias.view(-1, *[1] * (input.dim() - 2))

    @results_of(name)
    def results(input: Tensor, weight: Tensor, _bias: Tensor | None, *options: Any) -> Any:
        return rule(input, weight, *options).contiguous(memory_format=_layout(input, weight))

    describe([name], cpu_kernel=compute, uses_cudnn_workspace=True)


def _layout(input: Tensor, weight: Tensor) -> torch.memory_format:
    """miopen_conv_suggest_memory_format, in ConvUtils.h"""
    if os.environ.get("PYTORCH_MIOPEN_SUGGEST_NHWC") == "1":
        return convolution.layout_of_either(input, weight)
    return torch.contiguous_format


for _name in ("miopen_convolution", "miopen_depthwise_convolution"):
    _miopen_convolution(_name, convolution.cudnn_convolution, layers.convolution)
_miopen_convolution(
    "miopen_convolution_transpose",
    convolution.cudnn_convolution_transpose,
    layers.convolution_transpose,
)
convolution.enter_backward(_layout)
results_of("miopen_batch_norm")(lambda *args: normalization.cudnn_batch_norm(*args)[:3])
results_of("miopen_batch_norm_backward")(normalization.cudnn_batch_norm_backward)
describe(["miopen_batch_norm", "miopen_batch_norm_backward"], mixes_precisions=True)
describe(["miopen_batch_norm"], updates_statistics=True, cpu_kernel=torch.native_batch_norm)
describe(
    ["miopen_batch_norm_backward"], cpu_kernel=lambda *args: layers.batch_norm_backward(*args, None)
)
describe(["_scaled_dot_product_efficient_attention"], cpu_kernel=_efficient_on_cpu)


def _watch_for_doubts(gpu: VirtualGpu) -> None:
    def doubt_expandable_segments(_event: object) -> None:
        if gpu.memory.allocators[0].settings.expandable_segments:
            gpu.events.set_stage("expandable")
            gpu.findings.skip(
                "expandable segments",
                "ROCm builds of this PyTorch may ignore them. Plan without them, or with 2.13",
            )

    borrowing.note_borrowed_rules(gpu)
    if TORCH_RELEASE < (2, 13):
        gpu.events.set_stage("expandable", doubt_expandable_segments)


VENDOR = Vendor(
    attention={FLASH: _flash_accepts, EFFICIENT: _efficient_accepts},
    workspace=_workspace,
    # use_miopen, in RNN.cpp
    fuses_recurrence=lambda input: (
        torch.backends.cudnn.enabled and input.dtype in (torch.float32, torch.float16)
    ),
    install=lambda gpu, _: borrowing.doubt_limits(gpu),
    watch_for_doubts=_watch_for_doubts,
)
