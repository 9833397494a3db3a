"""Which attention kernel a card runs, for dense inputs. Each vendor says what its kernels take."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.ops.rules.common import TORCH_RELEASE
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import is_on_card

MATH, FLASH, EFFICIENT, CUDNN, OVERRIDEABLE = range(5)  # at::SDPBackend
HALVES = (torch.float16, torch.bfloat16)

_IS_ENABLED: dict[int, Callable[[], bool]] = {
    MATH: torch.backends.cuda.math_sdp_enabled,
    FLASH: torch.backends.cuda.flash_sdp_enabled,
    EFFICIENT: torch.backends.cuda.mem_efficient_sdp_enabled,
    CUDNN: torch.backends.cuda.cudnn_sdp_enabled,
    OVERRIDEABLE: _torch.overrideable_attention_is_enabled,
}


class Request(NamedTuple):
    """The fields of `torch.backends.cuda.SDPAParams`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None
    dropout: float
    is_causal: bool
    enable_gqa: bool


Accepts = Callable[[Request, DeviceProfile], bool]


class AttentionChoice:
    def __init__(
        self,
        gpu: VirtualGpu,
        kernels: Mapping[int, Accepts],
        first_order: Callable[[DeviceProfile], list[int] | None],
    ) -> None:
        self._gpu, self._kernels, self._first_order = gpu, kernels, first_order
        self._has_chosen = False

    def bindings(self) -> dict[str, object]:
        """What `torch.backends.cuda.can_use_flash_attention` and its kin call."""

        def asking(backend: int) -> Callable[..., bool]:
            return lambda request, debug=False: self._can_use(backend, request)

        return {
            "_can_use_flash_attention": asking(FLASH),
            "_can_use_mem_efficient_attention": asking(EFFICIENT),
            "_can_use_cudnn_attention": asking(CUDNN),
        }

    def choose(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        mask: Tensor | None = None,
        dropout: float = 0.0,
        causal: bool = False,
        *,
        scale: Any = None,
        enable_gqa: bool = False,
    ) -> int:
        """`aten::_fused_sdp_choice`"""
        request = Request(query, key, value, mask, dropout, causal, enable_gqa)
        if not self._has_chosen and (order := self._first_order(self._gpu.profile)):
            _torch.set_attention_priority(order)
        self._has_chosen = True
        for backend in _torch.attention_priority():
            if _IS_ENABLED[MATH]() if backend == MATH else self._can_use(backend, request):
                return backend
        raise RuntimeError("No available kernel. Aborting execution.")

    def _can_use(self, backend: int, request: Request) -> bool:
        return (
            backend in self._kernels
            and _IS_ENABLED[backend]()
            and is_on_card(request.query)
            and _is_fusable(request)
            and self._kernels[backend](request, self._gpu.profile)
        )


def _is_fusable(request: Request) -> bool:
    query, key, value = tensors = request.query, request.key, request.value
    return (
        all(t.dim() == 4 and t.size(2) > 0 and len(t) == len(query) for t in tensors)
        and all(t.dtype == query.dtype and (t.stride(-1) == 1 or t.size(-1) == 1) for t in tensors)
        and (request.attn_mask is None or request.attn_mask.stride(-1) == 1)
        and query.size(-1) == key.size(-1)
        and key.size(1) == value.size(1)
    )


def heads_match(request: Request, *, may_group: bool) -> bool:
    heads, key_heads = request.query.size(1), request.key.size(1)
    if heads == key_heads or (key_heads == 1 and TORCH_RELEASE >= (2, 14)):
        return True
    return may_group and request.enable_gqa and heads % key_heads == 0


def is_training(request: Request) -> bool:
    tensors = request.query, request.key, request.value
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)


def suits_flash(request: Request, *, widest: int) -> bool:
    """What every vendor's flash kernel asks."""
    query = request.query
    return (
        query.dtype in HALVES
        and request.attn_mask is None
        and query.size(-1) == request.value.size(-1) <= widest
        and (not request.is_causal or query.size(2) == request.key.size(2))
        and heads_match(request, may_group=True)
    )
