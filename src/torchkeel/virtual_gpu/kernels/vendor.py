"""What the core asks of a vendor's kernels, besides the rules in the registry."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch

from torchkeel.hardware.profile import DeviceProfile
from torchkeel.virtual_gpu.execution.scratch import WorkspaceRule
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels.attention_choice import Accepts, AttentionChoice


@dataclass(frozen=True, kw_only=True)
class Vendor:
    attention: Mapping[int, Accepts]
    """For each of its fused kernels, whether that takes a request."""
    attention_order: Callable[[DeviceProfile], list[int] | None] = lambda _: None
    """The order in which they are tried, if the card changes PyTorch's at first use."""
    workspace: WorkspaceRule
    fuses_recurrence: Callable[[torch.Tensor], bool]
    """Whether one library call runs a whole recurrent layer on this input."""
    install: Callable[[VirtualGpu, AttentionChoice], None] = lambda *_: None
    """Called last, for whatever else it needs."""
    watch_for_doubts: Callable[[VirtualGpu], None] = lambda _: None
    """Makes a plan say where its figures may not hold for this vendor."""
