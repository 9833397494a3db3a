"""Runs collectives as events, on the streams that ProcessGroupNCCL.cpp would use.

A blocking collective runs on the current stream. An asynchronous one runs on its group's own
stream, after the work that the current stream has so far, and waiting for it makes the current
stream wait. DDP's reducer waits inside C++, where we don't see it, so that wait has no event.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist

from torchkeel.base import patching
from torchkeel.virtual_gpu import _torch as _dispatch
from torchkeel.virtual_gpu.distributed import _torch
from torchkeel.virtual_gpu.distributed.twins import Exchange
from torchkeel.virtual_gpu.events import Collective
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.kernels.registration import guarded, library_for
from torchkeel.virtual_gpu.seam import card_module, is_on_card, platform
from torchkeel.virtual_gpu.tensors import tensors_in

Tensor = torch.Tensor


class _Results(list[Tensor]):
    """The value of a collective's future, which lives as long as its handle."""

    def __init__(
        self, results: Iterable[Tensor], until_wait: Iterable[Tensor], end: torch.Event | None
    ) -> None:
        super().__init__(results)
        self._until_wait, self._end = list(until_wait), end

    def wait(self) -> None:
        if self._end is not None:
            self._end.wait(card_module().current_stream(self._end.device))
        self._until_wait.clear()

    def __reduce__(self) -> tuple[Any, ...]:  # C++ finds a future's tensors by pickling its value
        return list, (list(self),)


class _Communicator:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.ranks = _torch.global_ranks(group)
        self.streams: dict[int, torch.Stream] = {}  # by device


class Communicators:
    def __init__(self, gpu: VirtualGpu) -> None:
        self._gpu = gpu
        self._by_group: dict[dist.ProcessGroup, _Communicator] = {}
        # Asynchronous collectives whose handles are alive, by the addresses of their results.
        self._running: weakref.WeakValueDictionary[int, _Results] = weakref.WeakValueDictionary()

    def install(self) -> None:
        patching.wrap("torch.distributed:Work.wait")(_wait_for_work)
        real = torch.library.get_kernel("_c10d_functional::wait_tensor", platform().dispatch_key)

        def wait_tensor(keys: Any, tensor: Tensor) -> Any:
            results = self._running.pop(_dispatch.storage_address(tensor), None)
            if results is not None:
                results.wait()
            return real.call_boxed(keys, tensor)

        library = library_for("_c10d_functional")
        library.impl("wait_tensor", guarded(wait_tensor), platform().dispatch_key, with_keyset=True)

    def run(
        self, name: str, group: dist.ProcessGroup, exchange: Exchange, arguments: dict[str, Any]
    ) -> torch.Event | None:
        """Returns the CUDA event that marks the end of an asynchronous collective."""
        assert self._gpu.values
        communicator = self._communicator(group)
        sides = [list(tensors_in(value)) for value in arguments.values()]
        device = next(tensor.device for side in sides for tensor in side if is_on_card(tensor))
        stream = current = card_module().current_stream(device)
        is_async = arguments.get("async_op", True)  # send and recv have no such option
        if is_async:
            if device.index not in communicator.streams:
                communicator.streams[device.index] = card_module().Stream(device)
            stream = communicator.streams[device.index]
            stream.wait_stream(current)
        deliver = exchange.delivery(self._gpu.values)
        collective = Collective(
            *(device.index, name.strip("_"), exchange.reads, exchange.writes),
            ranks=communicator.ranks,
            nbytes=max(sum(tensor.nbytes for tensor in side) for side in sides),
            is_async=is_async,
            stream=stream.stream_id,
            compute=lambda event: deliver(event.reads, event.writes),
        )
        self._gpu.events.emit(collective)
        return stream.record_event() if is_async else None

    def work(
        self, results: Iterable[Tensor], until_wait: Iterable[Tensor], end: torch.Event | None
    ) -> Any:
        """The handle that a collective's kernel returns."""
        value = _Results(results, until_wait, end)
        if end is not None:
            self._running.update(dict.fromkeys(map(_dispatch.storage_address, value), value))
        return _torch.finished_work(value)

    def _communicator(self, group: dist.ProcessGroup) -> _Communicator:
        if group not in self._by_group:
            self._by_group[group] = _Communicator(group)
        return self._by_group[group]


def _wait_for_work(wait: Callable[..., bool], work: dist.Work, *args: Any, **kwargs: Any) -> bool:
    finished = wait(work, *args, **kwargs)
    try:
        results = work.get_future().value()
    except RuntimeError:  # a real group's work may have no future
        return finished
    if isinstance(results, _Results):
        results.wait()
    return finished
