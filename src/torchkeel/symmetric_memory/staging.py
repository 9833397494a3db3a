"""Moves ordinary tensors into symmetric memory, for the arguments that the registry names."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from torchkeel.base.errors import UsageError
from torchkeel.ops import OperatorEntry, registry
from torchkeel.symmetric_memory import _torch, topics
from torchkeel.symmetric_memory.peers import Peers, peers_of, resolve
from torchkeel.symmetric_memory.segments import Segment
from torchkeel.symmetric_memory.tensors import describe, segment_of, tensor_in

Kernel = TypeVar("Kernel", bound=Callable[..., Any])

_GROUP_ARGUMENTS = ("group", "group_name")


def must_stage(entry: OperatorEntry, name: str, tensor: torch.Tensor) -> bool:
    """Whether the argument is registered as symmetric, and peers can't read it where it lies."""
    return entry.symm_mem_args.is_symm_mem_arg(name) and not (
        tensor.is_contiguous() and segment_of(tensor)
    )


def staged(operator: object) -> Callable[[Kernel], Kernel]:
    """Decorates an operator's CPU kernel, so that its `symm_mem_args` accept any tensor.

    The kernel gets them contiguous and in symmetric memory, once every rank has put its own there.
    If the schema says that it writes to one, the result is copied back. The ranks also meet after
    the kernel, so it needs no barrier of its own:

        @torch.library.custom_op("mylib::all_gather", mutates_args=(), device_types="cpu")
        @staged("mylib::all_gather")
        def all_gather(shard: torch.Tensor, group: str) -> torch.Tensor:
            handle = rendezvous(shard, group)
            ranks = range(handle.world_size)
            return torch.stack([handle.get_buffer(r, shard.shape, shard.dtype) for r in ranks])

        ops.registry.find(all_gather).symm_mem_args.register(["shard"])

    Each named argument is one tensor. The group keeps the buffer for its copy, rounded up to a
    power of two. Where the ranks share no memory, the kernel gets the arguments as they are. Call
    the group's argument `group`: with `group_name`, Inductor allocates the argument for CUDA.
    """
    entry = registry.find(operator)
    schema = functools.cache(lambda: _torch.arguments_of(entry.qualname))  # it may come later

    def decorate(kernel: Kernel) -> Kernel:
        @functools.wraps(kernel)
        def call(*args: Any, **kwargs: Any) -> Any:
            names = [name for name, _, _ in schema()]
            given = dict(zip(names, args, strict=False)) | kwargs
            peers = _peers_in(entry, {name: default for name, default, _ in schema()} | given)
            if not peers.local:  # the kernel has a way of its own, or its rendezvous will explain
                return kernel(*args, **kwargs)
            peers.require_usable()
            with peers.lock:  # the copies are this call's until it ends
                copies = _copy_in(entry, given, peers)
                passed = given | copies
                try:
                    positional = [passed.pop(name) for name in names[: len(args)]]
                    result = kernel(*positional, **passed)
                except BaseException as error:
                    peers.give_up(error)
                    raise
                with peers.collective():
                    peers.meet(topics.shorten(f"the end of {entry.qualname}"))
                for name, _, written in schema():
                    if written and name in copies:
                        given[name].copy_(copies[name])
                return _without_copies(result, given, copies)

        return cast(Kernel, call)

    return decorate


def _peers_in(entry: OperatorEntry, arguments: dict[str, Any]) -> Peers:
    for name in _GROUP_ARGUMENTS:
        if name in arguments:
            return peers_of(resolve(arguments[name]))
    raise UsageError(f"to be staged, {entry.qualname} needs an argument `str group`")


def _copy_in(entry: OperatorEntry, given: dict[str, Any], peers: Peers) -> dict[str, torch.Tensor]:
    tensors = {n: given[n] for n in entry.symm_mem_args.get() or () if given.get(n) is not None}
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise UsageError(f"{name} of {entry.qualname} can't be staged: it isn't one tensor")
    moving = [name for name, tensor in tensors.items() if must_stage(entry, name, tensor)]
    listed = [f"{n}={'' if n in moving else 'symmetric '}{describe(t)}" for n, t in tensors.items()]
    topic = topics.shorten(f"{entry.qualname}({', '.join(listed)})")
    with peers.collective():
        peers.meet(topic)  # so all ranks now grow the same workspaces
        copies = {}
        for name in moving:
            segment = _workspace(peers, (entry.qualname, name), tensors[name].nbytes)
            copies[name] = tensor_in(segment, tensors[name]).copy_(tensors[name].detach())
        if copies:
            peers.meet(topic)
    return copies


def _workspace(peers: Peers, key: object, size: int) -> Segment:
    if key not in peers.workspaces or peers.workspaces[key][peers.rank].size < size:
        peers.workspaces.pop(key, None)
        peers.workspaces[key] = peers.allocate(1 << max(size - 1, 4095).bit_length())
    return cast(Segment, peers.workspaces[key][peers.rank])


def _without_copies(result: Any, given: dict[str, Any], copies: dict[str, torch.Tensor]) -> Any:
    """A kernel that returns its argument means the caller's tensor."""
    if isinstance(result, tuple):
        return tuple(_without_copies(each, given, copies) for each in result)
    return next((given[name] for name, copy in copies.items() if result is copy), result)
