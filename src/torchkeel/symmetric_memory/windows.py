"""A window is what a rendezvous opens: the peers' copies of one buffer, and the signal pads."""

import dataclasses
import weakref
from typing import Any

import torch

from torchkeel.base.errors import UsageError
from torchkeel.symmetric_memory import _torch, topics
from torchkeel.symmetric_memory.peers import Peers
from torchkeel.symmetric_memory.segments import Mapping, Segment
from torchkeel.symmetric_memory.tensors import describe, segment_of


@dataclasses.dataclass
class Window:
    """It ends with our own buffer or with the group, so it holds neither of them."""

    number: int  # the same on every rank
    addresses: list[int]
    remote: dict[int, Mapping]
    pads: list[Mapping]  # a buffer that is in two groups has a pad for each
    handle: weakref.ref[Any] | None = None


_windows: weakref.WeakKeyDictionary[Segment, weakref.WeakKeyDictionary[Peers, Window]]
_windows = weakref.WeakKeyDictionary()


def find_window(segment: Segment, peers: Peers) -> Window | None:
    windows = _windows.get(segment)
    return None if windows is None else windows.get(peers)


def open_window(tensor: torch.Tensor, peers: Peers) -> tuple[Segment, Window]:
    """Part of a collective call, unless this buffer's window is open already."""
    segment = segment_of(tensor)
    if segment is None:
        peers.meet("rendezvous of a tensor that isn't in symmetric memory")
        advice = "this tensor isn't in symmetric memory; allocate it with symmetric_memory.empty"
        raise peers.on_every_rank(UsageError(advice))
    if window := find_window(segment, peers):
        return segment, window

    pad_size = _torch.get_signal_pad_size()
    topic = topics.shorten(
        f"rendezvous of {describe(tensor)} (buffer: {segment.size} bytes, signal pad: {pad_size})"
    )
    peers.meet(topic)
    pads = peers.allocate(pad_size)
    buffers = peers.share(segment, segment.size)
    peers.meet(topic)  # it succeeds on all ranks or on none
    peers.rendezvous_count += 1
    window = Window(
        number=peers.rendezvous_count,
        addresses=[buffer.address for buffer in buffers],
        remote={rank: buffer for rank, buffer in enumerate(buffers) if rank != peers.rank},
        pads=pads,
    )
    _windows.setdefault(segment, weakref.WeakKeyDictionary())[peers] = window
    return segment, window
