"""`rendezvous`, and the handle that it returns."""

import ctypes
import functools
import math
import operator
import weakref
from collections.abc import Callable, Sequence

import torch

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.symmetric_memory import _torch, compiled
from torchkeel.symmetric_memory.compiled import native
from torchkeel.symmetric_memory.peers import Group, Peers, peers_of, resolve
from torchkeel.symmetric_memory.segments import Mapping, Segment
from torchkeel.symmetric_memory.tensors import describe, segment_of
from torchkeel.symmetric_memory.windows import Window, find_window, open_window

_SIGNAL_BYTES = 4


class SymmetricMemory:
    """One buffer on every rank of a group. It and its tensors keep the memory alive.

    A signal is a 32-bit word at index `world_size * channel + sender` of the receiver's pad, as in
    PyTorch. What a rank wrote before a signal or barrier, its peer sees after it. A `timeout_ms` of
    0 waits for as long as the peer lives.
    """

    device = torch.device("cpu")
    offset = 0
    multicast_ptr = 0

    def __init__(self, peers: Peers, segment: Segment, window: Window) -> None:
        self._peers, self._pads = peers, window.pads
        self._buffers = [window.remote.get(rank, segment) for rank in range(peers.size)]
        self._tables = [
            (ctypes.c_void_p * peers.size)(*pointers)
            for pointers in (self.buffer_ptrs, self.signal_pad_ptrs)
        ]

    def __repr__(self) -> str:
        return f"<SymmetricMemory: {self.buffer_size} bytes, rank {self.rank} of {self.world_size}>"

    @property
    def rank(self) -> int:
        return self._peers.rank

    @property
    def world_size(self) -> int:
        return self._peers.size

    @property
    def buffer_size(self) -> int:
        return self._buffers[0].size

    @property
    def signal_pad_size(self) -> int:
        return self._pads[0].size

    @property
    def buffer_ptrs(self) -> list[int]:
        return [buffer.address for buffer in self._buffers]

    @property
    def signal_pad_ptrs(self) -> list[int]:
        return [pad.address for pad in self._pads]

    @property
    def buffer_ptrs_dev(self) -> int:
        """The address of a C array of `buffer_ptrs`, for a kernel."""
        return ctypes.addressof(self._tables[0])

    @property
    def signal_pad_ptrs_dev(self) -> int:
        return ctypes.addressof(self._tables[1])

    def get_buffer(
        self, rank: int, sizes: Sequence[int], dtype: torch.dtype, storage_offset: int = 0
    ) -> torch.Tensor:
        """A tensor over that rank's buffer, `storage_offset` elements from its start."""
        return _view(self._buffers[self._checked(rank)], "buffer", sizes, dtype, storage_offset)

    def get_remote_tensor(
        self, peer: int, sizes: Sequence[int], dtype: torch.dtype
    ) -> torch.Tensor:
        return self.get_buffer(peer, sizes, dtype)

    def get_signal_pad(
        self,
        rank: int,
        sizes: Sequence[int] = (),
        dtype: torch.dtype | None = None,
        storage_offset: int = 0,
    ) -> torch.Tensor:
        """By default all of it, as uint32. Leave zeros behind wherever signals are used."""
        dtype = torch.uint32 if dtype is None else dtype
        sizes = sizes or [self.signal_pad_size // dtype.itemsize]
        return _view(self._pads[self._checked(rank)], "signal pad", sizes, dtype, storage_offset)

    def barrier(self, channel: int = 0, timeout_ms: int = 0) -> None:
        """Wait until every rank has come here. Threads that do so at once need a channel each."""
        self._prepare(channel, timeout_ms)
        others = [rank for rank in range(self.world_size) if rank != self.rank]

        def absent() -> list[int]:
            return [r for r in others if not native.load(self._word(self.rank, r, channel))]

        try:
            for peer in others:
                self._flip("barrier", peer, channel, timeout_ms, send=True)
            while others:
                self._flip("barrier", others[-1], channel, timeout_ms, send=False, absent=absent)
                others.pop()
        except BaseException as error:  # our signals can't be taken back
            self._peers.give_up(error)
            raise

    def put_signal(self, dst_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        """Signal a rank, once it has taken our last signal on this channel."""
        self._prepare(channel, timeout_ms)
        self._flip("put_signal", self._checked(dst_rank), channel, timeout_ms, send=True)

    def wait_signal(self, src_rank: int, channel: int = 0, timeout_ms: int = 0) -> None:
        """Wait for a rank's signal, and take it."""
        self._prepare(channel, timeout_ms)
        self._flip("wait_signal", self._checked(src_rank), channel, timeout_ms, send=False)

    @staticmethod
    def has_multicast_support(device_type: object, device_idx: int) -> bool:
        return False

    @staticmethod
    def memset32(input: torch.Tensor, offset: int, val: int, count: int = 1) -> torch.Tensor:
        """Set `count` elements of a flat uint32 tensor."""
        _require_words(input, offset, val, count)
        input[offset : offset + count].fill_(val)
        return input

    @staticmethod
    def stream_write_value32(input: torch.Tensor, offset: int, val: int) -> torch.Tensor:
        """Set one element of a flat uint32 tensor, after all of this thread's earlier writes."""
        _require_words(input, offset, val, 1)
        native.store(input.data_ptr() + offset * _SIGNAL_BYTES, val)
        return input

    def _checked(self, rank: int) -> int:
        if not 0 <= operator.index(rank) < self.world_size:
            raise UsageError(f"this group has ranks 0 to {self.world_size - 1}, and no rank {rank}")
        return operator.index(rank)

    def _prepare(self, channel: int, timeout_ms: int) -> None:
        self._peers.require_usable()
        channels = self.signal_pad_size // (_SIGNAL_BYTES * self.world_size)
        if not 0 <= operator.index(channel) < channels:
            raise UsageError(
                f"there is no channel {channel}: the signal pad has room for {channels}; "
                "set_signal_pad_size makes more"
            )
        if not timeout_ms >= 0:
            raise UsageError(f"timeout_ms must be 0, for no limit, or more; not {timeout_ms}")

    def _word(self, receiver: int, sender: int, channel: int) -> int:
        index = self.world_size * operator.index(channel) + sender
        return self._pads[receiver].address + index * _SIGNAL_BYTES

    def _flip(
        self,
        purpose: str,
        peer: int,
        channel: int,
        timeout_ms: int,
        *,
        send: bool,
        absent: Callable[[], list[int]] | None = None,
    ) -> None:
        receiver, sender = (peer, self.rank) if send else (self.rank, peer)
        word, before = self._word(receiver, sender, channel), 0 if send else 1
        attempt = functools.partial(self._peers.board.flip, receiver, word, before, 1 - before)
        if not attempt():
            self._peers.wait(
                attempt,
                lambda: [] if native.load(word) == before else (absent and absent()) or [peer],
                f"{purpose} on channel {channel}",
                timeout_ms / 1000 or math.inf,
            )


def rendezvous(tensor: torch.Tensor, group: Group) -> SymmetricMemory:
    """Share a tensor from `empty` with the group. Collective, the first time for each pair."""
    if not tensor.is_cpu:
        pytorchs: SymmetricMemory = _torch.pytorch_module().rendezvous(tensor, resolve(group))
        return pytorchs
    compiled.require()
    peers = peers_of(resolve(group))
    if not peers.local:
        raise UnsupportedError(
            "this group's ranks can't share memory, since they aren't one user's processes in one "
            "host and container; make a group for each host, or use all_reduce, which falls back"
        )
    segment = segment_of(tensor)
    if segment is None or (window := find_window(segment, peers)) is None:
        with peers.collective():
            segment, window = open_window(tensor, peers)
    handle: SymmetricMemory | None = window.handle() if window.handle else None
    if handle is None:
        handle = SymmetricMemory(peers, segment, window)
        window.handle = weakref.ref(handle)
    return handle


def _view(
    memory: Mapping, name: str, sizes: Sequence[int], dtype: torch.dtype, offset: int
) -> torch.Tensor:
    shape = [operator.index(size) for size in sizes]
    if min(operator.index(offset), *shape, 0) < 0:
        raise UsageError(f"sizes and offsets can't be negative: {shape}, {offset}")
    if (end := (offset + math.prod(shape)) * dtype.itemsize) > memory.size:
        raise UsageError(f"that takes {end} bytes, and the {name} has only {memory.size}")
    return memory.tensor(shape, dtype, offset)


def _require_words(tensor: torch.Tensor, offset: int, value: int, count: int) -> None:
    flat = tensor.is_cpu and tensor.dim() == 1 and tensor.is_contiguous()
    if not flat or tensor.dtype != torch.uint32:
        raise UsageError(f"expected a flat, contiguous uint32 CPU tensor, not {describe(tensor)}")
    if offset < 0 or count < 1 or offset + count > len(tensor):
        raise UsageError(f"{count} elements from {offset} on don't lie in {describe(tensor)}")
    if not 0 <= value < 1 << 32:
        raise UsageError(f"{value} doesn't fit in a uint32")
