"""Names the nn.Modules that allocations are for. native/gpu_core/origins.h says how it finds them.

Parameters are claimed when their model is first called.
"""

import re
from functools import cache, partial
from weakref import ref

from torch import nn

from torchkeel.gpu_core import native
from torchkeel.snapshots.model import CUBLAS_WORKSPACE, LOSS, ModuleName, Stack
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.state.stacks import (
    NO_MODULE,
    STARTS_BACKWARD,
    WORKSPACE_MODULE,
    program_frames,
)

_LOSS_FUNCTION = re.compile(r"loss|cross_entropy", re.IGNORECASE)
_NO_ROLE, _MODULE_CALL, _BACKWARD_CALL, _NAMED = range(4)  # `StackFacts::Role`


class ModuleTracker:
    def __init__(self) -> None:
        self._numbers = {CUBLAS_WORKSPACE: WORKSPACE_MODULE}
        self._known: dict[int, ref[nn.Module]] = {}  # by id: a module may define its own equality
        self._forget_natively = native.forget_module  # modules may outlive our globals at exit

    def role_in(self, stack: Stack) -> tuple[int, int, int]:
        """The role of the innermost frame that has one, its depth, and the module that it names."""
        for depth, frame in enumerate(stack):
            if role := _role_of(frame.filename, frame.name):
                return role, depth, self._number(LOSS) if role == _NAMED else NO_MODULE
        return _NO_ROLE, 0, NO_MODULE

    def name_running_module(self, module_id: int) -> None:
        """Name all of the outermost running module that contains it."""
        running = [
            _torch.called_module(frame)
            for frame in program_frames()
            if _torch.calls_a_module(frame.f_code.co_filename, frame.f_code.co_name)
        ]
        searched: set[int] = set()
        model = next((each for each in running[::-1] if _holds(each, module_id, searched)), None)
        names = {} if model is None else _folded_names(model)
        native.name_module(module_id, NO_MODULE)  # so that the allocation goes on in any case
        for key, (module, name) in names.items():
            self._known[key] = ref(module, partial(self._forget, key))
            native.name_module(key, self._number(name))
            with _torch.without_torch_function():
                for address in _torch.addresses_held_by(module):
                    native.claim(address, self._number(name))

    def events_by_module(self, device: int) -> dict[ModuleName, tuple[int, ...]]:
        """For each module, the trace's length after each of its allocations."""
        events = native.events_by_module(device)
        names = {number: name for name, number in list(self._numbers.items())}
        return {
            names[number]: tuple(events[number])
            for number in sorted(events, key=events.__getitem__)
        }

    def _number(self, name: ModuleName) -> int:
        return self._numbers.setdefault(name, len(self._numbers) + 1)

    def _forget(self, module_id: int, _dead: object) -> None:
        self._known.pop(module_id, None)
        self._forget_natively(module_id)


@cache
def _role_of(filename: str, function: str) -> int:
    if _torch.calls_a_module(filename, function):
        return _MODULE_CALL
    if function == STARTS_BACKWARD:
        return _BACKWARD_CALL
    return _NAMED if _LOSS_FUNCTION.search(function) else _NO_ROLE


def _holds(root: nn.Module, module_id: int, searched: set[int]) -> bool:
    """Running modules mostly lie inside each other, so what was searched in vain is skipped."""
    waiting = [root]
    while waiting and id(waiting[-1]) != module_id:
        if id(module := waiting.pop()) not in searched:
            searched.add(id(module))
            waiting += _torch.children_of(module).values()
    return bool(waiting)


def _folded_names(root: nn.Module) -> dict[int, tuple[nn.Module, ModuleName]]:
    """Repeated layers share a name, and each part of a layer includes all that is inside it.

    So `layers.3.self_attn.q_proj` is counted as `layers.*.self_attn`.
    """
    names: dict[int, tuple[nn.Module, ModuleName]] = {}

    def visit(module: nn.Module, path: list[str], outer: ModuleName | None, is_part: bool) -> None:
        name = outer or ModuleName(".".join(path), type(module).__name__)
        names[id(module)] = module, name
        for attribute, child in _torch.children_of(module).items():
            if id(child) in names:
                continue
            if attribute in _torch.WRAPPED_MODULE_ATTRIBUTES:
                visit(child, path, outer, is_part)
            elif is_part:
                visit(child, path, name, True)
            elif attribute.isdigit():
                visit(child, [*path, "*"], None, False)
            else:
                visit(child, [*path, attribute], None, "*" in path and not _holds_layers(child))

    visit(root, [], None, False)
    return names


def _holds_layers(module: nn.Module) -> bool:
    """As the `blocks` of a stage do."""
    children = _torch.children_of(module).items()
    return any(name.isdigit() and _torch.children_of(child) for name, child in children)
