"""Which tensors hold their real values, and which hold values that we made up.

A storage is in one of three states:

- known: its bytes are what a real run would compute;
- invented: it has bytes, computed from made-up ones, so that indices and counts stay consistent;
- blank: it has no bytes, and every element reads as one stand-in.
"""

from __future__ import annotations

import itertools
from typing import NamedTuple

import torch

from torchkeel.base import guard
from torchkeel.gpu_core import native
from torchkeel.ops.rules.common import is_dense
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.seam import is_on_card

SMALL_BYTES = 1 << 20
INDEX_BYTES = 64 << 20  # for one mask or one tensor of indices
ALL_INDEX_BYTES = 512 << 20  # for all of those that are alive and not small

_INDEX_DTYPES = {torch.bool, torch.uint8, torch.int32, torch.int64}
HEALTHY_FLOAT = 0.5  # fits a loss, a norm, a probability and an accuracy alike


class Unknown(NamedTuple):
    has_bytes: bool
    stand_in: complex | None = None


INVENTED = Unknown(has_bytes=True)
BLANK = Unknown(has_bytes=False)


def is_real_valued(tensor: torch.Tensor) -> bool:
    return tensor.dtype.is_floating_point or tensor.dtype.is_complex


def dtype_name(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def host_view(tensor: torch.Tensor) -> torch.Tensor:
    """A CPU tensor over the same bytes."""
    return _host_view(tensor) if is_on_card(tensor) else tensor


_host_view = torch.ops.torchkeel_virtual.host_view.default


def leave_unwritten(tensor: torch.Tensor) -> None:
    """Make a host tensor read as zeros, without touching its pages."""
    if is_dense(tensor):
        bridge.discard(tensor.data_ptr(), tensor.nbytes)


class Values:
    """The core keeps each block's state as a number, and forgets it when the block is freed."""

    def __init__(self) -> None:
        self.reached_host = False
        self._states: dict[int, Unknown | None] = {0: None}
        self._numbers: dict[object, int] = {}
        self._new_numbers = itertools.count(1)

    def state(self, tensor: torch.Tensor) -> Unknown | None:
        """None if the tensor's values are known."""
        if is_on_card(tensor):
            unknown = self._states[native.value_state(_torch.storage_address(tensor))]
            return unknown if unknown and tensor.numel() else None
        if self.reached_host and torch.ops.torchkeel_virtual.is_invented.default(tensor):
            # Host arithmetic may have taken them to NaN, and weights were never written at all.
            return BLANK if is_real_valued(tensor) else INVENTED
        return None

    def is_blank(self, tensor: torch.Tensor) -> bool:
        unknown = self.state(tensor)
        return unknown is not None and not unknown.has_bytes

    def holds_invented(self, data: torch.Tensor | torch.UntypedStorage) -> bool:
        with _torch.without_torch_function(), _torch.without_dispatch_modes():
            if not isinstance(data, torch.Tensor):
                data = torch.empty(0, dtype=torch.uint8, device=data.device).set_(data)
            parts = _torch.plain_tensors_in(data)
            return any(self.state(part) is not None for part in parts)

    def stand_in(self, tensor: torch.Tensor) -> complex:
        """What each element of a blank tensor reads as."""
        unknown = self.state(tensor)
        if unknown is not None and unknown.stand_in is not None:
            return _representable(unknown.stand_in, tensor.dtype)
        return HEALTHY_FLOAT if is_real_valued(tensor) else int(tensor.dtype != torch.bool)

    def readable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A CPU tensor with the values, real or not. A blank one takes no memory."""
        if not self.is_blank(tensor):
            return host_view(tensor)
        element = torch.full((), self.stand_in(tensor), dtype=tensor.dtype, device="cpu")
        return element.expand(tensor.shape)

    def for_host(self, tensor: torch.Tensor) -> torch.Tensor:
        """The values as the program may read them: invented ones are never NaN or infinite."""
        readable = self.readable(tensor)
        if tensor.is_floating_point() and self.state(tensor) is INVENTED:
            return readable.float().nan_to_num(HEALTHY_FLOAT, HEALTHY_FLOAT, HEALTHY_FLOAT)
        return readable

    def within_budget(self, read: list[torch.Tensor], written: list[torch.Tensor]) -> bool:
        for tensor in (*read, *written):
            if tensor.nbytes > (INDEX_BYTES if tensor.dtype in _INDEX_DTYPES else SMALL_BYTES):
                return False
        added = sum(tensor.nbytes for tensor in written if tensor.nbytes > SMALL_BYTES)
        if added:
            native.mark_unrepeatable()  # the answer depends on what else is alive
        return not added or added + native.resident_bytes() <= ALL_INDEX_BYTES

    def mark(self, tensor: torch.Tensor, state: Unknown | None) -> None:
        """Note what was written to `tensor`. A storage is as unknown as its least known part."""
        if not is_on_card(tensor):
            if state is not None:
                self.reached_host = True
                guard.note_invented_tensor()
                torch.ops.torchkeel_virtual.mark_invented.default(tensor)
            return
        address, size = _torch.storage_address(tensor), tensor.nbytes
        if not size:
            return
        if state is not None and not state.has_bytes:
            native.set_value_state(address, self._number(state))
            return
        # A CUDA graph writes to blocks that the allocator counts as free.
        _, requested, _ = native.block_at(address)
        whole = requested or tensor.untyped_storage().nbytes()
        if requested and size > SMALL_BYTES:
            native.set_resident(address, whole)
        if size >= whole or not native.value_state(address):
            native.set_value_state(address, 0 if state is None else self._number(state))

    def _number(self, state: Unknown) -> int:
        key = state.has_bytes, repr(state.stand_in)  # tells 1 from True, and matches NaN with NaN
        if key not in self._numbers:
            number = next(self._new_numbers)
            self._states[number], self._numbers[key] = state, number
        return self._numbers[key]


def _representable(number: complex, dtype: torch.dtype) -> complex:
    """The stand-in may have been written through a view of another dtype."""
    if dtype.is_complex:
        return number
    if dtype == torch.bool:
        return bool(number)
    limits = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return min(max(number.real, limits.min), limits.max)
