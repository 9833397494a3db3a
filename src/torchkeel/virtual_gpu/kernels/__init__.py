"""Gives every operator a CUDA kernel, the same on a CPU wheel and on a CUDA wheel."""

import functools
import itertools
from typing import Any

import torch

from torchkeel.gpu_allocator.out_of_memory import OutOfMemory
from torchkeel.ops.rules.common import NEWEST_KNOWN_RELEASE, TORCH_RELEASE
from torchkeel.timing.card import Card, missing_rates
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.clock.clock import Clock
from torchkeel.virtual_gpu.execution.evaluator import Evaluator
from torchkeel.virtual_gpu.execution.executor import Executor
from torchkeel.virtual_gpu.execution.scratch import Scratch
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels import (
    attention_choice,
    composed,
    custom,
    foreach,
    host,
    layouts,
    recurrent,
    routes,
    transfers,
)
from torchkeel.virtual_gpu.kernels.registration import Kernel, guarded, library_for
from torchkeel.virtual_gpu.operators import Call, find_operator
from torchkeel.virtual_gpu.state.values import Values

# PyTorch would copy a lazily conjugated tensor before handing it to these operators of the bridge.
_SEE_RAW_TENSORS = ("host_view", "borrow", "is_invented", "mark_invented")


def install(gpu: VirtualGpu) -> None:
    values = gpu.values = Values(gpu.memory)
    scratch = Scratch(gpu.profile, gpu.memory)
    evaluator = Evaluator(values, gpu.findings, compute_values=gpu.compute_values)
    gpu.events.on_issue.append(scratch.on_issue)
    gpu.events.on_run.append(evaluator.on_run)
    if not gpu.compute_values and not missing_rates(gpu.profile):
        gpu.clock = Clock(Card(gpu.profile), gpu.events, gpu.device_count)
        gpu.memory.clock = gpu.clock.microseconds
    executor = Executor(values, gpu.events, gpu.findings, compute_values=gpu.compute_values)
    handwritten = {
        **transfers.kernels(executor, gpu.memory),
        **composed.kernels(executor),
        **attention_choice.kernels(),
        **recurrent.kernels(),
    }
    _torch.silence_override_warning()
    bridge.register_storage_kernels()
    bridge.route_attention_choice()
    aten = library_for("aten")
    for name, route in routes.choose().items():
        if name in handwritten:
            continue
        if route == "python":
            aten.impl(name, guarded(_generic(name, executor)), "CUDA", allow_override=True)
        elif route == "foreach":
            aten.impl(name, guarded(foreach.kernel(name, gpu.events)), "CUDA", allow_override=True)
        else:
            bridge.route(name.encode(), route.encode())
    for name, kernel in handwritten.items():
        aten.impl(name, guarded(kernel), "CUDA", allow_override=True)
    recurrent.install(aten)
    layouts.install(aten, gpu.findings)
    own = library_for("torchkeel_virtual")
    own.impl("allocate", functools.partial(_allocate, gpu), "CUDA")
    own.impl("elapsed_time", functools.partial(_elapsed_time, gpu), "CUDA")
    for name, key in itertools.product(_SEE_RAW_TENSORS, ("Conjugate", "Negative")):
        own.impl(name, torch.library.fallthrough_kernel, key)
    if not gpu.compute_values:
        host.install(own, values, gpu.findings)
    custom.install(executor)
    _torch.set_bindings({**scratch.bindings(), **attention_choice.bindings()})
    if TORCH_RELEASE > NEWEST_KNOWN_RELEASE:
        known = "{}.{}".format(*NEWEST_KNOWN_RELEASE)
        gpu.findings.note(
            "newer-torch",
            f"PyTorch {torch.__version__} is newer than torchkeel's kernel rules, which follow "
            f"{known}. Kernels that have changed since may take more or less memory.",
        )


def _generic(name: str, executor: Executor) -> Kernel:
    family = name.partition(".")[0].encode()
    callers = (family, family + b"_")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        shaped = bridge.structured_operator() in callers
        return executor.run(Call(find_operator(name), args, kwargs), shaped)

    return kernel


def _allocate(gpu: VirtualGpu, size: int, device: int, stream: int) -> int:
    try:
        return gpu.memory.allocate(size, device, stream)
    except OutOfMemory as error:
        message = str(error)
    raise torch.OutOfMemoryError(message)


def _elapsed_time(gpu: VirtualGpu, start: int, end: int, wall_milliseconds: float) -> float:
    return 1000 * gpu.clock.seconds_between(start, end) if gpu.clock else wall_milliseconds
