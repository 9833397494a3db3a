"""The all-reduce.

A tensor goes through in pieces. Of each piece, every rank reduces one share from all the inputs,
and then collects all the shares. Each element is computed once, so all ranks get the same bits.
"""

import functools
from typing import NamedTuple

import torch
import torch.distributed as dist

from torchkeel.base.errors import UsageError
from torchkeel.ops import OperatorEntry
from torchkeel.symmetric_memory import _torch, backend, topics
from torchkeel.symmetric_memory.compiled import native
from torchkeel.symmetric_memory.peers import Peers, peers_of
from torchkeel.symmetric_memory.staging import must_stage
from torchkeel.symmetric_memory.tensors import dtype_name
from torchkeel.symmetric_memory.windows import open_window

PIECE_BYTES = 1 << 20  # it is still in the cache when the peers read it
_CACHE_LINE = 64

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_ON_INTEGERS = ("sum", "product", "min", "max")
# What is asked for, and the reduction of real numbers that does it.
_METHODS: dict[tuple[torch.dtype, str], tuple[torch.dtype, str]] = {
    **{(t, op): (t, op) for t in _FLOATS + _INTEGERS for op in _ON_INTEGERS},
    **{(t, "avg"): (t, "avg") for t in _FLOATS},
    **{(torch.bool, op): (torch.uint8, "max") for op in ("sum", "max")},
    **{(torch.bool, op): (torch.uint8, "min") for op in ("product", "min")},
    **{
        (t, op): (t.to_real(), op)
        for t in (torch.complex64, torch.complex128)
        for op in ("sum", "avg")
    },
}


class _Call(NamedTuple):
    topic: str
    dtype: torch.dtype | None  # None if there is no such reduction
    dtype_name: str = ""
    operation: str = ""


def all_reduce(
    entry: OperatorEntry,
    tensor: torch.Tensor,
    operation: str,
    group_name: str,
    out: torch.Tensor | None,
) -> torch.Tensor:
    """The kernel of every such operator. `out` may be `tensor`, or None for a new one."""
    group = _torch.group_named(group_name)
    peers = peers_of(group)
    call = _call(tensor.dtype, tensor.shape, operation)
    with peers.collective():
        if call.dtype is None:
            raise _refusal(peers, group, call)
        if out is not None and out.is_contiguous():
            result = out
        else:
            result = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if peers.size == 1:
            result.detach().copy_(tensor.detach())
        elif peers.local:
            _reduce_in_shared_memory(peers, entry, tensor, call, result)
        else:
            peers.meet_through(group, call.topic)
            if result.numel():
                flat = result.detach().copy_(tensor.detach()).view(-1).view(call.dtype)
                backend.all_reduce(group, flat, call.operation)
    if out is None or out is result:
        return result
    out.detach().copy_(result)
    return out


@functools.lru_cache(maxsize=1024)
def _call(dtype: torch.dtype, shape: torch.Size, operation: str) -> _Call:
    topic = topics.shorten(f"all_reduce({operation}) of {dtype_name(dtype)}{list(shape)}")
    if (dtype, operation) not in _METHODS:
        return _Call(topic, None)
    real, operation = _METHODS[dtype, operation]
    return _Call(topic, real, dtype_name(real), operation)


def _refusal(peers: Peers, group: dist.ProcessGroup, call: _Call) -> UsageError:
    """Comes after a meeting, or ranks whose own call was sound would be left waiting."""
    if peers.local:
        peers.meet(call.topic)
    else:
        peers.meet_through(group, call.topic)
    return peers.on_every_rank(
        UsageError(
            f"there is no {call.topic}. There are sum, product, min and max of floats, integers "
            "and bools; avg of floats; and sum and avg of complex numbers"
        )
    )


def _reduce_in_shared_memory(
    peers: Peers, entry: OperatorEntry, tensor: torch.Tensor, call: _Call, out: torch.Tensor
) -> None:
    topic, size = call.topic, tensor.nbytes
    # Each rank's workspace is a piece of staged input, followed by its share of the result.
    if "all_reduce" not in peers.workspaces:
        peers.meet(topic)
        peers.workspaces["all_reduce"] = peers.allocate(PIECE_BYTES + _share(PIECE_BYTES, peers))
    sources = [workspace.address for workspace in peers.workspaces["all_reduce"]]
    shares = [address + PIECE_BYTES for address in sources]

    staging = must_stage(entry, "input", tensor)
    tensor = tensor.contiguous()
    own, target, offset = tensor.data_ptr(), out.data_ptr(), 0
    if not staging:
        segment, window = open_window(tensor, peers)
        sources, offset = window.addresses, own - segment.address if size else 0
        topic = f"{topic} at byte {offset} of symmetric buffer {window.number}"

    for done in range(0, size or 1, PIECE_BYTES):
        length = min(PIECE_BYTES, size - done)
        share = _share(length, peers)
        first = min(share * peers.rank, length)
        if staging:
            native.copy(sources[peers.rank], own + done, length)
        peers.meet(topic)  # the inputs are ready, and nobody still reads the last shares
        native.reduce(
            call.dtype_name,
            call.operation,
            shares[peers.rank],
            sources,
            first if staging else offset + done + first,
            min(share, length - first),
        )
        peers.meet(topic)  # the shares are ready, and nobody still reads the inputs
        native.gather(target + done, shares, share, length)


def _share(length: int, peers: Peers) -> int:
    return -(-length // (peers.size * _CACHE_LINE)) * _CACHE_LINE
