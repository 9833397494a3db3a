"""Tensors in symmetric memory."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch

from torchkeel.symmetric_memory import _torch
from torchkeel.symmetric_memory.segments import Segment

_segments: weakref.WeakValueDictionary[int, Segment] = weakref.WeakValueDictionary()


def empty(
    *size: Any, dtype: torch.dtype | None = None, device: torch.types.Device = None
) -> torch.Tensor:
    """Like `torch.empty`, in memory that `rendezvous` can share. It is not a collective call."""
    # On PyTorch 2.9, get_default_device() fails after set_default_device(None).
    device = torch.empty(0).device if device is None else torch.device(device)
    if device.type != "cpu":
        tensor: torch.Tensor = _torch.pytorch_module().empty(*size, dtype=dtype, device=device)
        return tensor
    shape = size[0] if len(size) == 1 and isinstance(size[0], Sequence) else size
    model = torch.empty(shape, dtype=dtype, device="meta")  # PyTorch judges the arguments
    return tensor_in(Segment(max(model.nbytes, 1)), model)


def is_symm_mem_tensor(tensor: torch.Tensor) -> bool:
    """Whether the tensor came from `empty`, or is a view of one that did."""
    if tensor.is_cpu:
        return segment_of(tensor) is not None
    ask_pytorch = getattr(_torch.pytorch_module(), "is_symm_mem_tensor", None)
    return ask_pytorch is not None and bool(ask_pytorch(tensor))


def tensor_in(segment: Segment, model: torch.Tensor) -> torch.Tensor:
    """A symmetric tensor of the model's shape and dtype, at the start of the segment."""
    _segments[segment.address] = segment
    return segment.tensor(model.shape, model.dtype)


def segment_of(tensor: torch.Tensor) -> Segment | None:
    try:
        return _segments.get(tensor.untyped_storage().data_ptr())
    except RuntimeError:  # it is sparse, or only wraps other tensors
        return None


def describe(tensor: torch.Tensor) -> str:
    return f"{dtype_name(tensor.dtype)}{list(tensor.shape)}"


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
