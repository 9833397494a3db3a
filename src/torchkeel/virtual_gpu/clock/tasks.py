"""Describes an event as the work that it gives the card."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchkeel.ops.costs import precision_of
from torchkeel.ops.rules.common import is_dense
from torchkeel.timing.work import Arithmetic, Exchange, Pattern, Sweep, Task, Transfer, Work
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.events import Collective, Copy, KernelLaunch, OperatorCall
from torchkeel.virtual_gpu.operators import Call
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.tensors import tensors_in

_INDUCTOR_PREFIXES = ("triton_poi_", "triton_red_", "triton_per_", "triton_for_", "triton_tem_")
_SECTOR_BYTES = 32  # the least that the card reads from its memory
_MAX_CACHED = 50_000

_sweeps: dict[object, tuple[Work, ...]] = {}  # by the operator and its tensors' layouts


def of_operator(event: OperatorCall) -> Task:
    call = event.call
    operator, listed, is_guess = call.operator, 0, False
    work: tuple[Work, ...]
    if operator.entry.cost.rule is not None:
        work = call.apply(operator.entry.cost.work)
    elif isinstance(event, Copy) and event.direction != "within_device":
        work = (_transfer(event),)
    else:
        tensors = [*call.inputs, *call.targets, *tensors_in(event.results)]
        if operator.traits.foreach or operator.traits.pattern == "foreach":
            work, listed = (Sweep(sum([t.nbytes for t in tensors]), 0, "foreach"),), len(tensors)
        else:
            layouts = [(t.shape, t.stride(), t.dtype, is_on_card(t)) for t in tensors]
            key = operator, call.arguments.get("training"), *layouts
            if not (work := _sweeps.get(key, ())):
                if len(_sweeps) >= _MAX_CACHED:
                    _sweeps.clear()
                work = _sweeps[key] = (_sweep(call, tensors),)
            is_guess = operator.traits.has_unknown_cost or not operator.is_builtin
    is_backward = _torch.is_in_backward()
    return Task(
        event.device, event.stream, operator.family, work, "operator", is_backward, listed, is_guess
    )


def of_kernel(event: KernelLaunch) -> Task:
    if event.work is not None:
        place = event.device, event.stream
        return Task(*place, event.name, event.work, "triton", _torch.is_in_backward())
    tensors, nbytes = [*event.reads, *event.writes], event.bytes_moved
    if nbytes is None:
        nbytes = sum(map(_touched_bytes, tensors))
    work: Work = Sweep(nbytes)
    if event.flops and tensors:
        is_attention = "flex" in event.name or "attention" in event.name
        work = Arithmetic(event.flops, nbytes, precision_of(tensors[0].dtype), is_attention)
    is_inductor = event.name.startswith(_INDUCTOR_PREFIXES)
    moves_bytes_only = is_inductor and not event.name.startswith("triton_tem_")
    return Task(
        *(event.device, event.stream, event.name, (work,)),
        caller="inductor" if is_inductor else "triton",
        is_backward=_torch.is_in_backward(),
        is_guess=event.flops_are_a_bound or not (event.flops or moves_bytes_only),
    )


def of_collective(event: Collective, cards_per_node: int) -> Task:
    name, ranks = event.name, len(event.ranks)
    nodes = len({rank // cards_per_node for rank in event.ranks})
    if name.startswith("allreduce"):
        work = Exchange("all_reduce", event.nbytes, ranks, nodes)
    elif name.startswith("alltoall"):
        work = Exchange("all_to_all", event.nbytes, ranks, nodes)
    elif name.startswith(("send", "recv")):
        work = Exchange("send", event.nbytes, ranks, nodes)
    else:  # the others also pass their bytes once around the ring
        work = Exchange("all_gather", event.nbytes, ranks, nodes)
    return Task(event.device, event.stream, name, (work,), "collective")


def _transfer(copy: Copy) -> Transfer:
    if copy.direction == "between_devices":
        return Transfer(copy.target.nbytes, "peer")
    return Transfer(copy.target.nbytes, "pinned" if copy.pinned else "pageable")


def _sweep(call: Call, tensors: list[Tensor]) -> Sweep:
    operator = call.operator
    pattern = operator.traits.pattern
    if pattern in ("gather", "scatter"):
        # Of the table, it touches only as much as it gathers or scatters.
        table = call.inputs[0]
        rest = [t for t in tensors if t is not table]
        elements = max([t.numel() for t in rest], default=0)
        nbytes = sum(map(_touched_bytes, rest)) + elements * table.element_size()
        return Sweep(nbytes, elements, pattern)
    if pattern is None or operator.is_pointwise:
        pattern = _elementwise_pattern(tensors)
    elif pattern == "batch_norm" and call.arguments.get("training"):
        pattern = "batch_norm_training"
    elements = max([t.numel() for t in tensors], default=0)
    return Sweep(sum(map(_touched_bytes, tensors)), elements, pattern)


def _elementwise_pattern(tensors: Sequence[Tensor]) -> Pattern:
    """gpu_kernel_impl, in CUDALoops.cuh, uses wide loads only if all tensors are laid out alike."""
    on_card = [tensor for tensor in tensors if is_on_card(tensor)]
    if not on_card:
        return "vectorized"
    shape = on_card[0].shape
    if any(tensor.shape != shape for tensor in on_card):
        return "strided"
    if all(map(Tensor.is_contiguous, on_card)):
        return "vectorized"
    is_alike = len({tensor.stride() for tensor in on_card}) == 1 and is_dense(on_card[0])
    return "vectorized" if is_alike else "strided"


def _touched_bytes(tensor: Tensor) -> int:
    """An expanded tensor is read once. Elements that lie apart bring their neighbours along."""
    if tensor.layout is not torch.strided or tensor.is_contiguous():
        return tensor.numel() * tensor.element_size()
    sides = [(step, size) for step, size in zip(tensor.stride(), tensor.shape) if step and size > 1]  # noqa: B905
    spacing = min(sides, default=(1,))[0] * tensor.element_size()
    return math.prod(size for _, size in sides) * min(spacing, _SECTOR_BYTES)
