"""Whose card this process has. Code that would say "cuda" or `is_cuda` asks here instead.

The bridge takes over one device type for good, so a process keeps its platform, whichever of that
vendor's cards it becomes.
"""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

from torchkeel.hardware.platforms import NVIDIA, Platform

if TYPE_CHECKING:
    import torch

_platform = NVIDIA
_flag = "is_cuda"


def choose(chosen: Platform) -> None:
    global _platform, _flag
    _platform, _flag = chosen, f"is_{chosen.device_type}"


def platform() -> Platform:
    return _platform


def is_on_card(value: object) -> bool:
    """Whether it is a tensor on the virtual GPU."""
    return getattr(value, _flag, False) is True


def card_device(index: int) -> torch.device:
    import torch

    return torch.device(_platform.device_type, index)


def card_module() -> Any:
    """`torch.cuda` or `torch.xpu`."""
    return sys.modules[f"torch.{_platform.device_type}"]
