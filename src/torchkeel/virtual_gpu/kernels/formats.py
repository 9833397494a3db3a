"""The number formats that only some cards compute in: notes their use, or refuses it."""

import torch

from torchkeel.base.errors import refused_by_card
from torchkeel.hardware.features import format_obstacle
from torchkeel.virtual_gpu.events import Copy, Event, OperatorCall
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.state.values import dtype_name
from torchkeel.virtual_gpu.tensors import tensors_in


def check(gpu: VirtualGpu, event: Event) -> None:
    if not isinstance(event, OperatorCall):
        return
    if isinstance(event, Copy) and event.direction in ("to_device", "to_host"):
        return  # it only moves bytes
    call, used = event.call, set()
    if call.operator.family.startswith(("_scaled_mm", "_scaled_grouped_mm")):
        used = {name for name in map(dtype_name, call.inputs[:2]) if name.startswith("float8")}
    tensors = (*call.inputs, *call.targets, *tensors_in(event.results))
    if any(each.dtype is torch.float64 and is_on_card(each) for each in tensors):
        used.add("float64")
    for name in used:
        if obstacle := format_obstacle(name, gpu.profile):
            raise refused_by_card(RuntimeError(obstacle))
    gpu.findings.formats |= used
