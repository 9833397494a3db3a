"""The moments of a program's run at which a change is looked for, or made."""

import contextlib
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.state.stacks import NOWHERE, current_stack

MODULE = "torch.nn.modules.module:Module"
OPTIMIZER = "torch.optim.optimizer:Optimizer"


def user_lines() -> list[Frame]:
    """Innermost first, without the constructors that dataclasses generate."""
    own = (frame for frame in current_stack() if owner_of(frame) is Owner.USER)
    return [frame for frame in own if (frame.filename, frame.name) != ("<string>", "__init__")]


def user_line() -> Frame:
    return next(iter(user_lines()), NOWHERE)


def before(target: str, note: Callable[..., object]) -> None:
    """`note` gets the arguments of each call."""

    @patching.wrap(target, optional=True)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(note, *args, **kwargs)
        return original(*args, **kwargs)


def after(target: str, note: Callable[..., object]) -> None:
    """`note` gets the result of each call, and then its arguments."""

    @patching.wrap(target, optional=True)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        _tell(note, result, *args, **kwargs)
        return result


def before_model(note: Callable[[Any, Any], object]) -> None:
    """`note` gets each module that is called from outside all others, and its arguments."""

    def install() -> None:
        import torch

        from torchkeel.virtual_gpu._torch import is_in_backward

        def hook(module: Any, args: Any) -> None:
            if not torch.compiler.is_compiling() and _is_outermost() and not is_in_backward():
                _tell(note, module, args)

        torch.nn.modules.module.register_module_forward_pre_hook(hook)

    when_imported("torch", install)


def after_module(note: Callable[[Any, Any], object]) -> None:
    """`note` gets each module and its result."""

    def install() -> None:
        import torch

        def hook(module: Any, _: object, result: Any) -> None:
            if not torch.compiler.is_compiling():
                _tell(note, module, result)

        torch.nn.modules.module.register_module_forward_hook(hook, always_call=True)

    when_imported("torch", install)


def before_backward(note: Callable[[], object]) -> None:
    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        _tell(note)
        return original(*args, **kwargs)

    patching.wrap("torch.autograd:_engine_run_backward")(backward)


def _tell(note: Callable[..., object], /, *args: Any, **kwargs: Any) -> None:
    """An object that an adapter can't read gets no remedy, and the program goes on."""
    with contextlib.suppress(Exception):
        note(*args, **kwargs)


def _is_outermost() -> bool:
    frame: FrameType | None = sys._getframe()
    calls = 0
    while frame and calls < 2:
        calls += frame.f_code.co_name == "_wrapped_call_impl"
        frame = frame.f_back
    return calls < 2
