"""Runs `torch.compile`d code eagerly, where Inductor's kernels can't be followed."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torchkeel.base import patching
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform
from torchkeel.virtual_gpu.state.stacks import current_lines, program_frames

# Higher-order operators use Dynamo to capture their functions, and then run them eagerly.
_NEED_TRACING = ("torch._higher_order_ops.", "torch.nn.attention.")
_INSTALL_TRITON = "Install it with `pip install 'torchkeel[triton]'`."


def install(gpu: VirtualGpu, on_use: Callable[[VirtualGpu], None] = lambda _: None) -> None:
    def report(site: Frame) -> None:
        if site not in gpu.findings.compiled_at:
            gpu.findings.compiled_at.append(site)
            on_use(gpu)

    @patching.wrap("torch:compile")
    def compile_eagerly(original: Any, model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_eagerly, original, **options)
        callers = [frame.f_globals.get("__name__", "") for frame in program_frames()[:2]]
        if any(caller.startswith(_NEED_TRACING) for caller in callers):  # Lightning may be between
            return original(model, **options)
        if options.get("disable"):
            return model
        site, _ = current_lines()
        return _uncompiled(model, functools.partial(report, site))


def _uncompiled(model: Any, on_call: Callable[[], None]) -> Any:
    """What `torch.compile` would return, `_orig_mod` included."""

    def reporting(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            if not torch.compiler.is_compiling():
                on_call()
            return function(*args, **kwargs)

        return call

    if isinstance(model, type):
        on_call()  # its instances are out of our sight
        return model
    if not isinstance(model, torch.nn.Module):
        return reporting(model)
    wrapper: Any = torch.compiler.disable(model)
    wrapper.forward = reporting(wrapper.forward)
    return wrapper


def note_overestimate(gpu: VirtualGpu) -> None:
    if platform().device_type != "cuda":
        reason = (
            f"Inductor's back end for {platform().vendor} is not modelled, so the code ran "
            "eagerly. Compiled code often needs less memory, and sometimes more."
        )
        gpu.findings.skip("torch.compile", f"{reason} Plan without it, or measure on the card")
        gpu.findings.note("compile_ran_eagerly", reason, overestimates=True)
    else:
        gpu.findings.note(
            "compile_needs_triton",
            "torch.compile ran eagerly because Triton is not installed, and compiled code often "
            f"needs much less memory. {_INSTALL_TRITON}",
            overestimates=True,
        )
