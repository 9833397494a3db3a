"""Teaches PyTorch's own symmetric memory the CPU. Ours is loaded when it is first needed."""

import functools
import importlib
import sys
from typing import Any

from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported

_PYTORCHS = "torch.distributed._symmetric_memory"
_libraries: list[object] = []  # a library undoes its registrations when it is dropped


def extend_torch() -> None:
    when_imported(_PYTORCHS, _extend)


def _ours(module: str) -> Any:
    return importlib.import_module(f"torchkeel.symmetric_memory.{module}")


def _extend() -> None:
    import torch

    module: Any = sys.modules[_PYTORCHS]
    if module.get_backend("cpu") is not None:  # PyTorch has come to serve it, or an extension does
        return

    @patching.wrap(f"{_PYTORCHS}:empty")
    def empty(original: Any, /, *size: Any, dtype: Any = None, device: Any = None) -> Any:
        on_cpu = (torch.empty(0).device if device is None else torch.device(device)).type == "cpu"
        return (_ours("tensors").empty if on_cpu else original)(*size, dtype=dtype, device=device)

    patching.wrap(f"{_PYTORCHS}:rendezvous")(functools.partial(_divert, "handle"))
    patching.wrap(f"{_PYTORCHS}:is_symm_mem_tensor", optional=True)(
        functools.partial(_divert, "tensors")
    )

    library = torch.library.Library("symm_mem", "IMPL")
    _libraries.append(library)
    for name, kernel in _KERNELS.items():
        if hasattr(torch.ops.symm_mem, name):
            library.impl(name, kernel, "CPU")


def _divert(home: str, original: Any, /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    function = getattr(_ours(home), original.__name__) if tensor.is_cpu else original
    return function(tensor, *args, **kwargs)


_KERNELS = {
    "one_shot_all_reduce": lambda *args: _ours("operators").into_new(*args),
    "one_shot_all_reduce_out": lambda *args: _ours("operators").into(*args),
    "two_shot_all_reduce_": lambda *args: _ours("operators").into(*args, args[0]),
    "two_shot_all_reduce_out": lambda *args: _ours("operators").into(*args),
}
