"""The choice of attention (transformers/cuda/sdp_utils.cpp), and cuBLAS's workspace."""

import os

import torch

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.ops.rules.common import TORCH_RELEASE, is_deterministic
from torchkeel.ops.rules.limits import MAX_GRID_HEIGHT
from torchkeel.virtual_gpu.execution.scratch import configured_workspace
from torchkeel.virtual_gpu.kernels.attention_choice import (
    CUDNN,
    EFFICIENT,
    FLASH,
    HALVES,
    MATH,
    OVERRIDEABLE,
    Request,
    heads_match,
    is_training,
    suits_flash,
)
from torchkeel.virtual_gpu.kernels.vendor import Vendor
from torchkeel.virtual_gpu.operators import Call


def _sm(card: DeviceProfile) -> int:
    major, minor = card.compute_capability or (0, 0)
    return 10 * major + minor


def _workspace(card: DeviceProfile, _call: Call | None) -> tuple[str, int]:
    """parseChosenWorkspaceSize, in aten/src/ATen/cuda/CublasHandlePool.cpp"""
    usual = 32 << 20 if 90 <= _sm(card) < 130 else (4096 * 2 + 16 * 8) << 10
    return "cuBLAS", configured_workspace("CUBLAS_WORKSPACE_CONFIG", usual)


def _attention_order(card: DeviceProfile) -> list[int] | None:
    if _sm(card) in (90, 100, 103) and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        return [CUDNN, FLASH, EFFICIENT, MATH, OVERRIDEABLE]
    return None


def _flash_accepts(request: Request, card: DeviceProfile) -> bool:
    sm, width = _sm(card), request.query.size(-1)
    # These cards have too little shared memory for the backward pass of wide heads.
    cramped = (86 <= sm <= 89 or sm >= 120) and (
        192 < width <= 224 or (width > 224 and request.dropout)
    )
    return (
        80 <= sm <= 121
        and suits_flash(request, widest=256)
        and not (cramped and is_training(request))
    )


def _efficient_accepts(request: Request, card: DeviceProfile) -> bool:
    sm = _sm(card)
    dtype = request.query.dtype
    alignment = 16 // dtype.itemsize if sm >= 80 or (sm >= 70 and dtype in HALVES) else 1
    return (
        50 <= sm <= 121
        and (dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and sm >= 80))
        and all(t.size(-1) % alignment == 0 for t in (request.query, request.value))
        and heads_match(request, may_group=TORCH_RELEASE >= (2, 14))
    )


def _cudnn_accepts(request: Request, card: DeviceProfile) -> bool:
    sm = _sm(card)
    widths, mask = (request.query.size(-1), request.value.size(-1)), request.attn_mask
    # The wheels of 2.14 come with cuDNN 9.24, which has wide heads on SM 10.x, and a bug there
    # for which PyTorch keeps it from decoding.
    has_new_cudnn = TORCH_RELEASE >= (2, 14)
    widest = 256 if sm == 90 or (sm // 10 == 10 and has_new_cudnn) else 128
    if sm // 10 == 10 and widths == (192, 128) and TORCH_RELEASE >= (2, 11):
        widest = 192
    if sm // 10 in (10, 11) and has_new_cudnn and request.query.size(2) == 1:
        return False
    if max(request.query.shape[:2]) > MAX_GRID_HEIGHT and TORCH_RELEASE >= (2, 13):
        return False
    return (
        80 <= sm <= 121
        and request.query.dtype in HALVES
        and all(width % 8 == 0 and width <= widest for width in widths)
        and request.key.size(2) > 1
        and (request.dropout * 16).is_integer()
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
        and not is_deterministic(strictly=True)
        and heads_match(request, may_group=True)
    )


VENDOR = Vendor(
    attention={FLASH: _flash_accepts, EFFICIENT: _efficient_accepts, CUDNN: _cudnn_accepts},
    attention_order=_attention_order,
    workspace=_workspace,
    fuses_recurrence=torch.cudnn_is_acceptable,
)
