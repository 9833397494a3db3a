"""Adam and AdamW make up to eight passes over each CPU parameter. PyTorch's fused kernel makes one.

It checks little, so it gets only the plain case. The optimizer's groups and state are not touched.
"""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import torch

from torchkeel.base import patching
from torchkeel.fast import _torch

_NUMBERS = ("lr", "beta1", "beta2", "eps", "weight_decay")
_SPECIAL_OPTIONS = ("foreach", "fused", "grad_scale", "found_inf")


def install(is_enabled: Callable[[], bool]) -> None:
    _torch.keep_functional_optimizers_unpatched()

    @patching.wrap("torch.optim.adam:adam")
    def adam(original: Callable[..., None], *lists: list[torch.Tensor], **options: Any) -> None:
        if torch.compiler.is_compiling() or not (is_enabled() and _can_fuse(lists, options)):
            return original(*lists, **options)
        original(*lists, **{**options, "fused": True})
        # Autograd must still notice that a saved tensor has changed.
        parameters, _, averages, squares, maxima, _ = lists
        torch.autograd.graph.increment_version([*parameters, *averages, *squares, *maxima])
        return None


def _can_fuse(lists: tuple[list[torch.Tensor], ...], options: dict[str, Any]) -> bool:
    if len(lists) != 6 or torch.is_grad_enabled() or _torch.has_python_modes():
        return False
    if options.get("capturable") or options.get("differentiable"):
        return False
    if any(options.get(name) is not None for name in _SPECIAL_OPTIONS):
        return False
    if not all(isinstance(options.get(name), float | int) for name in _NUMBERS):
        return False
    parameters, gradients, averages, squares, maxima, steps = lists
    others = [gradients, averages, squares, *([maxima] if options.get("amsgrad") else [])]
    return (
        all(len(tensors) == len(parameters) for tensors in (*others, steps))
        and all(_is_plain(tensor) for tensors in lists for tensor in tensors)
        and all(
            a.shape == b.shape for each in others for a, b in zip(parameters, each, strict=True)
        )
        and _are_disjoint(itertools.chain(*lists))
    )


def _are_disjoint(tensors: Iterable[torch.Tensor]) -> bool:
    """With shared memory the order of the updates matters, and the fused kernel has another.

    It counts all the steps first, so a parameter that is listed twice gets the wrong corrections.
    """
    spans = sorted((tensor.data_ptr(), tensor.nbytes) for tensor in tensors)
    return all(start + size <= after for (start, size), (after, _) in itertools.pairwise(spans))


def _is_plain(tensor: torch.Tensor) -> bool:
    return (
        type(tensor) in (torch.Tensor, torch.nn.Parameter)
        and tensor.is_cpu
        and tensor.dtype is torch.float32
        and tensor.layout is torch.strided
        and tensor.is_contiguous()
        and not tensor.is_inference()
    )
