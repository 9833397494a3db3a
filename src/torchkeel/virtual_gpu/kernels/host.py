"""Leaves large weights unwritten on the host in a plan, so that a model takes no RAM there.

So are large results of invented values: see bridge/host_writes.cpp. A data set that the program
computes, and may save, keeps its real values.
"""

from types import FrameType

import torch

from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.seam import platform
from torchkeel.virtual_gpu.state.findings import Findings
from torchkeel.virtual_gpu.state.stacks import program_frames
from torchkeel.virtual_gpu.state.values import BLANK, SMALL_BYTES, Values, leave_unwritten

_HANDLE_WEIGHTS = {"__init__", "reset_parameters", "_init_weights", "_apply", "load_state_dict"}
# Adapters add the Python modules that load weights on threads whose stacks show no `nn.Module`.
weight_loaders: set[str] = set()


def install(library: torch.library.Library, values: Values, findings: Findings) -> None:
    def skip_host_write(target: torch.Tensor, source: torch.Tensor | None) -> bool:
        with _torch.without_torch_function(), _torch.without_dispatch_modes():
            was_invented = values.state(target) is not None
            stays_invented = was_invented if source is None else values.state(source) is not None
            if not stays_invented and not any(map(_handles_weights, program_frames())):
                return False
            if not was_invented:
                if not stays_invented:
                    findings.guess("weights", "large weights on the host were left as zeros")
                leave_unwritten(target)
                values.mark(target, BLANK)
            return True

    def skips_sampling(tensor: torch.Tensor) -> bool:
        large = tensor.is_cpu and tensor.nbytes > SMALL_BYTES
        return large and skip_host_write(tensor, None)

    # It draws until every element is in range, which zeros may never be.
    _torch.guard_truncated_normal(skips_sampling)
    library.impl("skip_host_write", skip_host_write, platform().dispatch_key)
    bridge.skip_large_host_writes()


def _handles_weights(frame: FrameType) -> bool:
    if frame.f_code.co_name in _HANDLE_WEIGHTS:
        return isinstance(frame.f_locals.get("self"), torch.nn.Module)
    return frame.f_globals.get("__name__") in weight_loaders
