"""DeepSpeed: the optimizers that it would compile on first use, and its launcher.

ZeRO itself is Python on top of `torch.distributed`, and runs unchanged. That of stage 3 is
slow enough to keep the card waiting, so it is put on the clock.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from torchkeel.base import patching
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.bridge import native
from torchkeel.virtual_gpu.events import KernelLaunch, Launch

if TYPE_CHECKING:
    from torch import Tensor

Rule = Callable[..., object]

_OPTIMIZERS = ("fused_adam", "fused_lion", "cpu_adam", "cpu_lion")
# What to do without each extension that we can't stand in for.
_REMEDIES = {
    "async_io": 'offload to "cpu" instead of "nvme", which needs as much GPU memory',
    "fused_lamb": "plan with Adam, whose state is as large",
    "cpu_adagrad": "plan with Adam, which needs as much GPU memory when it is offloaded",
    "quantizer": "turn off ZeRO++'s quantized weights and gradients",
}
_CPU_ADAM_BLOCK = 128  # elements in the widest vector block, with AVX-512
# Seconds of ZeRO-3's Python, from benchmarks/timing/deepspeed_python.py with release 0.20.4 on an
# AMD EPYC: for a module in one pass, for each of its parameters, and for each gradient.
_VISIT, _VISITED_PARAMETER, _GRADIENT = 259e-6, 57e-6, 143e-6


def install_for_plans(gpu: VirtualGpu) -> None:
    _install(gpu, _PlannedOptimizers)
    patching.replace("deepspeed.launcher.runner:main", functools.partial(_launch_rank, gpu))
    _time_hooks(gpu)


def install_for_computing(gpu: VirtualGpu) -> None:
    _install(gpu, _Optimizers)


def _install(gpu: VirtualGpu, optimizers: type[_Optimizers]) -> None:
    def load(op: Any, verbose: bool = False) -> _Optimizers:
        if op.name in _OPTIMIZERS:
            return optimizers(gpu)
        remedy = _REMEDIES.get(
            op.name, "turn off the option that uses it, or measure on a real GPU"
        )
        raise gpu.findings.refuse(
            f"DeepSpeed's {op.name} extension", f"torchkeel does not support it; {remedy}"
        )

    builder = "deepspeed.ops.op_builder.builder"
    for owner in (f"{builder}:OpBuilder", "deepspeed.ops.op_builder.xpu.builder:SYCLOpBuilder"):
        patching.replace(f"{owner}.load", load)
    # On import it asks nvcc for this, and NVML for free memory. Neither knows the virtual card.
    patching.replace(f"{builder}:installed_cuda_version", lambda name="": native.CUDA_VERSION)
    patching.replace(
        "deepspeed.accelerator.cuda_accelerator:CUDA_Accelerator._init_pynvml", lambda self: None
    )


def _time_hooks(gpu: VirtualGpu) -> None:
    zero = "deepspeed.runtime.zero"
    coordinator = f"{zero}.partitioned_param_coordinator:PartitionedParameterCoordinator"
    optimizer = f"{zero}.stage3:DeepSpeedZeroOptimizer_Stage3"

    @patching.wrap(f"{coordinator}.fetch_sub_module", optional=True)
    def visit(original: Any, owner: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
        if gpu.clock:
            count = len(list(module.parameters(recurse=getattr(module, "_z3_leaf", False))))
            gpu.clock.run_python("ZeRO-3's module hooks", _VISIT + count * _VISITED_PARAMETER)
        return original(owner, module, *args, **kwargs)

    @patching.wrap(f"{optimizer}.reduce_ready_partitions_and_remove_grads", optional=True)
    def reduce(original: Any, *args: Any, **kwargs: Any) -> Any:
        if gpu.clock:
            gpu.clock.run_python("ZeRO-3's gradient hook", _GRADIENT)
        return original(*args, **kwargs)


class _Optimizers:
    """The functions of its Adam and Lion extensions, for the card and for the CPU."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self._decoupled = True

    def multi_tensor_adam(self, _chunk: int, _flag: Tensor, lists: Any, *rest: Any) -> None:
        lr, beta1, beta2, eps, step, decoupled, corrects_bias, decay = rest
        settings = (step, lr, beta1, beta2, eps, decay, corrects_bias, decoupled)
        self._launch("multi_tensor_adam", functools.partial(_adam, settings), lists)

    def multi_tensor_lion(self, _chunk: int, _flag: Tensor, lists: Any, *rest: Any) -> None:
        lr, beta1, beta2, _step, decay = rest
        self._launch(
            "multi_tensor_lion", functools.partial(_lion, (lr, beta1, beta2, decay)), lists
        )

    def create_adam(self, _id: int, *settings: Any) -> None:
        _lr, _beta1, _beta2, _eps, _decay, self._decoupled, _logs = settings

    def adam_update(self, _id: int, *args: Any) -> None:
        *settings, parameter, grad, mean, variance = args
        rule = functools.partial(_adam, (*settings, self._decoupled))
        self._update(rule, grad, parameter, mean, variance)

    def adam_update_scaled(self, _id: int, *args: Any) -> None:
        *settings, parameter, grad, mean, variance, scale = args
        self.adam_update(_id, *settings, parameter, self._scaled(grad, scale), mean, variance)

    def adam_update_scaled_copy(self, _id: int, *args: Any) -> None:
        *rest, copy = args
        self.adam_update_scaled(_id, *rest)
        self._update(lambda source, target: target.copy_(source), rest[-5], copy)

    def lion_update(self, _id: int, _step: int, *args: Any) -> None:
        *settings, parameter, grad, mean = args
        self._update(functools.partial(_lion, settings), grad, parameter, mean)

    def adam_block_numel(self) -> int:
        return _CPU_ADAM_BLOCK

    def _succeed(self, *_args: object) -> bool:
        return True

    adam_copy_supported = adam_grad_scale_supported = _succeed
    destroy_adam = create_lion = destroy_lion = _succeed

    def _launch(self, name: str, rule: Rule, lists: Any) -> None:
        """`lists` are the gradients, the parameters and each kind of state. It needs no scratch."""
        reads = [tensor for group in zip(*lists, strict=True) for tensor in group]
        writes = [tensor for tensors in lists[1:] for tensor in tensors]
        device, compute = reads[0].device.index, self._computer(rule, len(lists))
        self._gpu.events.emit(KernelLaunch(device, name, reads, writes, compute=compute))

    def _computer(self, rule: Rule, width: int) -> Callable[[Launch], None] | None:
        def compute(launch: Launch) -> None:
            for start in range(0, len(launch.reads), width):
                _apply(rule, launch.reads[start : start + width])

        return compute

    def _scaled(self, grad: Tensor, scale: float) -> Tensor:
        return grad * scale

    def _update(self, rule: Rule, *tensors: Tensor) -> None:
        _apply(rule, tensors)


class _PlannedOptimizers(_Optimizers):
    """They compute nothing, and leave unknown what they write."""

    def _computer(self, rule: Rule, width: int) -> None:
        return None

    def _scaled(self, grad: Tensor, scale: float) -> Tensor:
        return grad

    def _update(self, rule: Rule, *tensors: Tensor) -> None:
        from torchkeel.virtual_gpu.state.values import BLANK

        assert self._gpu.values
        for tensor in tensors[1:]:
            self._gpu.values.mark(tensor, BLANK)


def _apply(rule: Rule, tensors: Sequence[Tensor]) -> None:
    """The kernels compute in float32, and write all but their first tensor."""
    from torchkeel.virtual_gpu.state.values import host_view

    views = [host_view(tensor.data) for tensor in tensors]
    floats = [view.float() for view in views]
    rule(*floats)
    for view, result in zip(views[1:], floats[1:], strict=True):
        view.copy_(result)


def _adam(settings: Any, grad: Tensor, parameter: Tensor, mean: Tensor, variance: Tensor) -> None:
    step, lr, beta1, beta2, eps, decay, corrects_bias, decoupled = settings
    if decoupled:
        parameter.mul_(1 - lr * decay)
    else:
        grad = grad + decay * parameter
    mean.lerp_(grad, 1 - beta1)
    variance.lerp_(grad.square(), 1 - beta2)
    first, second = (1 - beta**step if corrects_bias else 1 for beta in (beta1, beta2))
    parameter.sub_(lr * (mean / first) / ((variance / second).sqrt() + eps))


def _lion(settings: Any, grad: Tensor, parameter: Tensor, mean: Tensor) -> None:
    lr, beta1, beta2, decay = settings
    parameter.mul_(1 - lr * decay).sub_(lr * grad.lerp(mean, beta1).sign())
    mean.lerp_(grad, 1 - beta2)


def _launch_rank(gpu: VirtualGpu, argv: list[str] | None = None) -> None:
    """The `deepspeed` command hands over to torchrun, of which a plan starts one rank.

    So it never logs in to the hosts of a hostfile.
    """
    from torch.distributed import run

    runner = sys.modules["deepspeed.launcher.runner"]
    options = runner.parse_args(argv)
    hosts = runner.fetch_hostfile(options.hostfile)
    if not hosts:  # `--include` may name any card of the real machine
        hosts = {"localhost": native.MAX_DEVICES if options.include else gpu.device_count}
    slots = runner.parse_inclusion_exclusion(hosts, options.include, options.exclude)
    nodes = options.num_nodes if options.num_nodes > 0 else len(slots)
    cards = options.num_gpus if options.num_gpus > 0 else len(next(iter(slots.values())))
    run.main(
        [
            *(f"--nnodes={nodes}", f"--nproc-per-node={cards}"),
            *["--module"] * options.module,
            *["--no-python"] * options.no_python,
            options.user_script,
            *["--local_rank=${local_rank}"] * (not options.no_local_rank),
            *options.user_args,
        ]
    )
