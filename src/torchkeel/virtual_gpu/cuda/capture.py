"""One capture into a CUDA graph: the streams that it covers, and the events that it keeps."""

from __future__ import annotations

import dataclasses

import torch

from torchkeel.gpu_core import native
from torchkeel.snapshots.model import PoolId
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.events import (
    Copy,
    Event,
    HostWait,
    Launch,
    OperatorCall,
    Record,
    StreamWait,
)
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import is_on_card
from torchkeel.virtual_gpu.tensors import map_tensors


class Capture:
    def __init__(self, gpu: VirtualGpu, device: int, stream: int, pool: PoolId) -> None:
        self.device, self.stream, self.pool = device, stream, pool
        self.events: list[Event] = []
        self.is_open = False
        self.failed = False
        self._gpu = gpu
        self._streams = {(device, stream)}
        self._markers: set[int] = set()  # a stream that waits for one of these joins the capture
        self._addresses: set[int] = set()
        self._checked_at = -1

    def begin(self) -> None:
        self._gpu.events.flush()
        with self._gpu.memory.settled():
            pools = self._gpu.memory.allocators[self.device].pools
            pools.begin(self.pool, stream=self.stream, capturing=True)
        self._gpu.events.begin_capture(self._take)
        self.is_open = True

    def end(self) -> None:
        try:
            self._gpu.events.flush()
        finally:
            self.is_open = False
            self._gpu.events.end_capture(self._take)
            with self._gpu.memory.settled():
                self._gpu.memory.allocators[self.device].pools.end(self.pool)

    def includes(self, device: int, stream: int) -> bool:
        self._gpu.events.flush()
        return (device, stream) in self._streams

    def check_addresses(self) -> None:
        """A graph keeps no tensor alive, so its inputs may have gone back to the driver."""
        if self._checked_at != native.segments_released():
            if not all(map(native.is_mapped, self._addresses)):
                raise torch.AcceleratorError(
                    "CUDA error: an illegal memory access was encountered (the CUDA graph uses a "
                    "tensor that has been freed; keep its inputs alive while you replay it)"
                )
            self._checked_at = native.segments_released()

    def _take(self, event: Event) -> bool:
        place = event.device, event.stream
        if isinstance(event, StreamWait) and event.marker in self._markers:
            self._streams.add(place)
            if event.device == self.device:
                allocator = self._gpu.memory.allocators[self.device]
                allocator.native.add_to_capture(self.stream, event.stream)
        captured = place in self._streams
        if isinstance(event, Record):
            (self._markers.add if captured else self._markers.discard)(event.marker)
        if isinstance(event, HostWait):
            self._check_wait(event)
            return False
        if captured:
            with _torch.without_torch_function(), _torch.without_dispatch_modes():
                self.events.append(self._without_ownership(event))
        return captured

    def _check_wait(self, wait: HostWait) -> None:
        waits_for_capture = {
            "device": wait.device == self.device,
            "stream": (wait.device, wait.stream) in self._streams,
            "marker": wait.marker in self._markers,
        }
        if waits_for_capture[wait.waits_for]:
            self.failed = True
            raise torch.AcceleratorError(
                "CUDA error: operation not permitted when stream is capturing (the host can't wait "
                "for the GPU, as `.item()`, `nonzero`, `synchronize` and blocking copies do)"
            )

    def _without_ownership(self, event: Event) -> Event:
        if isinstance(event, Copy) and event.direction in ("to_device", "to_host"):
            if not event.pinned:
                raise RuntimeError(
                    "Cannot copy between CPU and CUDA tensors during CUDA graph capture unless "
                    "the CPU tensor is pinned."
                )
            call = event.call.with_tensors(
                lambda t: self._borrow(t) if is_on_card(t) else t.detach()
            )
            return dataclasses.replace(event, call=call)
        if isinstance(event, OperatorCall):
            call = event.call.with_tensors(self._borrow)
            results = map_tensors(self._borrow, event.results)
            return dataclasses.replace(event, call=call, results=results, has_values=False)
        if isinstance(event, Launch):
            reads, writes = map_tensors(self._borrow, (list(event.reads), list(event.writes)))
            return dataclasses.replace(event, reads=reads, writes=writes)
        return event

    def _borrow(self, tensor: torch.Tensor) -> torch.Tensor:
        if not is_on_card(tensor):  # a kernel takes a host scalar by value
            return tensor.detach().clone()
        if tensor.numel() and native.is_mapped(address := _torch.storage_address(tensor)):
            self._addresses.add(address)  # unless it lies outside the allocator
        return torch.ops.torchkeel_virtual.borrow.default(tensor)  # type: ignore[no-any-return]
