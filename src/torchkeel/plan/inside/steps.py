"""Counts optimizer steps, and finds the optimizers that never took one."""

import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torchkeel.snapshots.model import Frame
from torchkeel.virtual.stacks import current_lines


@dataclass
class _Optimizer:
    line: Frame
    parameters: set[int]  # by id: holding them would keep their memory
    steps: int = 0


class Steps:
    """A program that has several optimizers is as far as the one that has stepped most."""

    def __init__(self, on_step: Callable[[int], object]) -> None:
        self.count = 0
        self.has_optimizer = False
        self._on_step = on_step
        self._live: weakref.WeakKeyDictionary[Any, _Optimizer] = weakref.WeakKeyDictionary()
        self._idle: list[_Optimizer] = []

    def install(self) -> None:
        from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

        construct = Optimizer.__init__

        @functools.wraps(construct)
        def construct_and_note(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            construct(optimizer, *args, **kwargs)
            self._idle.append(self._note(optimizer))

        Optimizer.__init__ = construct_and_note  # type: ignore[method-assign,assignment]
        register_optimizer_step_post_hook(self._after_step)

    def idle_lines(self) -> list[Frame]:
        """Where optimizers were made whose parameters no optimizer has updated."""
        return list(dict.fromkeys(optimizer.line for optimizer in self._idle))

    def forgive_idle(self) -> None:
        """A program that runs out of memory may start afresh, with new optimizers."""
        self._idle = []

    def _note(self, optimizer: Any) -> _Optimizer:
        self.has_optimizer = True
        parameters = {id(each) for group in optimizer.param_groups for each in group["params"]}
        # One that replaces a discarded optimizer goes on from its count.
        is_only = not any(other.steps for other in self._live.values())
        noted = _Optimizer(current_lines()[0], parameters, self.count if is_only else 0)
        self._live[optimizer] = noted
        return noted

    def _after_step(self, optimizer: Any, *_: object) -> None:
        noted = self._live.get(optimizer) or self._note(optimizer)  # a copy is never constructed
        self._idle = [
            idle
            for idle in self._idle
            if idle is not noted and idle.parameters.isdisjoint(noted.parameters)
        ]
        if _is_inside_another_step():
            return
        noted.steps += 1
        if noted.steps > self.count:
            self.count = noted.steps
            self._on_step(self.count)


def _is_inside_another_step() -> bool:
    """An optimizer may call its base class's `step`, or that of one that it wraps."""
    caller = sys._getframe(2)  # PyTorch's wrapper, which runs the hooks
    frame = caller.f_back
    while frame is not None and frame.f_code is not caller.f_code:
        frame = frame.f_back
    return frame is not None
