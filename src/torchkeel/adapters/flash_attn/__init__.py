"""flash-attn 2, whether or not it is installed.

`interface` stands in for its attention functions, `kernels` takes their memory, and `reference`
computes their values. An installed package keeps its other modules, which are Python and Triton.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchkeel.adapters import import_site
from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.base import patching
from torchkeel.hardware.capabilities import Capabilities
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform

VERSION = "2.8.3"  # whose source the rules follow

_INTERFACE = "flash_attn.flash_attn_interface"
_STAND_INS = {"flash_attn": "interface", "flash_attn.bert_padding": "padding"}

_is_required = False
_is_standing_in = False


def install(gpu: VirtualGpu) -> None:
    interface = sys.modules[_INTERFACE] = importlib.import_module(f"{__name__}.interface")
    patching.define("flash_attn:flash_attn_interface", interface)


def require() -> None:
    """Import flash-attn, or else its stand-in."""
    global _is_required
    _is_required = True
    importlib.import_module("flash_attn")


def is_offered(gpu: VirtualGpu) -> bool:
    """Whether code that could do without flash-attn should find it.

    The user's own code does, on a card that can run it. A library doesn't, until the program has
    asked for it: many would change their defaults, or import parts that we don't have.
    """
    if _is_required or _is_standing_in:
        return True
    code = import_site.importing_frames()[0].f_code
    is_users = owner_of(Frame(code.co_filename, 0, code.co_name)) is Owner.USER
    # A model's own code from the hub is as much the user's choice.
    is_users = is_users or "transformers_modules" in code.co_filename
    return is_users and runs_on(gpu)


def runs_on(gpu: VirtualGpu) -> bool:
    card = gpu.profile
    return card.device_type == "cuda" and bool(
        Capabilities.from_profile(card).check("flash_attention")
    )


def note_other_version(gpu: VirtualGpu, name: str) -> None:
    gpu.findings.note(
        "flash_attention_version",
        f"{name} was modelled as FlashAttention 2, which keeps the same tensors for the "
        "backward pass. Their temporary buffers may differ.",
    )


def find_stand_in(gpu: VirtualGpu, name: str) -> ModuleSpec | None:
    """Called for each module of flash-attn that is not installed."""
    if platform().device_type != "cuda":
        return None  # it has no build for the card
    if name in _STAND_INS and is_offered(gpu):
        return _spec(gpu, name)
    if import_site.is_probe() or import_site.is_optional():
        return None
    if name in _STAND_INS:
        return _spec(gpu, name)
    if _is_standing_in:
        raise gpu.findings.refuse(
            name,
            "only flash-attn's attention and padding functions work without the package; "
            "`FLASH_ATTENTION_SKIP_CUDA_BUILD=TRUE pip install flash-attn` installs the rest",
        )
    return None


def distributions(name: str | None) -> Iterator[Any]:
    """Programs ask `importlib.metadata` for the version."""
    from importlib.metadata import Distribution

    class StandIn(Distribution):
        def read_text(self, filename: str) -> str | None:
            metadata = f"Name: flash-attn\nVersion: {VERSION}\n"
            return {"METADATA": metadata, "top_level.txt": "flash_attn"}.get(filename)

        def locate_file(self, path: Any) -> Any:
            return path

    if _is_standing_in and name in (None, "flash_attn", "flash-attn"):
        yield StandIn()


def _spec(gpu: VirtualGpu, name: str) -> ModuleSpec:
    loader: Any = _Loader(gpu)
    return ModuleSpec(name, loader, is_package=name == "flash_attn")


class _Loader:
    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        global _is_standing_in
        source = importlib.import_module(f"{__name__}.{_STAND_INS[module.__name__]}")
        vars(module).update({name: getattr(source, name) for name in source.__all__})
        vars(module)["__version__"] = VERSION
        if not _is_standing_in:
            _is_standing_in = True
            self._gpu.findings.note(
                "flash_attn_assumed",
                f"flash-attn is not installed here, so its version {VERSION} was modelled. "
                "The GPU machine needs to have it.",
            )
