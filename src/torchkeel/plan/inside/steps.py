"""Counts the updates of the model, and finds the optimizers that never made one."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torchkeel.base import patching
from torchkeel.base.shutdown import wait_for_idle_threads
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.stacks import current_lines


@dataclass
class _Optimizer:
    line: Frame
    parameters: set[int]  # by id: holding them would keep their memory


@dataclass
class _Update:
    """The calls of `step()` that make up one update of the model."""

    calls: int = 0
    parameters: set[int] = field(default_factory=set)


class Steps:
    """A step lasts until some parameter is updated for the second time.

    So one step may be many calls of `step()`: DeepSpeed makes one for each part of the model, and
    a GAN has two optimizers. In a program without an optimizer, each backward pass is a step.
    """

    def __init__(self, on_call: Callable[[int, bool], object]) -> None:
        """`on_call` gets the number of the step, and whether this call completes it."""
        self.count = 0
        self.has_optimizer = False
        self.on_new_optimizer: Callable[[], object] = lambda: None
        self.on_backward: Callable[[], object] = lambda: None
        self._on_call = on_call
        self._known: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._idle: list[_Optimizer] = []
        self._update, self._usual_calls = _Update(), 1

    def install(self) -> None:
        import torch
        from torch.optim.optimizer import register_optimizer_step_post_hook

        from torchkeel.virtual_gpu._torch import is_in_backward

        @patching.wrap("torch.autograd:_engine_run_backward")
        def backward(original: Any, outputs: Any, *args: Any, **kwargs: Any) -> Any:
            uses_card = any(type(each) is torch.Tensor and is_on_card(each) for each in outputs)
            try:
                gradients = original(outputs, *args, **kwargs)
            except torch.OutOfMemoryError:
                # Autograd's thread still holds the graph, and a retry would race it for the GIL.
                if not is_in_backward():
                    wait_for_idle_threads("pt_autograd_")
                raise
            if uses_card and not (is_in_backward() or torch.compiler.is_compiling()):
                self.on_backward()
                if not self.has_optimizer:
                    self.count += 1
                    self._on_call(self.count, True)
            return gradients

        @patching.wrap("torch.optim.optimizer:Optimizer.__init__")
        def construct(original: Any, optimizer: Any, *args: Any, **kwargs: Any) -> None:
            original(optimizer, *args, **kwargs)
            self.has_optimizer = True
            noted = self._known[optimizer] = _Optimizer(current_lines()[0], _parameters(optimizer))
            self._idle.append(noted)
            self._update.parameters.clear()  # a new model's first call is a new step
            self.on_new_optimizer()

        register_optimizer_step_post_hook(self._after_call)

    def optimizer_classes(self) -> list[str]:
        return sorted({type(optimizer).__name__ for optimizer in list(self._known)})

    def idle_lines(self) -> list[Frame]:
        """Where optimizers were made whose parameters no optimizer has updated."""
        return list(dict.fromkeys(optimizer.line for optimizer in self._idle))

    def forget_idle_optimizers(self) -> None:
        """A program that runs out of memory may start afresh, with new optimizers."""
        self._idle = []

    def _after_call(self, optimizer: Any, *_: object) -> None:
        self.has_optimizer = True  # a copy of one is never constructed
        noted, parameters = self._known.get(optimizer), _parameters(optimizer)
        updated = parameters | noted.parameters if noted else parameters
        self._idle = [e for e in self._idle if e is not noted and e.parameters.isdisjoint(updated)]
        if _is_inside_another_step():
            return
        update = self._update
        if not (update.parameters and parameters and update.parameters.isdisjoint(parameters)):
            self.count += 1
            self._usual_calls = update.calls or 1
            self._update = _Update()
        self._update.calls += 1
        self._update.parameters |= parameters
        self._on_call(self.count, self._update.calls >= self._usual_calls)


def _parameters(optimizer: Any) -> set[int]:
    return {id(each) for group in optimizer.param_groups for each in group["params"]}


def _is_inside_another_step() -> bool:
    """An optimizer may call its base class's `step`, or that of one that it wraps."""
    caller = sys._getframe(2)  # PyTorch's wrapper, which runs the hooks
    frame = caller.f_back
    while frame is not None and frame.f_code is not caller.f_code:
        frame = frame.f_back
    return frame is not None
