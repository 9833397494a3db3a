"""Runs an operator call that the memo doesn't know: allocates its results, and emits its event."""

from typing import Any

import torch

from torchkeel.gpu_core import native
from torchkeel.virtual_gpu import _torch, cpu_kernels
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.events import (
    Collective,
    Copy,
    Event,
    EventStream,
    HostWait,
    Launch,
    OperatorCall,
)
from torchkeel.virtual_gpu.execution import shapes, upper_bounds
from torchkeel.virtual_gpu.execution.evaluator import Evaluator
from torchkeel.virtual_gpu.execution.shapes import Layout, NoShapeRule, Shapes
from torchkeel.virtual_gpu.operators import Call
from torchkeel.virtual_gpu.seam import card_device, is_on_card, platform
from torchkeel.virtual_gpu.state.activity import Activity
from torchkeel.virtual_gpu.state.values import host_view
from torchkeel.virtual_gpu.tensors import map_tensors, tensors_in


class Executor:
    def __init__(self, evaluator: Evaluator, events: EventStream) -> None:
        self.evaluator, self.events = evaluator, events
        self.values, self.findings = evaluator.values, evaluator.findings
        self._shapes = Shapes(self.findings, evaluator.knows_inputs)

    def run(self, call: Call, outputs_are_shaped: bool = False) -> Any:
        operator, guessed_sizes = call.operator, self.findings.guessed_sizes
        device, previous = _common_device(call), bridge.current_device()
        if operator.traits.check_limits:
            operator.traits.check_limits(call.arguments)
        if device != previous:
            bridge.set_device(device)
        try:
            if operator.makes_results or (operator.out_arguments and not outputs_are_shaped):
                results = self._run_with_results(call, device)
            else:
                results = None
                kind = Copy if operator.name == "aten::copy_" else OperatorCall
                self.events.emit(kind(device, call, None))
            if operator.traits.uses_cudnn_workspace:
                self._note_cudnn_call(call, results)
            if guessed_sizes:
                self._follow_guessed_sizes(call, results)
        finally:
            guessed_sizes.just_guessed = False
            if device != previous:
                bridge.set_device(previous)
        returned = operator.returned
        if len(returned) == 1:
            return call.arguments[returned[0]] if returned[0] else results
        if not returned:
            return None
        return tuple(call[name] if name else results[i] for i, name in enumerate(returned))

    def _run_with_results(self, call: Call, device: int) -> Any:
        if call.operator.traits.upper_bound is not None:
            return self._run_data_dependent(call, device)
        try:
            layouts = self._shapes.predict(call)
        except NoShapeRule as problem:
            if self.evaluator.knows_inputs(call) and cpu_kernels.exists(call.operator):
                return self._adopt(call, cpu_kernels.compute_unshaped(call), device)
            raise self.findings.refuse(call.operator.name, str(problem)) from None
        results = _place(call, layouts, device)
        self.events.emit(OperatorCall(device, call, results))
        return results

    def _note_cudnn_call(self, call: Call, results: Any) -> None:
        size = sum(tensor.nbytes for tensor in (*call.inputs, *tensors_in(results)))
        self.findings.cudnn_call_bytes = max(self.findings.cudnn_call_bytes, size)

    def _follow_guessed_sizes(self, call: Call, results: Any) -> None:
        guessed_sizes = self.findings.guessed_sizes
        read = {_torch.storage_address(tensor) for tensor in call.inputs}
        if upper_bounds.was_sized_by_guess(call, self.values):  # through the mask's nonzero
            read.add(guessed_sizes.latest)
            native.mark_unrepeatable()
        made = {_torch.storage_address(t): t.shape for t in tensors_in([call.targets, results])}
        guessed_sizes.follow(read, [(address, made[address]) for address in made.keys() - read])

    def _run_data_dependent(self, call: Call, device: int) -> Any:
        if call.arguments.get("output_size") is None:  # the host has to learn the size
            self.events.emit(HostWait(device, "stream"))
        if self.evaluator.knows_inputs(call):
            return self._adopt(call, cpu_kernels.compute_unshaped(call), device)
        guessed = upper_bounds.guess(call, self.values, self.findings)
        results = self._adopt(call, guessed, device)
        for result, made in zip(call.targets or tensors_in(results), tensors_in(guessed)):  # noqa: B905
            self.values.mark(result, upper_bounds.state_of(made))
        return results

    def _adopt(self, call: Call, computed: Any, device: int) -> Any:
        """Give the GPU results whose shapes only running the operator could tell."""
        if any(
            tensor.layout != torch.strided or tensor.is_nested for tensor in tensors_in(computed)
        ):
            raise self.findings.refuse(call.operator.name, "only dense tensors are modelled")
        results = _place(call, map_tensors(Layout.of, computed), device)
        self.events.emit(OperatorCall(device, call, results, has_values=True))
        outputs = [call[name] for name in call.operator.out_arguments] or tensors_in(results)
        for output, source in zip(outputs, tensors_in(computed), strict=True):
            if not source.is_meta:
                host_view(output).copy_(source)
                self.evaluator.note_computed(output)
        return results


def count_activity(event: Event) -> None:
    if isinstance(event, OperatorCall):
        name, tensors = event.call.operator.name, (*event.call.inputs, *event.call.targets)
    elif isinstance(event, Launch):
        name, tensors = event.name, (*event.reads, *event.writes)
    else:
        return
    kernels = int(not isinstance(event, Copy | Collective))
    to_host = event.target.nbytes if isinstance(event, Copy) and not is_on_card(event.target) else 0
    fingerprint = hash((name, *[(each.dtype, each.shape) for each in tensors])) % 2**64
    native.count(Activity(kernels, kernels * _torch.is_in_backward(), to_host, fingerprint))


def _place(call: Call, layouts: Any, device: int) -> Any:
    """Allocate the results, or resize the `out` arguments that will hold them."""
    names = call.operator.out_arguments
    if not names:
        returned = call.operator.returned
        if len(returned) > 1:
            layouts = tuple(None if name else each for name, each in zip(returned, layouts))  # noqa: B905
        return shapes.allocate(layouts, card_device(device))
    for name, layout in zip(names, layouts if len(names) > 1 else [layouts], strict=True):
        if isinstance(layout, Layout) and call[name].shape != layout.size:
            call[name].resize_(layout.size)
    return None


def _common_device(call: Call) -> int:
    operator, tensors = call.operator, call.targets + call.inputs
    generator = call.arguments.get("generator")
    devices = set(map(_device_index, tensors))
    if len(devices) == 1 and -1 not in devices and generator is None:
        return devices.pop()
    device = next((tensor.device for tensor in tensors if is_on_card(tensor)), None)
    if device is None:
        index = torch.device(call.arguments.get("device") or platform().device_type).index
        return bridge.current_device() if index is None else index
    if generator is not None and operator.is_builtin and generator.device.type != device.type:
        raise RuntimeError(f"Expected a '{device.type}' device type for generator but found 'cpu'")
    if operator.is_builtin and not operator.traits.mixes_devices:
        for tensor in tensors:
            if tensor.device != device and (is_on_card(tensor) or tensor.dim()):
                raise RuntimeError(
                    "Expected all tensors to be on the same device, but found at least two "
                    f"devices, {device} and {tensor.device}! (when calling {operator.name})"
                )
    return device.index


_device_index = torch.Tensor.get_device
