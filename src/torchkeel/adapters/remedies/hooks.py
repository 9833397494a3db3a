"""The moments of a program's run at which a change is looked for, or made."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.state.stacks import current_stack

MODULE = "torch.nn.modules.module:Module"
OPTIMIZER = "torch.optim.optimizer:Optimizer"


def user_lines() -> list[Frame]:
    """Innermost first."""
    return [frame for frame in current_stack() if owner_of(frame) is Owner.USER]


def after(target: str, note: Callable[..., object]) -> None:
    """`note` gets the result of each call, and then its arguments."""

    @patching.wrap(target, optional=True)
    def call(original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        note(result, *args, **kwargs)
        return result


def before_model(note: Callable[[Any, Any], object]) -> None:
    """`note` gets each module that is called from outside all others, and its arguments."""

    def install() -> None:
        import torch

        from torchkeel.virtual_gpu._torch import is_in_backward

        def hook(module: Any, args: Any) -> None:
            if not torch.compiler.is_compiling() and _is_outermost() and not is_in_backward():
                note(module, args)

        torch.nn.modules.module.register_module_forward_pre_hook(hook)

    when_imported("torch", install)


def after_module(note: Callable[[Any], object]) -> None:
    def install() -> None:
        import torch

        def hook(module: Any, *_: object) -> None:
            if not torch.compiler.is_compiling():
                note(module)

        torch.nn.modules.module.register_module_forward_hook(hook, always_call=True)

    when_imported("torch", install)


def before_backward(note: Callable[[], object]) -> None:
    def backward(original: Any, *args: Any, **kwargs: Any) -> Any:
        note()
        return original(*args, **kwargs)

    patching.wrap("torch.autograd:_engine_run_backward")(backward)


def _is_outermost() -> bool:
    frame: FrameType | None = sys._getframe()
    calls = 0
    while frame and calls < 2:
        calls += frame.f_code.co_name == "_wrapped_call_impl"
        frame = frame.f_back
    return calls < 2
