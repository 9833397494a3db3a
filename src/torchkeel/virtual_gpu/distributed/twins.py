"""The values that collectives deliver, if every other rank holds what this one holds.

So sums of counts, gathered sizes and the tokens sent to experts stay consistent with each other.
They are still made up, and are marked so. Nothing here takes memory on the GPU, and the work
doesn't grow with the number of ranks unless the result is small enough to be computed.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import torch

from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.values import (
    BLANK,
    INVENTED,
    Unknown,
    Values,
    host_view,
    is_real_valued,
    leave_unwritten,
)

Tensor = torch.Tensor


class Exchange:
    """What one collective delivers to `rank` of `size`. It holds tensors only in its two lists."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size
        self.reads: list[Tensor] = []
        self.writes: list[Tensor] = []
        self._steps: list[Callable[[_Twins, Tensor, Tensor], None]] = []

    def copy(self, target: Tensor, source: Tensor) -> None:
        """`target` gets `source`, repeated or cut to fill it."""
        self._add(target, source, _Twins.copy)

    def reduce(self, target: Tensor, source: Tensor, reduction: str) -> None:
        self._add(target, source, functools.partial(_Twins.reduce, reduction=reduction))

    def keep(self, target: Tensor) -> None:
        """It receives a twin's copy of itself."""
        self._add(target, target, lambda twins, target, _: twins.keep(target))

    def receive(self, target: Tensor) -> None:
        """It receives something that this rank has no counterpart of."""
        self._add(target, target, lambda twins, target, _: twins.receive(target))

    def share_of(self, tensor: Tensor, splits: list[int] | None = None) -> Tensor:
        """The part of `tensor` that is meant for this rank."""
        if splits:
            return tensor.narrow(0, sum(splits[: self.rank]), splits[self.rank])
        length = tensor.numel() // self.size
        if tensor.is_contiguous():
            return tensor.view(-1).narrow(0, self.rank * length, length)
        return tensor.chunk(self.size)[self.rank]

    def delivery(self, values: Values) -> Callable[[Sequence[Tensor], Sequence[Tensor]], None]:
        """A function of `reads` and `writes` that settles the values, in a replay too."""
        twins, steps = _Twins(values, self.size), self._steps

        def deliver(reads: Sequence[Tensor], writes: Sequence[Tensor]) -> None:
            for step, target, source in zip(steps, writes, reads, strict=True):
                step(twins, target, source)

        return deliver

    def _add(self, target: Tensor, source: Tensor, step: Callable[..., None]) -> None:
        self.writes.append(target)
        self.reads.append(source)
        self._steps.append(step)


class _Twins:
    def __init__(self, values: Values, size: int) -> None:
        self._values, self.size = values, size

    def copy(self, target: Tensor, source: Tensor) -> None:
        self._deliver(target, source, lambda data: _repeated(data, target.numel()))

    def reduce(self, target: Tensor, source: Tensor, reduction: str) -> None:
        if not self._values.is_blank(source) or is_real_valued(source):
            self._deliver(target, source, lambda data: self._reduced(data, reduction))
        else:
            element = torch.full(
                (), self._values.stand_in(source), dtype=source.dtype, device="cpu"
            )
            self._values.mark(target, Unknown(False, self._reduced(element, reduction).item()))

    def keep(self, target: Tensor) -> None:
        values = self._values
        if not values.is_blank(target):
            values.mark(target, INVENTED if values.within_budget([target], []) else BLANK)

    def receive(self, target: Tensor) -> None:
        if not is_on_card(target):
            leave_unwritten(target)
        self._values.mark(target, BLANK)

    def _deliver(self, target: Tensor, source: Tensor, compute: Callable[[Tensor], Tensor]) -> None:
        values = self._values
        if not target.numel():
            return
        state = values.state(source)
        is_real_on_host = source.is_cpu and state is None
        if is_on_card(source) and values.is_blank(source):
            values.mark(target, state)
        elif not (source.numel() and (is_real_on_host or values.within_budget([source], [target]))):
            self.receive(target)
        else:
            # Through `data`, since autograd never sees a collective's write.
            result = compute(host_view(source).data)
            host_view(target).data.copy_(result.view(target.shape))
            values.mark(target, INVENTED if self.size > 1 else state)

    def _reduced(self, data: Tensor, reduction: str) -> Tensor:
        if reduction == "SUM" and data.dtype != torch.bool:
            return data.contiguous() * self.size
        if reduction == "PRODUCT" and data.dtype != torch.bool:
            return data.contiguous() ** self.size
        if reduction == "BXOR" and self.size % 2 == 0:
            return data.new_zeros(data.shape)
        return data.clone(memory_format=torch.contiguous_format)


def _repeated(data: Tensor, count: int) -> Tensor:
    """Always a copy, since a gather's input may be a part of its output."""
    return data.reshape(-1).repeat(-(-count // data.numel()))[:count]
