"""The kernels through which values leave the GPU. Each unknown one that does so is a guess."""

from collections.abc import Callable
from typing import Any

import torch

from torchkeel.virtual import _torch
from torchkeel.virtual.executor import Executor
from torchkeel.virtual.memory import Memory
from torchkeel.virtual.operators import Call, find_operator
from torchkeel.virtual.values import HEALTHY_FLOAT, INVENTED, host_view, leave_unwritten

# Beyond this an unknown tensor reaches the host as zeros, which take no RAM.
_MAX_FILLED_BYTES = 8 << 20
# A loop that waits for an unknown condition to change would never end.
_MAX_GUESSED_CONDITIONS = 100_000


def kernels(executor: Executor, memory: Memory) -> dict[str, Callable[..., Any]]:
    values, findings = executor.values, executor.findings

    def read(tensor: torch.Tensor) -> torch.Tensor:
        readable = values.readable(tensor)
        if tensor.is_floating_point() and values.state(tensor) is INVENTED:
            return readable.float().nan_to_num(HEALTHY_FLOAT, HEALTHY_FLOAT, HEALTHY_FLOAT)
        return readable

    def item(tensor: torch.Tensor) -> Any:
        number = read(tensor).item()
        if values.state(tensor):
            guess = findings.guess("value", f"an unknown {_dtype(tensor)} read as {number!r:.8}")
            if isinstance(number, bool) and guess.count > _MAX_GUESSED_CONDITIONS:
                raise findings.refuse(
                    "this loop", "it waits for a condition on values that a plan doesn't compute"
                )
        return number

    def copy_(target: torch.Tensor, source: torch.Tensor, non_blocking: bool = False) -> Any:
        if source.shape != target.shape:
            source.expand(target.shape)  # raises if it can't be broadcast
        call = Call(find_operator("aten::copy_"), (target, source, non_blocking), {})
        if target.is_cuda:
            return executor.run(call)
        executor.take_scratch(call, source.device)
        if not values.state(source):
            target.copy_(host_view(source))
            return target
        shape = list(source.shape)
        findings.guess("value", f"an unknown {_dtype(source)} tensor {shape} copied to the host")
        if values.is_blank(source) and target.nbytes > _MAX_FILLED_BYTES:
            leave_unwritten(target)
        else:
            target.copy_(read(source))
        values.mark(target, INVENTED)
        return target

    def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
        memory.record_stream(_torch.storage_address(tensor), stream.stream_id)

    return {
        "aten::_local_scalar_dense": item,
        "aten::copy_": copy_,
        "aten::record_stream": record_stream,
    }


def _dtype(tensor: torch.Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")
