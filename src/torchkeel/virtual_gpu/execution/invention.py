"""Makes up the results that can't be computed, so that they read as a healthy run's would."""

from typing import Any

import torch

from torchkeel.virtual_gpu import cpu_kernels
from torchkeel.virtual_gpu.execution.upper_bounds import was_sized_by_guess
from torchkeel.virtual_gpu.operators import Call
from torchkeel.virtual_gpu.state.values import (
    BLANK,
    INVENTED,
    SMALL_BYTES,
    Unknown,
    Values,
    host_view,
    is_real_valued,
)
from torchkeel.virtual_gpu.tensors import tensors_in

_GOLDEN_SECTION = 0.381966


def invent(call: Call, results: Any, written: list[torch.Tensor], values: Values) -> None:
    """Settle the state of everything in `written`, which could not be computed."""
    traits = call.operator.traits
    if not call.operator.is_builtin:  # its kernel is not ours to try on stand-ins
        for tensor in written:
            values.mark(tensor, BLANK)
        return
    if traits.typical_value or (traits.is_copy and is_real_valued(written[0])):
        state = _after_fill(call, values)
        for tensor in written:
            values.mark(tensor, state)
        return
    if traits.selects_branch and _take_one_branch(call, written[0], values):
        return
    if traits.flags_overflow:
        values.mark(written.pop(), INVENTED)  # `found_inf` keeps its zero
    discrete = [tensor for tensor in written if not is_real_valued(tensor) or traits.rounds]
    if discrete and traits.chooses_positions and is_real_valued(call["self"]):
        if values.within_budget([], discrete):
            _spread_positions(call, written.pop(), values)
    elif discrete and len(discrete) == len(written) and _derive(call, results, written, values):
        return
    for tensor in written:
        succeeded = traits.returns_error_codes and not is_real_valued(tensor)
        values.mark(tensor, Unknown(False, 0) if succeeded else BLANK)


def _after_fill(call: Call, values: Values) -> Unknown:
    typical_value = call.operator.traits.typical_value
    source = typical_value(call.arguments) if typical_value else call["src"]
    if not isinstance(source, torch.Tensor):
        return Unknown(False, source)
    unknown = values.state(source)
    if unknown is not None and not unknown.has_bytes:
        return unknown
    return Unknown(False, host_view(source).item()) if source.numel() == 1 else BLANK


def _take_one_branch(call: Call, result: torch.Tensor, values: Values) -> bool:
    """A `where` that never picks its unknown side has a value. Beam search ends by one."""
    if not values.within_budget(call.inputs, [result]):
        return False
    condition = values.readable(call["condition"])
    branch = call["self"] if condition.all() else None if condition.any() else call["other"]
    if branch is None or (isinstance(branch, torch.Tensor) and values.is_blank(branch)):
        return False
    _derive_in_full(call, None if call.targets else result, [result], values)
    return True


def _spread_positions(call: Call, indices: torch.Tensor, values: Values) -> None:
    """Deal out positions in turn: valid, distinct in a slice, and even over experts.

    A vocabulary has its end-of-text token at either end, and beam search joins several. So the
    deal starts at a share that no small number of vocabularies divides.
    """
    source, dim = call["self"], call.arguments.get("dim", -1)
    choices = source.numel() if dim is None or not source.dim() else source.size(dim)
    view = host_view(indices)
    if dim is not None and view.dim() == source.dim():
        view = view.movedim(dim, -1)
    first = int(choices * _GOLDEN_SECTION)
    dealt = torch.arange(first, first + view.numel(), device="cpu") % max(choices, 1)
    view.copy_(dealt.view(view.shape))
    values.mark(indices, INVENTED)


def _derive(call: Call, results: Any, written: list[torch.Tensor], values: Values) -> bool:
    """Compute masks and counts from the stand-ins, so that `isfinite(loss)` is true."""
    tiny = all(tensor.nbytes <= SMALL_BYTES for tensor in (*call.inputs, *written))
    uniform = call.operator.is_pointwise or call.operator.traits.keeps_uniform
    try:
        if uniform and not tiny:
            _derive_from_one_element(call, written, values)
        elif values.within_budget(call.inputs, written):
            _derive_in_full(call, results, written, values)
        else:
            return False
    except (RuntimeError, IndexError):  # made-up inputs need not make sense together
        return False
    return True


def _derive_in_full(call: Call, results: Any, written: list[torch.Tensor], values: Values) -> None:
    for tensor in written:
        if values.is_blank(tensor):
            host_view(tensor).fill_(values.stand_in(tensor))
    targets = set(map(id, call.targets))
    if was_sized_by_guess(call, values) and not call.arguments.get("accumulate"):
        _index_by_unknown_mask(call, written[0], values)
    else:
        cpu_kernels.compute(
            call,
            results,
            lambda tensor: host_view(tensor) if id(tensor) in targets else values.readable(tensor),
        )
    for tensor in written:
        values.mark(tensor, INVENTED)


def _index_by_unknown_mask(call: Call, result: torch.Tensor, values: Values) -> None:
    """`x[mask]` has the largest size possible. What the invented mask selects comes first, and
    `y[mask] = x[mask]` takes just that part."""
    view = host_view(result)
    key = tuple(slice(None) if each is None else values.readable(each) for each in call["indices"])
    if "values" in call.arguments:
        new, shape = values.readable(call["values"]), view[key].shape
        view[key] = new[tuple(map(slice, shape[len(shape) - new.dim() :]))]
    else:
        selected = values.readable(call["self"])[key]
        view.fill_(values.stand_in(result))[tuple(map(slice, selected.shape))] = selected


def _derive_from_one_element(call: Call, written: list[torch.Tensor], values: Values) -> None:
    def first_element(tensor: torch.Tensor) -> torch.Tensor:
        return values.readable(tensor)[(slice(0, 1),) * tensor.dim()].clone()

    answers = tensors_in(call.apply_on("cpu", first_element, call.operator.op))
    for tensor, answer in zip(written, answers, strict=False):
        values.mark(tensor, Unknown(False, answer.flatten()[0].item()))
