"""Streams and events. They order only the clock, since values are ready when a call returns."""

from __future__ import annotations

import time
from typing import Any, ClassVar

import torch

from torchkeel.virtual_gpu.bridge.native import DEVICE_TYPES, bridge
from torchkeel.virtual_gpu.events import EventStream, HostWait
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import card_module, platform

_TYPE = DEVICE_TYPES[platform().device_type]
_LAST_LOW_PRIORITY_ID = 32  # the bridge's two pools have 32 streams each


class StreamBase(torch.Stream):
    events: ClassVar[EventStream]

    def __new__(cls, priority: int = 0, stream_ptr: int | None = None, **ids: int) -> StreamBase:
        if stream_ptr is not None:
            device = bridge.current_device()
            ids = {"stream_id": stream_ptr, "device_index": device, "device_type": _TYPE}
        arguments: dict[str, Any] = ids or {"device": platform().device_type, "priority": priority}
        return super().__new__(cls, **arguments)

    def synchronize(self) -> None:
        super().synchronize()
        self.events.flush()

    @property
    def cuda_stream(self) -> int:
        return self.stream_id

    sycl_queue = cuda_stream

    @property
    def priority(self) -> int:
        return -1 if self.stream_id > _LAST_LOW_PRIORITY_ID else 0

    @staticmethod
    def priority_range() -> tuple[int, int]:
        return 0, -1


class EventBase(torch.Event):
    """It keeps its own time, since `torch.Event.elapsed_time` refuses a subclass."""

    gpu: ClassVar[VirtualGpu]
    _timed: bool
    _recorded_at: float | None = None

    def __new__(cls, enable_timing: bool = False, **_flags: bool) -> EventBase:
        arguments: dict[str, Any] = {"device": platform().device_type}
        event = super().__new__(cls, **arguments)
        event._timed = enable_timing
        return event

    def record(self, stream: torch.Stream | None = None) -> None:
        super().record(stream)
        self._recorded_at = time.perf_counter()

    def synchronize(self) -> None:
        super().synchronize()
        self.gpu.events.flush()

    def elapsed_time(self, other: Any) -> float:
        if not (self._timed and other._timed):
            raise ValueError("Both events must be created with argument 'enable_timing=True'.")
        if self._recorded_at is None or other._recorded_at is None:
            raise ValueError("Both events must be recorded before calculating elapsed time.")
        if self.gpu.clock:
            return 1000 * self.gpu.clock.seconds_between(self.event_id, other.event_id)
        return 1000 * float(other._recorded_at - self._recorded_at)

    @property
    def cuda_event(self) -> int:
        return self.event_id

    sycl_event = cuda_event


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    StreamBase.events, EventBase.gpu = gpu.events, gpu
    debug_mode = [0]

    def set_stream(stream_id: int, device_index: int, device_type: int) -> None:
        card_module().set_device(device_index)
        bridge.set_stream(device_index, stream_id)

    def checked(device: int) -> int:
        if device >= gpu.device_count:
            raise torch.AcceleratorError(f"{platform().dispatch_key} error: invalid device ordinal")
        return bridge.current_device() if device < 0 else device

    def current_stream(device: int) -> int:
        return bridge.current_stream(checked(device))  # type: ignore[no-any-return]

    return {
        "_CudaStreamBase": StreamBase,
        "_CudaEventBase": EventBase,
        "_cuda_setStream": set_stream,
        "_cuda_getCurrentRawStream": current_stream,
        "_cuda_getCurrentStream": lambda device: (current_stream(device), checked(device), _TYPE),
        "_cuda_getDefaultStream": lambda device: (0, checked(device), _TYPE),
        "_cuda_getStreamFromExternal": lambda pointer, device: (pointer, checked(device), _TYPE),
        "_cuda_synchronize": lambda: gpu.events.emit(HostWait(bridge.current_device(), "device")),
        "_cuda_sleep": lambda cycles: None,
        "_cuda_ipc_collect": lambda: None,
        "_cuda_get_sync_debug_mode": lambda: debug_mode[0],
        "_cuda_set_sync_debug_mode": lambda mode: debug_mode.__setitem__(0, mode),
    }
