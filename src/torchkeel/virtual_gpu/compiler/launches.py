"""Turns the launch of a Triton kernel into an event."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.compiler.pointers import accesses
from torchkeel.virtual_gpu.events import KernelLaunch
from torchkeel.virtual_gpu.seam import is_on_card


def describe(kernel: Any, arguments: Mapping[str, Any], grid: Sequence[int] = ()) -> KernelLaunch:
    """The event for a `triton.JITFunction`. Each tensor argument is among its reads or writes."""
    found = accesses(kernel.fn)
    reads, writes = [], []
    for name, value in arguments.items():
        tensors = tensors_in(value)
        for tensor in tensors:
            if not (is_on_card(tensor) or tensor.is_pinned() or not tensor.numel()):
                raise ValueError(  # in Triton's own words, which people search for
                    f"Pointer argument ({name}) cannot be accessed from Triton (cpu tensor?)"
                )
        if name in found.stored:
            writes += tensors
        if name in found.loaded or name not in found.stored:
            reads += tensors
    return KernelLaunch(bridge.current_device(), kernel.__name__, reads, writes, grid=tuple(grid))


def map_tensors(change: Callable[[Any], Any], value: Any, kind: type = torch.Tensor) -> Any:
    """A kernel's argument with each `kind` changed, also in tuples and tensor descriptors."""
    if isinstance(value, kind):
        return change(value)
    if isinstance(value, tuple):
        parts = [map_tensors(change, part, kind) for part in value]
        return getattr(value, "_make", tuple)(parts)
    if isinstance(getattr(value, "base", None), kind):
        value = copy.copy(value)
        value.base = change(value.base)
    return value


def tensors_in(value: Any) -> list[torch.Tensor]:
    found: list[torch.Tensor] = []
    map_tensors(lambda tensor: found.extend(_torch.plain_tensors_in(tensor)), value)
    return found
