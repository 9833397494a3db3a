"""Takes from the allocator what a kernel needs besides its results."""

import os
import re

import torch

from torchkeel import ops
from torchkeel.gpu_core import native
from torchkeel.ops.rules.common import TORCH_RELEASE
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.events import Event, OperatorCall
from torchkeel.virtual_gpu.seam import card_device
from torchkeel.virtual_gpu.state.memory import Memory

# parseChosenWorkspaceSize, in aten/src/ATen/cuda/CublasHandlePool.cpp
_LARGE_WORKSPACE_MAJORS = (9, 10, 11, 12)
_LARGE_WORKSPACE = 32 << 20
_SMALL_WORKSPACE = (4096 * 2 + 16 * 8) << 10


class Scratch:
    def __init__(self, memory: Memory) -> None:
        self._memory = memory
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
                self.keep_workspace(event.device)
            else:
                held.append(torch.empty(self._workspace_size(), dtype=torch.uint8, device=device))

    def keep_workspace(self, device: int) -> None:
        self._memory.keep_cublas_workspace(device, self._workspace_size)

    def bindings(self) -> dict[str, object]:
        """The calls of `torch._C` that concern those workspaces."""

        def handle() -> int:
            self.keep_workspace(bridge.current_device())
            return 0

        def choose_size(size: int | None) -> None:
            self._chosen_size = size
            native.forget_memo()

        return {
            "_cuda_getCurrentBlasHandle": handle,
            "_cuda_clearCublasWorkspaces": lambda: self._memory.free_cublas_workspaces(),
            "_cuda_getCublasWorkspaceSize": self._workspace_size,
            "_cuda_setCublasWorkspaceSize": choose_size,
            "_cuda_resetCublasWorkspaceSize": lambda: choose_size(None),
        }

    def _workspace_size(self) -> int:
        if self._chosen_size is not None:
            return self._chosen_size
        chunks = re.findall(r":(\d+):(\d+)", os.environ.get("CUBLAS_WORKSPACE_CONFIG", ""))
        if chunks:
            return sum(int(kibibytes) * int(count) for kibibytes, count in chunks) << 10
        major, _ = self._memory.profile.compute_capability or (0, 0)
        return _LARGE_WORKSPACE if major in _LARGE_WORKSPACE_MAJORS else _SMALL_WORKSPACE
