"""Which attention kernel a card runs: transformers/cuda/sdp_utils.cpp, for dense inputs."""

import functools
import os
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.ops.rules.common import TORCH_RELEASE, is_deterministic
from torchkeel.ops.rules.limits import MAX_GRID_HEIGHT
from torchkeel.virtual_gpu import _torch

_MATH, _FLASH, _EFFICIENT, _CUDNN, _OVERRIDEABLE = range(5)  # at::SDPBackend
_HALVES = (torch.float16, torch.bfloat16)


class Request(NamedTuple):
    """The fields of `torch.backends.cuda.SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


def kernels() -> dict[str, Callable[..., Any]]:
    return {"aten::_fused_sdp_choice": _choose}


def bindings() -> dict[str, object]:
    """What `torch.backends.cuda.can_use_flash_attention` and its kin call."""

    def asking(kernel: str) -> Callable[..., bool]:
        return lambda request, debug=False: can_use(kernel, request)

    return {
        "_can_use_flash_attention": asking("flash"),
        "_can_use_mem_efficient_attention": asking("efficient"),
        "_can_use_cudnn_attention": asking("cudnn"),
    }


def can_use(kernel: str, request: Request) -> bool:
    enabled, accepts = {
        "flash": (torch.backends.cuda.flash_sdp_enabled, _flash_accepts),
        "efficient": (torch.backends.cuda.mem_efficient_sdp_enabled, _efficient_accepts),
        "cudnn": (torch.backends.cuda.cudnn_sdp_enabled, _cudnn_accepts),
    }[kernel]
    if not enabled() or not request.query.is_cuda or not _is_fusable(request):  # type: ignore[no-untyped-call]
        return False
    major, minor = torch.cuda.get_device_capability(request.query.device)
    return accepts(request, 10 * major + minor)


def _choose(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> int:
    request = Request(query, key, value, mask, dropout, causal, enable_gqa)
    names = {_FLASH: "flash", _EFFICIENT: "efficient", _CUDNN: "cudnn"}
    _prefer_cudnn_once()
    for backend in _torch.attention_priority():
        if backend == _MATH and torch.backends.cuda.math_sdp_enabled():
            return backend
        if backend in names and can_use(names[backend], request):
            return backend
    raise RuntimeError("No available kernel. Aborting execution.")


@functools.cache
def _prefer_cudnn_once() -> None:
    preferred = torch.cuda.get_device_capability() in ((9, 0), (10, 0), (10, 3))
    if preferred and os.environ.get("TORCH_CUDNN_SDPA_DEPRIORITIZED") != "1":
        _torch.set_attention_priority([_CUDNN, _FLASH, _EFFICIENT, _MATH, _OVERRIDEABLE])


def _is_fusable(request: Request) -> bool:
    query, key, value = tensors = request.query, request.key, request.value
    return (
        all(t.dim() == 4 and t.size(2) > 0 and len(t) == len(query) for t in tensors)
        and all(t.dtype == query.dtype and (t.stride(-1) == 1 or t.size(-1) == 1) for t in tensors)
        and (request.attn_mask is None or request.attn_mask.stride(-1) == 1)
        and query.size(-1) == key.size(-1)
        and key.size(1) == value.size(1)
    )


def _heads_match(request: Request, *, may_group: bool) -> bool:
    heads, key_heads = request.query.size(1), request.key.size(1)
    if heads == key_heads or (key_heads == 1 and TORCH_RELEASE >= (2, 14)):
        return True
    return may_group and request.enable_gqa and heads % key_heads == 0


def _flash_accepts(request: Request, sm: int) -> bool:
    query, key, value = tensors = request.query, request.key, request.value
    width = query.size(-1)
    training = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
    # These cards have too little shared memory for the backward pass of wide heads.
    cramped = (86 <= sm <= 89 or sm >= 120) and (
        192 < width <= 224 or (width > 224 and request.dropout)
    )
    return (
        80 <= sm <= 121
        and query.dtype in _HALVES
        and request.attn_mask is None
        and width == value.size(-1) <= 256
        and (not request.is_causal or query.size(2) == key.size(2))
        and _heads_match(request, may_group=True)
        and not (training and cramped)
    )


def _efficient_accepts(request: Request, sm: int) -> bool:
    dtype = request.query.dtype
    alignment = 16 // dtype.itemsize if sm >= 80 or (sm >= 70 and dtype in _HALVES) else 1
    return (
        50 <= sm <= 121
        and (dtype in (torch.float16, torch.float32) or (dtype == torch.bfloat16 and sm >= 80))
        and all(t.size(-1) % alignment == 0 for t in (request.query, request.value))
        and _heads_match(request, may_group=TORCH_RELEASE >= (2, 14))
    )


def _cudnn_accepts(request: Request, sm: int) -> bool:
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
        and request.query.dtype in _HALVES
        and all(width % 8 == 0 and width <= widest for width in widths)
        and request.key.size(2) > 1
        and (request.dropout * 16).is_integer()
        and (mask is None or (mask.dim() in (2, 4) and not mask.requires_grad))
        and not is_deterministic(strictly=True)
        and _heads_match(request, may_group=True)
    )
