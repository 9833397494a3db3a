"""Transformers: FlashAttention without flash-attn, and evaluations that take no RAM."""

import sys
from collections.abc import Callable
from typing import Any

from torchkeel.adapters import flash_attn, import_site
from torchkeel.adapters.hub_kernels import FLASH_REPOSITORY
from torchkeel.adapters.numpy import as_invented_tensors
from torchkeel.base import patching
from torchkeel.base.errors import refused_by_card
from torchkeel.base.import_hook import when_imported
from torchkeel.hardware.platforms import INTEL, NVIDIA
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform

_LATER_FLASH_VERSIONS = ("flash_attention_3", "flash_attention_4")
_LOADER = "transformers.core_model_loading"


def install(gpu: VirtualGpu) -> None:
    _gather_without_ram(gpu)
    _offer_flash_attention(gpu)
    when_imported(_LOADER, _name_the_loader)


def _name_the_loader() -> None:
    from torchkeel.virtual_gpu.kernels import host

    host.weight_loaders.add(_LOADER)


def _gather_without_ram(gpu: VirtualGpu) -> None:
    @patching.wrap("transformers.trainer_pt_utils:numpy_pad_and_concatenate", optional=True)
    def gather(
        original: Callable[..., Any], first: Any, second: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if tensors := as_invented_tensors((first, second), gpu):
            return sys.modules[original.__module__].nested_concat(*tensors, *args, **kwargs).numpy()
        return original(first, second, *args, **kwargs)


def _offer_flash_attention(gpu: VirtualGpu) -> None:
    def is_wanted() -> bool:
        """A framework that asks while it runs is checking what its user's settings call for."""
        asker = import_site.importing_frames()[0].f_globals.get("__name__", "")
        is_own = asker.partition(".")[0] == "transformers"
        if is_own or import_site.is_importing() or not flash_attn.runs_on(gpu):
            return False
        flash_attn.require()
        return True

    @patching.wrap("transformers.utils.import_utils:is_flash_attn_2_available")
    def is_available(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        return flash_attn.is_offered(gpu) or original(*args, **kwargs) or is_wanted()

    @patching.wrap("transformers.utils.import_utils:is_flash_attn_3_available", optional=True)
    def is_3_available(original: Callable[..., bool], *args: Any, **kwargs: Any) -> bool:
        """Only a caller that accepts the hub's build leaves it to transformers to load it."""
        accepts_hub = any(args) or kwargs.get("kernels_fallback_ok", False)
        return (accepts_hub and is_wanted()) or original(*args, **kwargs)

    @patching.wrap(
        "transformers.modeling_utils:PreTrainedModel._check_and_adjust_attn_implementation",
        optional=True,
    )
    def choose(
        original: Callable[..., str],
        model: object,
        attn_implementation: Any,
        *args: Any,
        **kwargs: Any,
    ) -> str:
        name, capability = attn_implementation, gpu.profile.compute_capability or (0, 0)
        is_other_build = name in _LATER_FLASH_VERSIONS or FLASH_REPOSITORY.fullmatch(name or "")
        needs_hub = is_other_build or (name == "flash_attention_2" and platform() is INTEL)
        if needs_hub and platform() is not NVIDIA:
            reason = f'its build for {platform().vendor} is not modelled; plan with "sdpa"'
            raise gpu.findings.refuse(name, reason)
        if name == "flash_attention_4" and capability < (9, 0):
            text = f"FlashAttention4 requires compute capability >= 9, but found {capability}"
            raise refused_by_card(ImportError(text))
        if is_other_build:
            flash_attn.note_other_version(gpu, name)
            name = "flash_attention_2"
        if name == "flash_attention_2":
            flash_attn.require()
        return original(model, name, *args, **kwargs)
