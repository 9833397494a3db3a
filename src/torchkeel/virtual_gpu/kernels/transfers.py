"""The kernels through which values leave the GPU. Each unknown one that does so is a guess."""

from collections.abc import Callable
from typing import Any

import torch

from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.events import Copy, HostWait
from torchkeel.virtual_gpu.execution.executor import Executor
from torchkeel.virtual_gpu.operators import Call, find_operator
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.memory import Memory
from torchkeel.virtual_gpu.state.values import dtype_name

# A loop that waits for an unknown condition to change would never end.
_MAX_GUESSED_CONDITIONS = 100_000


def kernels(executor: Executor, memory: Memory) -> dict[str, Callable[..., Any]]:
    values, findings, events = executor.values, executor.findings, executor.events

    def item(tensor: torch.Tensor) -> Any:
        events.emit(HostWait(tensor.device.index, "stream"))
        number = values.for_host(tensor).item()
        if values.state(tensor):
            guess = findings.guess(
                "value", f"an unknown {dtype_name(tensor)} read as {number!r:.8}"
            )
            if isinstance(number, bool) and guess.count > _MAX_GUESSED_CONDITIONS:
                raise findings.refuse(
                    "this loop", "it waits for a condition on values that a plan doesn't compute"
                )
        return number

    def copy_(target: torch.Tensor, source: Any, non_blocking: bool = False) -> Any:
        if not isinstance(source, torch.Tensor):  # a number that C++ had wrapped in one
            source = torch.tensor(source, dtype=torch.result_type(target, source), device="cpu")
        if source.shape != target.shape:
            source.expand(target.shape)  # raises if it can't be broadcast
        call = Call(find_operator("aten::copy_"), (target, source, non_blocking), {})
        device = (target if is_on_card(target) else source).device.index
        if is_on_card(target):
            executor.run(call)
        else:
            events.emit(Copy(device, call, None))
        if is_on_card(target) != is_on_card(source) and not non_blocking and target.numel():
            events.emit(HostWait(device, "stream"))
        return target

    def record_stream(tensor: torch.Tensor, stream: torch.Stream) -> None:
        memory.record_stream(_torch.storage_address(tensor), stream.stream_id)

    return {
        "aten::_local_scalar_dense": item,
        "aten::copy_": copy_,
        "aten::record_stream": record_stream,
    }
