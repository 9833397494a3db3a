"""Installed libraries whose native CUDA code the virtual GPU can't follow.

Many are imported without being used, so importing one only adds a note to the verdict.
"""

import functools
import sys
from typing import NoReturn

from torchkeel.adapters.missing import UNSUPPORTED
from torchkeel.base import patching
from torchkeel.base.import_hook import before_import
from torchkeel.virtual_gpu import VirtualGpu

# The usual ways in, which would fail with an error about the driver.
_ENTRY_POINTS = (
    "xformers.ops:memory_efficient_attention",
    "apex.multi_tensor_apply.multi_tensor_apply:MultiTensorApply.__call__",
    "transformer_engine.pytorch.module.base:TransformerEngineBaseModule.__init__",
)


def install(gpu: VirtualGpu) -> None:
    for library in UNSUPPORTED:
        before_import(library, functools.partial(_note, gpu, library))
    for target in _ENTRY_POINTS:
        patching.wrap(target, optional=True)(functools.partial(_refuse, gpu, target))


def _note(gpu: VirtualGpu, library: str) -> None:
    if library == "flashinfer" and "vllm" in sys.modules:  # whose adapter follows it
        return
    gpu.findings.note(
        f"unsupported_{library}",
        f"The program imported {library}, which torchkeel does not support. If the program uses "
        f"it on the GPU: {UNSUPPORTED[library]}.",
    )


def _refuse(gpu: VirtualGpu, target: str, /, *_args: object, **_kwargs: object) -> NoReturn:
    library, name = target.partition(".")[0], target.partition(":")[2].partition(".")[0]
    raise gpu.findings.refuse(
        f"{library}'s {name}", f"torchkeel does not support {library}; {UNSUPPORTED[library]}"
    )
