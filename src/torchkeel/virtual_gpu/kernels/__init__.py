"""Gives every operator a kernel for the card, the same on a CPU wheel and on a CUDA wheel."""

import functools
import itertools
from typing import Any

import torch

from torchkeel.gpu_core import native
from torchkeel.ops.parts import change_observers
from torchkeel.ops.rules.common import NEWEST_KNOWN_RELEASE, TORCH_RELEASE
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.execution.evaluator import (
    ComputingEvaluator,
    Evaluator,
    PlanningEvaluator,
)
from torchkeel.virtual_gpu.execution.executor import Executor, count_activity
from torchkeel.virtual_gpu.execution.scratch import Scratch
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels import (
    composed,
    custom,
    foreach,
    formats,
    host,
    layouts,
    recurrent,
    routes,
    transfers,
)
from torchkeel.virtual_gpu.kernels.attention_choice import AttentionChoice
from torchkeel.virtual_gpu.kernels.registration import Kernel, guarded, library_for
from torchkeel.virtual_gpu.kernels.vendor import Vendor
from torchkeel.virtual_gpu.operators import Call, find_operator
from torchkeel.virtual_gpu.seam import platform
from torchkeel.virtual_gpu.state.values import Values

# PyTorch would copy a lazily conjugated tensor before handing it to these operators of the bridge.
_SEE_RAW_TENSORS = ("host_view", "borrow", "is_invented", "mark_invented")
# The other routes lead to C++ that makes a view, or calls other operators.
_MEMOISED = ("python", "structured", "foreach")


def install_for_computing(gpu: VirtualGpu, vendor: Vendor) -> None:
    gpu.values = Values()
    _install(gpu, vendor, ComputingEvaluator(gpu.values, gpu.findings))


def install_for_plans(gpu: VirtualGpu, vendor: Vendor) -> None:
    values = gpu.values = Values()
    routed = _install(gpu, vendor, PlanningEvaluator(values, gpu.findings))
    gpu.start_clock()
    host.install(library_for("torchkeel_virtual"), values, gpu.findings)
    _memoise(["aten::copy_", *(name for name, route in routed.items() if route in _MEMOISED)])
    vendor.watch_for_doubts(gpu)


def _install(gpu: VirtualGpu, vendor: Vendor, evaluator: Evaluator) -> dict[str, str]:
    """Returns the route of each operator that has no handwritten kernel."""
    scratch = Scratch(gpu.memory, vendor.workspace)
    attention = AttentionChoice(gpu, vendor.attention, vendor.attention_order)
    gpu.events.set_stage("formats", on_issue=functools.partial(formats.check, gpu))
    gpu.events.set_stage("kernels", on_issue=scratch.on_issue, on_run=evaluator.on_run)
    gpu.events.set_stage("activity", on_run=count_activity)
    executor = Executor(evaluator, gpu.events)
    handwritten = {
        **transfers.kernels(executor, gpu.memory),
        **composed.kernels(executor),
        "aten::_fused_sdp_choice": attention.choose,
        **recurrent.kernels(),
    }
    _torch.silence_override_warning()
    bridge.register_storage_kernels()
    bridge.route_attention_choice()
    aten, key = library_for("aten"), platform().dispatch_key
    routed = {name: route for name, route in routes.choose().items() if name not in handwritten}
    for name, route in routed.items():
        if route == "python":
            aten.impl(name, guarded(_generic(name, executor)), key, allow_override=True)
        elif route == "foreach":
            aten.impl(name, guarded(foreach.kernel(name, gpu.events)), key, allow_override=True)
        else:
            bridge.route(name.encode(), route.encode())
    for name, kernel in handwritten.items():
        aten.impl(name, guarded(kernel), key, allow_override=True)
    recurrent.install(aten, vendor.fuses_recurrence)
    layouts.install(aten, gpu.findings)
    own = library_for("torchkeel_virtual")
    own.impl("clear_obstacle", gpu.memory.clear_obstacle, key)
    own.impl("refuse_allocation", gpu.memory.refuse_allocation, key)
    own.impl("deliver_orderings", guarded(gpu.events.flush), key)
    own.impl("elapsed_time", functools.partial(_elapsed_time, gpu), key)
    for name, lazy in itertools.product(_SEE_RAW_TENSORS, ("Conjugate", "Negative")):
        own.impl(name, torch.library.fallthrough_kernel, lazy)
    custom.install(executor)
    vendor.install(gpu, attention)
    _torch.set_bindings({**scratch.bindings(), **attention.bindings()})
    if TORCH_RELEASE > NEWEST_KNOWN_RELEASE:
        known = "{}.{}".format(*NEWEST_KNOWN_RELEASE)
        gpu.findings.note(
            "newer-torch",
            f"PyTorch {torch.__version__} is newer than torchkeel's kernel rules, which follow "
            f"{known}. Kernels that have changed since may take more or less memory.",
        )
    return routed


def _generic(name: str, executor: Executor) -> Kernel:
    family = name.partition(".")[0].encode()
    callers = (family, family + b"_")

    def kernel(*args: Any, **kwargs: Any) -> Any:
        shaped = bridge.structured_operator() in callers
        return executor.run(Call(find_operator(name), args, kwargs), shaped)

    return kernel


def _memoise(names: list[str]) -> None:
    for name in names:
        packet, _, overload = name.partition(".")
        bridge.memoise(packet.encode(), overload.encode())
    change_observers.append(native.forget_memo)


def _elapsed_time(gpu: VirtualGpu, start: int, end: int, wall_milliseconds: float) -> float:
    return 1000 * gpu.clock.seconds_between(start, end) if gpu.clock else wall_milliseconds
