"""Running totals of what the card has done."""

from __future__ import annotations

from typing import NamedTuple

from torchkeel.virtual_gpu import events


class Activity(NamedTuple):
    kernels: int = 0
    """Operator calls and launches, without copies."""
    backward_kernels: int = 0
    bytes_to_host: int = 0
    bytes_to_device: int = 0
    fingerprint: int = 0
    """The sum of a hash of each call's name, dtypes and shapes, modulo 2**64."""

    def since(self, earlier: Activity) -> Activity:
        return Activity(*((now - then) % 2**64 for now, then in zip(self, earlier, strict=True)))


def counted(totals: Activity, event: events.Event) -> Activity:
    from torchkeel.virtual_gpu import _torch

    if isinstance(event, events.OperatorCall):
        name, tensors = event.call.operator.name, [*event.call.inputs, *event.call.targets]
    elif isinstance(event, events.Launch):
        name, tensors = event.name, [*event.reads, *event.writes]
    else:
        return totals
    kernels, backward, to_host, to_device, fingerprint = totals
    if isinstance(event, events.Copy):
        to_host += event.target.nbytes * (event.direction == "to_host")
        to_device += event.target.nbytes * (event.direction == "to_device")
    elif not isinstance(event, events.Collective):
        kernels, backward = kernels + 1, backward + _torch.is_in_backward()
    fingerprint += hash((name, *[(each.dtype, each.shape) for each in tensors]))
    return Activity(kernels, backward, to_host, to_device, fingerprint % 2**64)
