"""Holds the memory that an evaluation would gather from the batches that a plan skips.

A tensor that has grown with each batch gets a padding: a second allocation, which makes up for
the rest. The padding lives as long as the tensor, and what is computed from it gets one too.
"""

import contextlib
from collections import Counter

import torch

from torchkeel.gpu_allocator.snapshots import ALLOCATED
from torchkeel.gpu_core import native
from torchkeel.virtual_gpu import VirtualGpu, _torch, events
from torchkeel.virtual_gpu.seam import card_device, is_on_card
from torchkeel.virtual_gpu.tensors import tensors_in

Site = int  # the identity of an allocation's stack

_MIN_PADDING_BYTES = 1 << 20


class Gathering:
    def __init__(self, gpu: VirtualGpu) -> None:
        self.bytes_to_host = 0  # the paddings' share of what was copied there
        self._gpu = gpu
        self._paddings: dict[int, torch.Tensor] = {}  # by the address of the tensor's block
        self._padded: dict[int, object] = {}  # what tells each of those blocks from a successor
        self._watch = contextlib.ExitStack()

    def held(self) -> Counter[Site]:
        """The bytes that each stack has allocated and not yet freed."""
        held: Counter[Site] = Counter()
        for site, _, _, requested in self._live_blocks():
            held[site] += requested
        return held

    def _live_blocks(self) -> list[tuple[Site, int, int, int]]:
        with self._gpu.memory.settled():
            return [
                (site, address, allocator.device, requested)
                for allocator in self._gpu.memory.allocators
                for *_, blocks in allocator.native.segments()
                for address, _, requested, state, site in blocks
                if state == ALLOCATED
            ]

    def extend(self, growth: Counter[Site], batches: int) -> None:
        """Pad a tensor of each stack by its growth over that many more batches."""
        newest = {site: (address, device) for site, address, device, _ in self._live_blocks()}
        for site in growth.keys() & newest.keys():
            self._pad(*newest[site], growth[site] * batches)

    def _pad(self, address: int, device: int, size: int) -> None:
        if size >= _MIN_PADDING_BYTES and address not in self._paddings:
            if not self._paddings:
                self._watch.enter_context(self._gpu.events.watching(self._pad_results))
            self._padded[address] = native.block_at(address)
            with _torch.without_dispatch_modes():
                where = card_device(device)
                self._paddings[address] = torch.empty(size, dtype=torch.uint8, device=where)

    def _pad_results(self, event: events.Event) -> None:
        with self._gpu.memory.settled():
            for address in list(self._paddings):
                if native.block_at(address) != self._padded[address]:
                    del self._paddings[address]
        if not self._paddings:
            self._watch.close()
        if not (self._paddings and isinstance(event, events.OperatorCall)):
            return
        call = event.call
        padded = [(each, size) for each in call.inputs if (size := self._padding_of(each))]
        if not padded:
            return
        for result in (*call.targets, *tensors_in(event.results)):
            if call.operator.family == "cat":
                size = sum(size for _, size in padded)
            else:
                size = max(size * result.nbytes // each.nbytes for each, size in padded)
            if is_on_card(result):
                self._pad(_torch.storage_address(result), event.device, size)
            else:
                self.bytes_to_host += size

    def _padding_of(self, tensor: torch.Tensor) -> int:
        """A small slice, such as one batch of all the embeddings, is the same in the real run."""
        address = _torch.storage_address(tensor) if is_on_card(tensor) else 0
        padding = self._paddings.get(address)
        if padding is None or 2 * tensor.nbytes < self._gpu.memory.requested(address):
            return 0
        return padding.nbytes
