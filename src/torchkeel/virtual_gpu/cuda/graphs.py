"""CUDA graphs: aten/src/ATen/cuda/CUDAGraph.cpp.

During capture, tensors come from the graph's private pool, and events are kept instead of run.
A replay runs them again on the same addresses, and allocates nothing.
"""

from __future__ import annotations

import itertools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

import torch

from torchkeel.snapshots.model import DEFAULT_POOL, PoolId
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.cuda.capture import Capture
from torchkeel.virtual_gpu.events import GraphReplay
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import card_module

_own_pools = itertools.count(1)


class GraphBase:
    gpu: ClassVar[VirtualGpu]
    _capturing: ClassVar[weakref.WeakSet[GraphBase]] = weakref.WeakSet()

    _has_graph_exec = False  # PyTorch's subclass reads it
    _capture: Capture | None = None
    _pools: list[PoolId]
    _release: Callable[[], object]

    def __new__(cls, keep_graph: bool = False) -> GraphBase:
        return super().__new__(cls)

    def __init__(self, keep_graph: bool = False) -> None:
        pass

    def capture_begin(self, pool: PoolId | None = None, capture_error_mode: str = "global") -> None:
        if capture_error_mode not in ("global", "thread_local", "relaxed"):
            raise RuntimeError(
                "Unknown capture error mode. Expected `global`, `thread_local`, or `relaxed`, "
                f"got {capture_error_mode}"
            )
        if self._capture is not None:
            raise RuntimeError(
                "This CUDAGraph instance already owns a captured graph. "
                "To capture a new graph, create a new instance."
            )
        stream = card_module().current_stream()
        if not stream.stream_id:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream.")
        if _current_capture() is not None:
            raise torch.AcceleratorError("CUDA error: the stream is already being captured")
        if pool is None or pool == DEFAULT_POOL:
            pool = next(_own_pools), 0
        self._capture = Capture(self.gpu, stream.device_index, stream.stream_id, pool)
        self._capture.begin()
        self._pools = [pool]
        self._release = weakref.finalize(self, _release, self.gpu, self._capture, self._pools)
        self._capturing.add(self)

    def capture_end(self) -> None:
        GraphBase.capture_end_pre(self)

    def capture_end_pre(self) -> None:
        capture = self._capture
        if capture is None or not capture.is_open:
            raise RuntimeError("capture_end was called without a preceding capture_begin.")
        if bridge.current_stream(capture.device) != capture.stream:
            raise RuntimeError("Capture must end on the same stream it began on.")
        self._capturing.discard(self)
        capture.end()
        if capture.failed:
            GraphBase.reset(self)
            raise torch.AcceleratorError(
                "CUDA error: operation failed due to a previous error during capture"
            )
        if not capture.events:
            warnings.warn(
                "The CUDA Graph is empty. It may have been captured on the wrong device or stream.",
                stacklevel=3,
            )
        self._has_graph_exec = True

    def capture_end_post(self) -> None:
        """There is no driver's graph to destroy."""

    def instantiate(self) -> None:
        self._finished_capture("instantiate")

    def replay(self) -> None:
        capture = self._finished_capture("replay")
        capture.check_addresses()
        with (
            _torch.without_torch_function(),
            _torch.without_dispatch_modes(),
            torch.no_grad(),
            card_module().device(capture.device),
        ):
            self.gpu.events.emit(GraphReplay(capture.device, capture.events))

    def reset(self) -> None:
        if self._capture is not None:
            self._release()
        self._capturing.discard(self)
        self._capture, self._has_graph_exec = None, False

    def pool(self) -> PoolId:
        return self._finished_capture("pool").pool

    def pools(self) -> list[PoolId]:
        self._finished_capture("pools")
        return list(self._pools)

    def _retain_pool(self, pool: PoolId) -> None:
        assert self._capture is not None
        with self.gpu.memory.settled():
            allocator = self.gpu.memory.allocators[self._capture.device]
            self._pools.append(allocator.pools.acquire(pool))

    def register_generator_state(self, generator: torch.Generator) -> None:
        """A replay draws from each operator's generator itself."""

    def enable_debug_mode(self) -> None:
        """It only keeps the driver's graph."""

    @staticmethod
    def get_currently_capturing_graph() -> GraphBase:
        capture = _current_capture()
        for graph in GraphBase._capturing:
            if graph._capture is capture:
                return graph
        raise RuntimeError("The current stream is not being captured into a CUDA graph.")

    def _refuse(self, *_args: object, **_kwargs: object) -> Any:
        raise self.gpu.findings.refuse(
            "a CUDA graph's raw handle, dump or conditional node",
            "these need the CUDA driver; use only capture and replay",
        )

    raw_cuda_graph = raw_cuda_graph_exec = debug_dump = _refuse
    begin_capture_to_if_node = begin_capture_to_while_node = _refuse

    def _finished_capture(self, action: str) -> Capture:
        if self._capture is None or self._capture.is_open:
            raise RuntimeError(
                f"Called CUDAGraph::{action} without a preceding successful capture."
            )
        return self._capture


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    GraphBase.gpu = gpu
    return {
        "_CUDAGraph": GraphBase,
        "_cuda_isCurrentStreamCapturing": lambda: _current_capture() is not None,
    }


def _current_capture() -> Capture | None:
    device = bridge.current_device()
    stream = bridge.current_stream(device)
    captures = [graph._capture for graph in GraphBase._capturing]
    return next((each for each in captures if each and each.includes(device, stream)), None)


def _release(gpu: VirtualGpu, capture: Capture, pools: list[PoolId]) -> None:
    """The pool's cache stays reserved until `empty_cache`, or until memory runs short."""
    if capture.is_open:
        capture.end()
    capture.events.clear()
    gpu.memory.free_cublas_workspaces(only_on=(capture.device, capture.stream))
    for pool in pools:
        gpu.memory.allocators[capture.device].pools.release(pool)
