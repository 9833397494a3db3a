"""Foreach operators: one kernel for lists of like tensors, and otherwise a loop of operators."""

from typing import Any

import torch

from torchkeel.gpu_core import native
from torchkeel.ops.rules.common import is_dense
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.events import EventStream, OperatorCall
from torchkeel.virtual_gpu.kernels.registration import Kernel
from torchkeel.virtual_gpu.operators import Call, find_operator
from torchkeel.virtual_gpu.seam import is_on_card


def kernel(name: str, events: EventStream) -> Kernel:
    def run(*args: Any, **kwargs: Any) -> Any:
        operator = find_operator(name)
        call = Call(operator, args, kwargs)
        lists = [call[argument] for argument in operator.tensor_lists]
        if not _takes_fast_route(call, lists):
            native.mark_unrepeatable()  # the memo takes each of the loop's calls by itself
            return _torch.call_kernel(operator.op, "CompositeExplicitAutograd", args, kwargs)
        results = None
        if operator.traits.foreach == "reduce":
            results = [each.new_empty((), dtype=call.arguments.get("dtype")) for each in lists[0]]
        elif operator.makes_results:
            results = [torch.empty_like(each) for each in lists[0]]
        events.emit(OperatorCall(lists[0][0].get_device(), call, results))
        return results

    return run


def _takes_fast_route(call: Call, lists: list[list[torch.Tensor]]) -> bool:
    """can_use_fast_route, in ForeachUtils.h, for floats. The loop reports any mistake."""
    first = lists[0]
    if not first or not is_on_card(first[0]) or not first[0].is_floating_point():
        return False
    device, dtype = first[0].get_device(), first[0].dtype
    for value in call.arguments.values():
        if isinstance(value, list) and len(value) != len(first):
            return False
        if isinstance(value, complex) or (isinstance(value, torch.Tensor) and value.dim()):
            return False
    for tensors in lists:
        if any(each.dtype is not dtype or each.get_device() != device for each in tensors):
            return False
    for tensors in lists[1:]:
        for layout in (torch.Tensor.size, torch.Tensor.stride):
            if list(map(layout, first)) != list(map(layout, tensors)):
                return False
    return all(map(is_dense, first))
