"""NumPy: joining large invented arrays, as evaluation loops do with logits, takes no RAM."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.virtual_gpu import VirtualGpu


def install(gpu: VirtualGpu) -> None:
    def patch() -> None:
        for name in ("concatenate", "stack", "vstack"):
            patching.replace(f"numpy:{name}", _Join(getattr(sys.modules["numpy"], name), gpu))

    when_imported("numpy", patch)


def as_invented_tensors(arrays: Any, gpu: VirtualGpu) -> list[Any] | None:
    """The arrays as tensors, if all are views of invented floating-point tensors of one dtype."""
    if not (gpu.host_has_invented_values and gpu.values and type(arrays) in (list, tuple)):
        return None
    if not all(_is_invented(each, gpu) and each.dtype == arrays[0].dtype for each in arrays):
        return None
    from torchkeel.virtual_gpu.state.values import BLANK

    tensors = [sys.modules["torch"].from_numpy(each) for each in arrays]
    for tensor in tensors:
        gpu.values.mark(tensor, BLANK)
    return tensors


def _is_invented(array: Any, gpu: VirtualGpu) -> bool:
    ndarray, owner = sys.modules["numpy"].ndarray, array
    if type(array) is not ndarray or array.dtype.kind != "f" or not array.flags.carray:
        return False
    while isinstance(owner, ndarray):
        owner = owner.base
    return sys.modules["torch"].is_tensor(owner) and gpu.holds_invented_values(owner)


class _Join:
    """Equal to the function that it replaces, since array libraries look that up in tables."""

    def __init__(self, original: Callable[..., Any], gpu: VirtualGpu) -> None:
        functools.update_wrapper(self, original)
        self._original, self._gpu = original, gpu

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        axis = [*args[1:], *kwargs.values()]
        is_plain = kwargs.keys() <= {"axis"} and [type(each) for each in axis] in ([], [int])
        if args and is_plain and (tensors := as_invented_tensors(args[0], self._gpu)):
            try:
                return getattr(sys.modules["torch"], self._original.__name__)(
                    tensors, *axis
                ).numpy()
            except (RuntimeError, IndexError):
                pass  # NumPy has the message that the program expects
        return self._original(*args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self._original

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> str:
        return self._original.__name__
