"""An operator as its schema describes it, and one call of it."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch

from torchkeel import ops
from torchkeel.ops.entries import traits_of
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.tensors import map_tensors, tensors_in


class Operator:
    def __init__(self, name: str) -> None:
        self.name = name
        self.op = _torch.find_overload(name)
        self.entry = ops.registry.find(name)
        self.traits = traits_of(name)
        self.is_builtin = name.startswith("aten::")
        # The name without its overload, and for a built-in operator without "aten::".
        self.family = name.partition(".")[0].removeprefix("aten::")
        self.is_pointwise = torch.Tag.pointwise in self.op.tags

        schema = _torch.schema_of(self.op)
        arguments = schema.arguments
        self.positional = [each.name for each in arguments if not each.kwarg_only]
        self.defaults = {each.name: each.default_value for each in arguments}
        self.tensor_arguments = [each.name for each in arguments if "Tensor" in str(each.type)]
        self.tensor_lists = [each.name for each in arguments if str(each.type) == "List[Tensor]"]
        self.out_arguments = [each.name for each in arguments if each.is_out]
        written = [each for each in arguments if each.alias_info and each.alias_info.is_write]
        unread = {*self.out_arguments, *["self"] * self.traits.overwrites_self}
        self.read = [name for name in self.tensor_arguments if name not in unread]
        self.written = [each.name for each in written if each.name in self.tensor_arguments]
        # For each result, the argument that it is, or None if it is new.
        self.returned = [_argument_returned(result, written) for result in schema.returns]
        self.makes_results = None in self.returned

    @property
    def has_pure_rules(self) -> bool:
        """Ours depend on the arguments alone. A program's own rule could read anything."""
        entry = self.entry
        rules = filter(None, (entry.scratch.rule, entry.cost.rule))
        return self.is_builtin and all(map(_is_ours, rules))


def _is_ours(rule: Callable[..., Any]) -> bool:
    function = rule.func if isinstance(rule, functools.partial) else rule
    return str(getattr(function, "__module__", "")).startswith("torchkeel.")


def _argument_returned(result: Any, written: list[Any]) -> str | None:
    aliases = result.alias_info.before_set if result.alias_info else None
    return next((each.name for each in written if each.alias_info.before_set == aliases), None)


find_operator = functools.cache(Operator)


class Call:
    """`inputs` are the tensors that it reads, and `targets` the arguments that it writes."""

    __slots__ = ("_keywords", "arguments", "inputs", "operator", "targets")

    def __init__(self, operator: Operator, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.operator = operator
        self.arguments = arguments = operator.defaults.copy()
        arguments.update(zip(operator.positional, args), **kwargs)  # noqa: B905
        self._keywords = list(kwargs)
        self.inputs = _tensors_among(arguments, operator.read)
        self.targets = _tensors_among(arguments, operator.written)
        if operator.traits.updates_statistics and self["training"]:
            self.targets += tensors_in([self["running_mean"], self["running_var"]])

    def __getitem__(self, name: str) -> Any:
        return self.arguments[name]

    def with_argument(self, name: str, value: object) -> Call:
        """The same call, with another value for an argument that is not a tensor."""
        call = copy.copy(self)
        call.arguments = {**self.arguments, name: value}
        if name not in self.operator.positional and name not in self._keywords:
            call._keywords = [*self._keywords, name]
        return call

    def with_tensors(self, replace: Callable[[torch.Tensor], torch.Tensor]) -> Call:
        return self._with_arguments(self._mapped(replace))

    def select(self, positions: list[int]) -> Call:
        """A foreach call on some of its items."""
        return self._with_arguments(
            {
                name: [value[each] for each in positions] if isinstance(value, list) else value
                for name, value in self.arguments.items()
            }
        )

    def _with_arguments(self, arguments: dict[str, Any]) -> Call:
        positional = tuple(arguments[name] for name in self.operator.positional)
        return Call(self.operator, positional, {name: arguments[name] for name in self._keywords})

    def apply(self, function: Callable[..., Any]) -> Any:
        """Call `function` with these arguments, the positional defaults filled in."""
        return self._apply(function, self.arguments)

    def apply_on(
        self, device: str, move: Callable[[torch.Tensor], Any], function: Callable[..., Any]
    ) -> Any:
        """Call `function` as it would be called on another device, with each tensor moved."""
        arguments = self._mapped(move)
        if isinstance(arguments.get("device"), torch.device):
            arguments["device"] = torch.device(device)
        for name in self.operator.tensor_arguments:
            if isinstance(arguments[name], int | float | complex):
                arguments[name] = self._rewrap(arguments[name])
        with _torch.without_host_autocast():
            return self._apply(function, arguments)

    def _mapped(self, move: Callable[[torch.Tensor], Any]) -> dict[str, Any]:
        # Each is moved once, since kernels ask whether `out` is `self`.
        tensors = {id(tensor): tensor for tensor in (*self.inputs, *self.targets)}
        moved = {key: move(tensor) for key, tensor in tensors.items()}
        return {
            name: map_tensors(lambda tensor: moved[id(tensor)], value)
            for name, value in self.arguments.items()
        }

    def _apply(self, function: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        positional = map(arguments.__getitem__, self.operator.positional)
        return function(*positional, **{name: arguments[name] for name in self._keywords})

    def _rewrap(self, number: complex) -> Any:
        """A scalar that C++ wrapped in a tensor reaches Python as a number again."""
        if _torch.accepts_numbers_as_tensors(self.operator.op):
            return number
        dtype = torch.result_type(self.inputs[0], number) if self.inputs else None
        return torch.tensor(number, dtype=dtype, device="cpu")


def _tensors_among(arguments: dict[str, Any], names: list[str]) -> list[torch.Tensor]:
    tensors = []
    for name in names:
        value = arguments[name]
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, (list, tuple)):
            tensors += [each for each in value if each is not None]
    return tensors
