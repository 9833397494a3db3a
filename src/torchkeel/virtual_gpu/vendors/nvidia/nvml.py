"""NVML for the virtual cards, loaded when the program asks ctypes for the real one.

What is missing here fails as it does with an older driver, which monitoring tools expect.
"""

import ctypes
import functools
import os
from collections.abc import Callable
from typing import Any

from torchkeel.base import patching
from torchkeel.virtual_gpu.bridge import native
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.vendors.nvidia import shared_library
from torchkeel.virtual_gpu.vendors.nvidia.shared_library import put, put_words, succeed

_NAME = "libnvidia-ml.so.1"
_DRIVER_VERSION = "580.65.06"  # the first for CUDA 13.0
_INVALID_ARGUMENT, _NOT_SUPPORTED, _NOT_FOUND, _INSUFFICIENT_SIZE = 2, 3, 6, 7
_P2P_OK, _P2P_NOT_SUPPORTED = 0, 5
# Nothing is measured, so these read as on an idle card.
_READINGS = {
    "nvmlDeviceGetUtilizationRates": (0, (0, 0)),  # which argument is the result, and its fields
    "nvmlDeviceGetTemperature": (1, (35,)),
    "nvmlDeviceGetPowerUsage": (0, (60_000,)),
    "nvmlDeviceGetClockInfo": (1, (1400,)),
}


def install(gpu: VirtualGpu) -> None:
    @patching.wrap("ctypes:CDLL.__init__")
    def open_library(original: Any, library: object, name: Any, *args: Any, **kwargs: Any) -> None:
        if name in (_NAME, _NAME.removesuffix(".1")):
            name = _load(gpu)
        original(library, name, *args, **kwargs)


@functools.cache
def _load(gpu: VirtualGpu) -> str:
    shared_library.load(_NAME, _Nvml(gpu).functions())
    return _NAME


class _Nvml:
    """A card's handle is its index plus 1."""

    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu

    def functions(self) -> shared_library.Functions:
        gpu = self._gpu
        no_processes = dict.fromkeys(
            (f"nvmlDeviceGet{kind}RunningProcesses_v3" for kind in ("Compute", "Graphics")),
            lambda _, count, *__: put(count, 0),
        )
        return {
            **dict.fromkeys(("nvmlInit", "nvmlInit_v2", "nvmlInitWithFlags"), succeed),
            **{name: self._reading(*reading) for name, reading in _READINGS.items()},
            **no_processes,
            "nvmlShutdown": succeed,
            "nvmlSystemGetDriverVersion": lambda out, size, *_: _text(out, size, _DRIVER_VERSION),
            "nvmlSystemGetCudaDriverVersion": lambda out, *_: put(
                out, native.cuda_version_number()
            ),
            "nvmlDeviceGetCount_v2": lambda out, *_: put(out, gpu.device_count),
            "nvmlDeviceGetHandleByIndex_v2": self._handle_by_index,
            "nvmlDeviceGetHandleByUUID": self._handle_by_uuid,
            "nvmlDeviceGetIndex": lambda card, out, *_: put(out, card - 1),
            "nvmlDeviceGetName": lambda _, out, size, *__: _text(out, size, gpu.profile.product),
            "nvmlDeviceGetUUID": lambda card, out, size, *_: _text(out, size, self._uuid(card - 1)),
            "nvmlDeviceGetCudaComputeCapability": self._capability,
            "nvmlDeviceGetMemoryInfo": lambda card, out, *_: put_words(out, *self._memory(card)),
            "nvmlDeviceGetMemoryInfo_v2": self._memory_v2,
            "nvmlDeviceGetPowerManagementLimit": self._power_limit,
            "nvmlDeviceGetEnforcedPowerLimit": self._power_limit,
            "nvmlDeviceGetP2PStatus": self._peer_status,
        }

    def _handle_by_index(self, index: int, out: int, *_: int) -> int:
        """A program that was given cards 2 and 3 asks NVML for them by those numbers."""
        index, visible = ctypes.c_uint(index).value, os.environ.get("CUDA_VISIBLE_DEVICES", "")
        if str(index) in (listed := visible.replace(" ", "").split(",")):
            index = listed.index(str(index)) % self._gpu.device_count
        return put_words(out, index + 1) if index < self._gpu.device_count else _INVALID_ARGUMENT

    def _handle_by_uuid(self, text: int, out: int, *_: int) -> int:
        known, wanted = list(map(self._uuid, range(self._gpu.device_count))), ctypes.string_at(text)
        if wanted.decode() not in known:
            return _NOT_FOUND
        return put_words(out, known.index(wanted.decode()) + 1)

    def _uuid(self, index: int) -> str:
        import torch

        return f"GPU-{torch.cuda.get_device_properties(index).uuid}"

    def _capability(self, _card: int, major: int, minor: int, *_: int) -> None:
        for out, value in zip((major, minor), self._gpu.profile.compute_capability or ()):  # noqa: B905
            put(out, value)

    def _memory(self, card: int) -> tuple[int, int, int]:
        """Total, free and used."""
        total = self._gpu.profile.total_memory
        with self._gpu.memory.settled():
            allocator = self._gpu.memory.allocators[card - 1]
            free = max(0, min(allocator.native.available, total - allocator.reserved.current))
        return total, free, total - free

    def _memory_v2(self, card: int, out: int, *_: int) -> None:
        total, free, used = self._memory(card)
        put_words(out + 8, total, 0, free, used)  # after the structure's version

    def _power_limit(self, _card: int, out: int, *_: int) -> int:
        watts = self._gpu.profile.power_watts
        return put(out, int(1000 * watts)) if watts else _NOT_SUPPORTED

    def _peer_status(self, _first: int, _second: int, _kind: int, out: int, *_: int) -> None:
        put(out, _P2P_OK if self._gpu.profile.nvlink_gb_per_second else _P2P_NOT_SUPPORTED)

    def _reading(self, position: int, values: tuple[int, ...]) -> Callable[..., None]:
        def read(_card: int, *arguments: int) -> None:
            self._gpu.findings.guess("value", "NVML's sensors read as those of an idle card")
            put(arguments[position], *values)

        return read


def _text(out: int, size: int, text: str) -> int | None:
    data = text.encode() + b"\0"
    if len(data) > ctypes.c_uint(size).value:
        return _INSUFFICIENT_SIZE
    ctypes.memmove(out, data, len(data))
    return None
