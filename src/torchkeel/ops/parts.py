"""The six parts of an entry.

The first four are kept by PyTorch wherever it has a place for them, so that a registration made
here serves `torch.compile` too, and one made through `torch.library` is seen here.
"""

import enum
import logging
import operator
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from torchkeel.base.errors import UsageError
from torchkeel.ops import _torch
from torchkeel.timing.work import Work

Function = Callable[..., Any]


class Effect(enum.Enum):
    ORDERED = "Ordered"
    """A side effect that must be neither dropped nor reordered."""


class Workspace(enum.Enum):
    CUBLAS = "cuBLAS"


CUBLAS_WORKSPACE = Workspace.CUBLAS
"""Yielded by a scratch rule whose kernel calls cuBLAS, which then keeps its workspace."""


change_observers: list[Callable[[], object]] = []  # called at each registration, and its undoing


class Handle:
    """Undoes one registration. Dropping it undoes nothing."""

    def __init__(self, undo: Callable[[], object]) -> None:
        self._undo: Callable[[], object] | None = undo
        _announce_change()

    def destroy(self) -> None:
        undo, self._undo = self._undo, None
        if undo is not None:
            undo()
            _announce_change()


def _announce_change() -> None:
    for observer in change_observers:
        observer()


class _Part:
    def __init__(self, qualname: str) -> None:
        self.qualname = qualname


class FakeImpl(_Part):
    """Gives the shapes, strides and dtypes of the results, from tensors that have no data."""

    built_in: Function | None = None
    """Our rule for what the CUDA kernel returns. It is kept from PyTorch, which has its own."""

    @property
    def kernel(self) -> Function | None:
        """The newest registration, made here or with `torch.library.register_fake`."""
        return _torch.fake_kernel(self.qualname) or self.built_in

    def register(self, function: Function) -> Handle:
        _require_callable(function)
        return Handle(
            _torch.register_in_library(
                self.qualname,
                lambda library: torch.library.register_fake(
                    self.qualname, function, lib=library, allow_override=True
                ),
            )
        )


class DispatchRules(_Part):
    """What the operator does under a tensor subclass or a dispatch mode: one function for each."""

    def register(self, cls: type, function: Function) -> Handle:
        _require_callable(function)
        return Handle(
            _torch.register_in_library(
                self.qualname,
                lambda library: torch.library.register_torch_dispatch(
                    self.qualname, cls, function, lib=library
                ),
            )
        )

    def find(self, cls: type) -> Function | None:
        return _torch.dispatch_rule(self.qualname, cls)


class EffectPart(_Part):
    """PyTorch keeps only the newest registration, so the ones beneath it are kept here."""

    def __init__(self, qualname: str) -> None:
        super().__init__(qualname)
        self._ordered: dict[object, bool] = {}  # by registration, the newest last

    @property
    def effect(self) -> Effect | None:
        return Effect.ORDERED if _torch.has_effect(self.qualname) else None

    def register(self, effect: Effect | None = Effect.ORDERED) -> Handle:
        """Mark the operator. None overrules the effect that PyTorch assumes of script objects."""
        if effect is not None and getattr(effect, "name", None) != "ORDERED":  # or PyTorch's enum
            raise TypeError(f"an effect is Effect.ORDERED or None, not {effect!r}")
        self._adopt_outside_registration()
        token = object()
        _torch.set_effect(self.qualname, ordered=effect is not None)
        self._ordered[token] = effect is not None
        return Handle(lambda: self._undo(token))

    def _undo(self, token: object) -> None:
        self._adopt_outside_registration()
        del self._ordered[token]
        _torch.set_effect(self.qualname, ordered=next(reversed(self._ordered.values())))

    def _adopt_outside_registration(self) -> None:
        """PyTorch's default, or a registration through `torch.library`, outlives our handles."""
        current = _torch.has_effect(self.qualname)
        if current != next(reversed(self._ordered.values()), None):
            self._ordered[object()] = current


class SymmMemArgs(_Part):
    """The names of the arguments that must lie in symmetric memory."""

    _names: tuple[str, ...] | None = None  # used where PyTorch is too old to keep them

    def register(self, names: Iterable[str]) -> Handle:
        listed = list(names)
        if isinstance(names, str) or not all(isinstance(name, str) for name in listed):
            raise TypeError(f"expected a list of the names of arguments, not {names!r}")
        if not listed:
            raise UsageError(f"name at least one argument of {self.qualname}")
        if holder := _torch.symmetric_arguments(self.qualname):
            return Handle(holder.register(listed).destroy)
        if self._names is not None:
            message = "Overwriting the symmetric-memory arguments of %s: %s, and now %s"
            logging.getLogger(__name__).warning(message, self.qualname, list(self._names), listed)
        self._names = tuple(dict.fromkeys(listed))
        return Handle(lambda: setattr(self, "_names", None))

    def get(self) -> tuple[str, ...] | None:
        holder = _torch.symmetric_arguments(self.qualname)
        names = holder.get() if holder else self._names
        return None if names is None else tuple(names)

    def is_registered(self) -> bool:
        return self.get() is not None

    def is_symm_mem_arg(self, name: str) -> bool:
        return name in (self.get() or ())


class _RulePart(_Part):
    def __init__(self, qualname: str) -> None:
        super().__init__(qualname)
        self._rules: dict[object, Function] = {}

    @property
    def rule(self) -> Function | None:
        """The newest registration."""
        return next(reversed(self._rules.values())) if self._rules else None

    def register(self, rule: Function) -> Handle:
        """`rule` takes the operator's arguments, and returns one answer or yields several."""
        _require_callable(rule)
        token = object()
        self._rules[token] = rule
        return Handle(lambda: self._rules.pop(token))


class ScratchPart(_RulePart):
    """The bytes of GPU memory that the kernel holds, besides its arguments and results."""

    def needs(self, *args: Any, **kwargs: Any) -> Iterator[int | Workspace]:
        """The allocations that a call with these arguments makes, in order."""
        rule = self.rule
        answer: Any = () if rule is None else rule(*args, **kwargs)
        for need in answer if hasattr(answer, "__iter__") else [answer]:
            if need is CUBLAS_WORKSPACE:
                yield need
            elif not hasattr(need, "__index__") or need < 0:
                raise UsageError(
                    f"the scratch rule of {self.qualname} gave {need!r}, not a number of bytes"
                )
            elif need:
                yield operator.index(need)


class CostPart(_RulePart):
    """The work that the operator gives the card, from `kernel_cost` and `product_cost`."""

    def work(self, *args: Any, **kwargs: Any) -> tuple[Work, ...]:
        """The kernels of a call with these arguments, in order."""
        rule = self.rule
        answer = () if rule is None else rule(*args, **kwargs)
        is_many = isinstance(answer, Iterable) and not isinstance(answer, Work)
        kernels = tuple(answer) if is_many else (answer,)
        for kernel in kernels:
            if not isinstance(kernel, Work):
                raise UsageError(
                    f"the cost rule of {self.qualname} gave {kernel!r}; it must give the result "
                    "of torchkeel.ops.kernel_cost or product_cost"
                )
        return kernels


def _require_callable(function: object) -> None:
    if not callable(function):
        raise TypeError(f"expected a function, not {type(function).__name__}")
