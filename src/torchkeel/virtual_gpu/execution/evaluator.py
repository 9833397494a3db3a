"""Gives values to what each event writes: all of them real, or in a plan only the cheap ones."""

import re
from abc import ABC, abstractmethod
from operator import attrgetter
from typing import Any

import torch

from torchkeel.gpu_core import native
from torchkeel.virtual_gpu import _torch, cpu_kernels
from torchkeel.virtual_gpu.events import Copy, Event, Launch, OperatorCall
from torchkeel.virtual_gpu.execution import upper_bounds
from torchkeel.virtual_gpu.execution.invention import invent
from torchkeel.virtual_gpu.operators import Call, Operator
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.values import (
    BLANK,
    INVENTED,
    SMALL_BYTES,
    Values,
    dtype_name,
    host_view,
    leave_unwritten,
)
from torchkeel.virtual_gpu.tensors import tensors_in

# Beyond this an unknown tensor reaches the host as zeros, which take no RAM.
_MAX_FILLED_BYTES = 8 << 20
_ALL_FILLED_BYTES = 128 << 20  # so it does once those that aren't small add up to this
# Errors that the data caused, and that a GPU would report too.
_BAD_DATA = re.compile("out of (bounds|range)|should be between|invalid multinomial")
_has_bytes = attrgetter("has_bytes")


class Evaluator(ABC):
    computes_everything: bool

    def __init__(self, values: Values, findings: Findings) -> None:
        self.values = values
        self.findings = findings

    def on_run(self, event: Event) -> None:
        if isinstance(event, Copy) and not is_on_card(event.target):
            self._copy_to_host(event.source, event.target)
        elif isinstance(event, OperatorCall) and not event.has_values:
            self._settle_call(event.call, event.results)
        elif isinstance(event, Launch):
            (event.compute or self._settle_launch)(event)

    @abstractmethod
    def knows_inputs(self, call: Call) -> bool:
        """Whether the call can be run on the CPU to learn its shapes."""

    @abstractmethod
    def note_computed(self, tensor: torch.Tensor) -> None:
        """The tensor has been given its real values."""

    @abstractmethod
    def _settle_call(self, call: Call, results: Any) -> None: ...

    @abstractmethod
    def _settle_launch(self, launch: Launch) -> None:
        """For one that can't compute its own values."""

    @abstractmethod
    def _copy_to_host(self, source: torch.Tensor, target: torch.Tensor) -> None: ...


class ComputingEvaluator(Evaluator):
    """Runs every kernel on the CPU, and refuses those that it can't."""

    computes_everything = True

    def knows_inputs(self, call: Call) -> bool:
        return True

    def note_computed(self, tensor: torch.Tensor) -> None:
        """No tensor is ever unknown."""

    def _settle_call(self, call: Call, results: Any) -> None:
        if not cpu_kernels.exists(call.operator):
            raise self.findings.refuse(
                call.operator.name, "it has no CPU kernel to compute it with"
            )
        cpu_kernels.compute(call, results)

    def _settle_launch(self, launch: Launch) -> None:
        raise self.findings.refuse(launch.name, "its values can't be computed on the CPU")

    def _copy_to_host(self, source: torch.Tensor, target: torch.Tensor) -> None:
        target.copy_(host_view(source))


class PlanningEvaluator(Evaluator):
    """Computes small tensors and indices, on which programs branch, and invents the rest."""

    computes_everything = False
    _bytes_left_to_fill = _ALL_FILLED_BYTES

    def knows_inputs(self, call: Call) -> bool:
        values = self.values
        return not any(map(values.state, call.inputs)) and values.within_budget(call.inputs, [])

    def note_computed(self, tensor: torch.Tensor) -> None:
        self.values.mark(tensor, None)

    def _settle_call(self, call: Call, results: Any) -> None:
        if call.operator.traits.foreach:
            self._settle_foreach(call, results)
        else:
            self._settle_values(call, results)

    def _settle_foreach(self, call: Call, results: list[torch.Tensor] | None) -> None:
        """Its items are independent, so a small known one stays known beside large ones."""
        lists = [call[name] for name in call.operator.tensor_lists if name in call.operator.read]
        groups: dict[int, list[int]] = {}
        for position, first in enumerate(call[call.operator.tensor_lists[0]]):
            doubt = 2  # 0 if its inputs are known, 1 if some are invented, and 2 if blank or large
            if first.nbytes <= SMALL_BYTES:
                states = [self.values.state(tensors[position]) for tensors in lists]
                doubt = max((2 - state.has_bytes for state in states if state), default=0)
            groups.setdefault(doubt, []).append(position)
        for positions in groups.values():
            part = call.select(positions) if len(groups) > 1 else call
            self._settle_values(part, results and [results[each] for each in positions])

    def _settle_launch(self, launch: Launch) -> None:
        with _torch.without_torch_function():
            for tensor in launch.writes:
                self.values.mark(tensor, BLANK)

    def _copy_to_host(self, source: torch.Tensor, target: torch.Tensor) -> None:
        values = self.values
        if not values.state(source):
            target.copy_(host_view(source))
            return
        what = f"an unknown {dtype_name(source)} tensor {list(source.shape)}"
        self.findings.guess("value", f"{what} copied to the host")
        is_large = values.is_blank(source) and target.nbytes > SMALL_BYTES
        if is_large and target.nbytes > min(_MAX_FILLED_BYTES, self._bytes_left_to_fill):
            leave_unwritten(target)
        else:
            self._bytes_left_to_fill -= target.nbytes * is_large
            target.copy_(values.for_host(source))
        values.mark(target, INVENTED)

    def _settle_values(self, call: Call, results: Any) -> None:
        operator, values = call.operator, self.values
        written = call.targets + tensors_in(results)
        if len(written) == 1 and _is_plainly_unknown(operator, written[0]):  # as most are
            values.mark(written[0], BLANK)
            return
        unknowns = list(filter(None, map(values.state, call.inputs)))
        if operator.entry.effect.effect is not None:
            if not unknowns and cpu_kernels.exists(operator) and self._try_compute(call, results):
                return
            cause = "its inputs are invented" if unknowns else "it can't run on the CPU"
            self.findings.skip(operator.name, f"it has an effect and {cause}, so it was not run")
        elif self._is_computable(call, written, unknowns) and self._try_compute(
            call, results, real_inputs=not unknowns
        ):
            for tensor in written:
                values.mark(tensor, INVENTED if unknowns else None)
            return
        if written:
            invent(call, results, written, values)

    def _is_computable(self, call: Call, written: list[torch.Tensor], unknowns: list[Any]) -> bool:
        return (
            all(map(_has_bytes, unknowns))
            and self.values.within_budget(call.inputs, written)
            and cpu_kernels.exists(call.operator)
            and not (unknowns and upper_bounds.was_sized_by_guess(call, self.values))
        )

    def _try_compute(self, call: Call, results: Any, *, real_inputs: bool = True) -> bool:
        """A CPU kernel may refuse what the GPU's accepts, which only leaves the values unknown."""
        native.mark_unrepeatable()  # it may draw random numbers, or fail by its values
        try:
            cpu_kernels.compute(call, results)
        except Exception as error:
            is_check = call.operator.traits.is_check or call.operator.entry.effect.effect
            if real_inputs and (is_check or _BAD_DATA.search(str(error))):
                raise
            if cpu_kernels.is_our_fault(call, error, real_inputs=real_inputs):
                problem = f"torchkeel failed to compute it on the CPU ({error!r}); please report it"
                raise self.findings.refuse(call.operator.name, problem) from error
            return False
        return True


def _is_plainly_unknown(operator: Operator, result: torch.Tensor) -> bool:
    """Whether it is too large to compute, and no rule of `invent` could tell more."""
    traits = operator.traits
    return (
        result.nbytes > SMALL_BYTES
        and result.is_floating_point()
        and not (traits.typical_value or traits.is_copy or traits.rounds or traits.flags_overflow)
        and operator.entry.effect.effect is None
    )
