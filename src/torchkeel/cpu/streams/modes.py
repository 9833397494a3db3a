"""The thread-local state of PyTorch that travels with a launch."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from torchkeel.cpu import _torch

_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu")


class Modes:
    """The calling thread's grad, inference, autocast and default-device state."""

    __slots__ = ("_autocasts", "_default_device", "_grad", "_inference")

    def __init__(self) -> None:
        self._grad = torch.is_grad_enabled()
        self._inference = torch.is_inference_mode_enabled()
        self._default_device = _torch.default_device_mode()
        self._autocasts: list[tuple[str, torch.dtype, bool, bool]] = []
        if _torch.is_any_autocast_enabled():
            self._autocasts = [
                (device, torch.get_autocast_dtype(device), True, torch.is_autocast_cache_enabled())
                for device in _AUTOCAST_DEVICES
                if torch.is_autocast_enabled(device)
            ]

    def call(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Any:
        """Call `function` in that state, on a thread that is in none of these modes."""
        if not (self._inference or self._autocasts or self._default_device is not None):
            if torch.is_grad_enabled() != self._grad:
                torch.set_grad_enabled(self._grad)
            return function(*args, **kwargs)
        with contextlib.ExitStack() as modes:
            if self._inference:
                modes.enter_context(torch.inference_mode())
            torch.set_grad_enabled(self._grad)  # which inference mode has just switched off
            for arguments in self._autocasts:
                modes.enter_context(torch.autocast(*arguments))
            if self._default_device is not None:
                modes.callback(_torch.push_mode(self._default_device))
            return function(*args, **kwargs)
