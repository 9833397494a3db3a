"""The sizes, strides and dtypes of a call's results, from its fake implementation."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from torchkeel.virtual_gpu import _torch, cpu_kernels
from torchkeel.virtual_gpu.operators import Call, Operator
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.stacks import current_lines
from torchkeel.virtual_gpu.tensors import map_tensors

_MAX_CACHED = 50_000


@dataclass(frozen=True, slots=True)
class Layout:
    size: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    on_host: bool = False

    @staticmethod
    def of(tensor: torch.Tensor, on_host: bool = False) -> Layout:
        return Layout(tensor.shape, tensor.stride(), tensor.dtype, on_host)

    def allocate(self, device: torch.device | str) -> torch.Tensor:
        where = "cpu" if self.on_host else device
        return torch.empty_strided(self.size, self.stride, dtype=self.dtype, device=where)


class NoShapeRule(Exception):
    """The results' shapes can't be had without computing them. The message says what to do."""


def allocate(layouts: Any, device: torch.device) -> Any:
    if isinstance(layouts, Layout):
        return layouts.allocate(device)
    if isinstance(layouts, list | tuple):
        return type(layouts)(allocate(each, device) for each in layouts)
    return layouts


class Shapes:
    def __init__(self, findings: Findings, inputs_are_known: Callable[[Call], bool]) -> None:
        self._findings = findings
        self._inputs_are_known = inputs_are_known
        self._cache: dict[object, Any] = {}

    def predict(self, call: Call) -> Any:
        """The call's results, with a Layout for each tensor."""
        entry = call.operator.entry
        fake = entry.fake_impl.kernel
        key = (call.operator, fake, _signature(list(call.arguments.values())))
        cached = self._cache.get(key)
        if cached is not None and entry.effect.effect is None:
            return cached
        if fake is None and not _runs_on_meta(call.operator):
            raise NoShapeRule(_how_to_add_a_fake(call))
        context = _UpperBounds()
        try:
            with _torch.fake_context(context):
                results = call.apply_on("meta", _to_meta, fake or call.operator.op)
        except NotImplementedError as error:
            raise NoShapeRule(f"its shapes could not be worked out ({error})") from None
        layouts = map_tensors(lambda result: Layout.of(result, result.is_cpu), results)
        if context.bounds:
            if self._inputs_are_known(call) and cpu_kernels.exists(call.operator):
                raise NoShapeRule("the size of its result depends on data")
            self._findings.guess("size", f"{call.operator.name} sized at {max(context.bounds):,}")
        else:
            if len(self._cache) >= _MAX_CACHED:
                self._cache.clear()
            self._cache[key] = layouts
        return layouts


class _UpperBounds:
    """What `torch.library.get_ctx()` gives a fake implementation whose sizes depend on data."""

    def __init__(self) -> None:
        self.bounds: list[int] = []

    def new_dynamic_size(self, *, min: int = 0, max: int | None = None) -> int:
        if max is None:
            raise NoShapeRule(
                "the size of its result depends on data and has no upper bound; "
                "give one in its fake implementation, as in `new_dynamic_size(max=len(x))`"
            )
        self.bounds.append(max)
        return max

    create_unbacked_symint = new_dynamic_size


def _runs_on_meta(operator: Operator) -> bool:
    composites = ["CompositeExplicitAutograd", "CompositeImplicitAutograd"] * operator.is_builtin
    return any(_torch.has_kernel(operator.name, key) for key in ["Meta", *composites])


def _to_meta(tensor: torch.Tensor) -> torch.Tensor:
    return Layout.of(tensor).allocate("meta") if is_on_card(tensor) else tensor


def _signature(value: Any) -> object:
    if isinstance(value, torch.Tensor):
        if is_on_card(value):
            return value.shape, value.stride(), value.dtype
        return value.dtype, repr(value.tolist()) if value.numel() <= 1024 else object()
    if isinstance(value, (list, tuple)):
        return tuple(map(_signature, value))
    if type(value) is torch.Generator:
        return None
    return type(value), value


def _library_of(operator: Operator) -> str | None:
    """The installed package that made the call, or whose name the operator carries."""
    namespace = operator.name.partition("::")[0]
    caller = current_lines()[1]
    own_file = getattr(sys.modules.get(namespace), "__file__", None) or ""
    for file in (own_file, caller.filename):
        if found := re.search(r"/(?:site|dist)-packages/(\w+)", file):
            return found[1]
    return None


def _how_to_add_a_fake(call: Call) -> str:
    operator = call.operator
    if library := _library_of(operator):
        return (
            f"it belongs to {library}, which torchkeel does not support yet, so the shapes of its "
            "results are unknown. Turn off the option that uses it, or measure on a real GPU"
        )
    parameters = ", ".join(operator.defaults)
    example = f"torch.empty_like({next(iter(operator.tensor_arguments), '...')})"
    return (
        "it has no fake implementation, so the shapes of its results are unknown. Add one:\n\n"
        f'    @torch.library.register_fake("{operator.name}")\n'
        f"    def _({parameters}):\n"
        f"        return {example}  # empty tensors, shaped as the real results are"
    )
