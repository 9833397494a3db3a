"""Takes from the allocator what a kernel needs besides its results."""

import os
import re
from collections.abc import Callable

import torch

from torchkeel import ops
from torchkeel.gpu_core import native
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.ops.rules.common import TORCH_RELEASE
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.events import Event, OperatorCall
from torchkeel.virtual_gpu.operators import Call
from torchkeel.virtual_gpu.seam import card_device
from torchkeel.virtual_gpu.state.memory import Memory

WorkspaceRule = Callable[[DeviceProfile, Call | None], tuple[str, int]]
"""The BLAS library that serves a call, or a request for its handle, and the bytes that it keeps."""


def configured_workspace(variable: str, default: int) -> int:
    chunks = re.findall(r":(\d+):(\d+)", os.environ.get(variable, ""))
    return (
        sum(int(kibibytes) * int(count) for kibibytes, count in chunks) << 10 if chunks else default
    )


class Scratch:
    def __init__(self, memory: Memory, workspace: WorkspaceRule) -> None:
        self._memory, self._workspace_rule = memory, workspace
        self._chosen_size: int | None = None
        self._keeps_workspaces = (
            TORCH_RELEASE < (2, 15) or os.environ.get("TORCH_CUBLAS_WORKSPACE_CACHE") == "1"
        )

    def on_issue(self, event: Event) -> None:
        """Allocate an operator's scratch memory, and free it again."""
        if not isinstance(event, OperatorCall) or event.call.operator.entry.scratch.rule is None:
            return
        device, held = card_device(event.device), []
        for need in event.call.apply(event.call.operator.entry.scratch.needs):
            if need is not ops.CUBLAS_WORKSPACE:
                held.append(torch.empty(need, dtype=torch.uint8, device=device))
            elif self._keeps_workspaces:
                self._memory.keep_blas_workspace(event.device, *self._workspace(event.call))
            else:
                _, size = self._workspace(event.call)
                held.append(torch.empty(size, dtype=torch.uint8, device=device))

    def bindings(self) -> dict[str, object]:
        """The calls of `torch._C` that concern those workspaces."""

        def handle() -> int:
            self._memory.keep_blas_workspace(bridge.current_device(), *self._workspace(None))
            return 0

        def choose_size(size: int | None) -> None:
            self._chosen_size = size
            native.forget_memo()

        return {
            "_cuda_getCurrentBlasHandle": handle,
            "_cuda_clearCublasWorkspaces": lambda: self._memory.free_cublas_workspaces(),
            "_cuda_getCublasWorkspaceSize": lambda: self._workspace(None)[1],
            "_cuda_setCublasWorkspaceSize": choose_size,
            "_cuda_resetCublasWorkspaceSize": lambda: choose_size(None),
        }

    def _workspace(self, call: Call | None) -> tuple[str, int]:
        library, size = self._workspace_rule(self._memory.profile, call)
        return library, size if self._chosen_size is None else self._chosen_size
