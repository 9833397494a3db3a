"""The ranks of one process group, and how they stay in step or fail together."""

import contextlib
import functools
import os
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
import torch.distributed as dist

from torchkeel.base.errors import UnsupportedError, UsageError
from torchkeel.symmetric_memory import _torch, backend, links, topics
from torchkeel.symmetric_memory.compiled import native
from torchkeel.symmetric_memory.errors import GroupError
from torchkeel.symmetric_memory.segments import Mapping, Segment

Group = dist.ProcessGroup | str | None
Error = TypeVar("Error", bound=Exception)

# The longest sleep between two looks at signals, dead ranks and the deadline.
SLICE_SECONDS = 0.05


class Peers:
    """It doesn't hold the group, so it ends with the group and the last of its handles."""

    board: "native.Board"

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.local: bool | None = None  # whether they share memory; None until they have met
        self.lock = threading.RLock()
        self.workspaces: dict[object, list[Mapping]] = {}
        self.rendezvous_count = 0
        self._timeout = _torch.timeout_seconds(group)
        self._links = links.Links()
        self._linked = False
        self._failure = ""
        self._busy = self._in_step = False

    def connect(self, group: dist.ProcessGroup) -> None:
        with self.collective():
            if self.local is not None:  # another thread was first
                return
            self._linked = self._linked or links.connect(group, self._links)
            if self._linked:
                mailboxes = self.workspaces["mailboxes"] = self.allocate(native.MAILBOX_SIZE)
                addresses = [mailbox.address for mailbox in mailboxes]
                self.board = native.Board(addresses, self.rank, SLICE_SECONDS)
            self.local = self._linked

    @contextlib.contextmanager
    def collective(self) -> Iterator[None]:
        """A rank that drops out half-way can't be in step again, so it tells the others."""
        self.require_usable()  # before the lock, which a forked child may find taken
        with self.lock:
            self.require_usable()
            if self._busy:
                raise UsageError("a signal handler can't make a collective call during another")
            try:
                self._busy, self._in_step = True, False
                yield
            except BaseException as error:
                if not self._in_step:
                    self.give_up(error)
                raise
            finally:
                self._busy = False

    def on_every_rank(self, error: Error) -> Error:
        """Marks an error that all ranks raise at this same point, which leaves them in step."""
        self._in_step = True
        return error

    def require_usable(self) -> None:
        if self._failure:
            raise GroupError(f"{self._failure}; create a new process group")

    def give_up(self, error: BaseException) -> None:
        if not self._failure:
            reason = str(error)
            if not isinstance(error, GroupError):
                reason = f"{type(error).__name__}: {reason}".removesuffix(": ")
            self._failure = f"an earlier call left this group's ranks out of step ({reason})"
            self._links.say_farewell(reason)

    def forget_in_child(self) -> None:
        """A child that kept the sockets would hide its parent's death."""
        self._failure = "a forked process can't take part in its parent's group"
        self._links.close()

    def meet(self, topic: str) -> None:
        """A barrier that also checks that all ranks came for the same thing."""
        board = self.board
        board.arrive(topic)
        if not board.wait_for_all():
            self.wait(board.wait_for_all, board.absent, topic, self._timeout)
        if not board.unanimous():
            heard = [board.topic_of(rank) for rank in range(self.size)]
            raise self.on_every_rank(topics.mismatch(heard))

    def meet_through(self, group: dist.ProcessGroup, topic: str) -> None:
        """The same for ranks that are apart. Given unequal sizes, gloo would abort the process."""
        heard = backend.exchange(group, topic)
        if len(set(heard)) > 1:
            raise self.on_every_rank(topics.mismatch(heard))

    def wait(
        self,
        attempt: Callable[[], bool],
        absent: Callable[[], Sequence[int]],
        purpose: str,
        seconds: float,
    ) -> None:
        """After an attempt that waited one slice in vain, repeats it while there is hope."""
        deadline = time.monotonic() + seconds - SLICE_SECONDS
        while True:
            self.require_usable()
            departures = self._links.departures()  # first: a rank may do its part and then exit
            awaited = absent()
            for rank in awaited:
                if rank in departures:
                    reason = f"{purpose} can't finish: rank {rank} {departures[rank]}"
                    self.give_up(GroupError(reason))
                    raise GroupError(reason)
            if awaited and time.monotonic() >= deadline:
                raise GroupError(
                    f"{purpose} timed out after {seconds:g} s, "
                    f"waiting for {topics.name_ranks(awaited)}"
                )
            if attempt():
                return

    def allocate(self, size: int) -> list[Mapping]:
        """A new segment on each rank. If one of them can't have it, all raise."""
        try:
            own: Segment | str = Segment(size)
        except torch.OutOfMemoryError as error:
            own = str(error)
        return self.share(own, size)

    def share(self, own: Segment | str, size: int) -> list[Mapping]:
        """Trades our segment, or the reason that we have none, for those of all the ranks."""
        mine = links.Offer(None, own) if isinstance(own, str) else links.Offer(own.descriptor)
        results: dict[int, Mapping | str] = {self.rank: own}
        # In rounds, since descriptors that are under way count against the user's `ulimit -n`.
        for step in range(1, self.size):
            self._links.offer((self.rank + step) % self.size, mine)
            peer = (self.rank - step) % self.size
            results[peer] = self._accept(peer, size)
        ordered = [results.pop(rank) for rank in range(self.size)]
        failures = [f"on rank {r}: {why}" for r, why in enumerate(ordered) if isinstance(why, str)]
        if failures:
            ordered.clear()  # or the traceback would hold the peers' memory
            raise self.on_every_rank(torch.OutOfMemoryError(failures[0]))
        return [mapping for mapping in ordered if isinstance(mapping, Mapping)]

    def _accept(self, peer: int, size: int) -> Mapping | str:
        arrived = functools.partial(self._links.has_offer, peer)
        if not arrived(SLICE_SECONDS):
            self.wait(
                lambda: arrived(SLICE_SECONDS),
                lambda: [] if arrived() else [peer],
                "sharing memory",
                self._timeout,
            )
        descriptor, failure = self._links.take_offer(peer)
        if descriptor is None:
            return failure
        try:
            return Mapping(descriptor, size)
        finally:
            os.close(descriptor)


_peers: weakref.WeakKeyDictionary[dist.ProcessGroup, Peers] = weakref.WeakKeyDictionary()
_alive: weakref.WeakSet[Peers] = weakref.WeakSet()  # also those that only a handle still holds


def shares_memory(group: Group = None) -> bool:
    """Whether the group's ranks can share memory. Collective, if it is the group's first use."""
    return bool(peers_of(resolve(group)).local)


def resolve(group: Group) -> dist.ProcessGroup:
    if isinstance(group, str):
        return _torch.group_named(group)
    if group is None and (group := dist.group.WORLD) is None:
        raise UsageError("there is no process group; call torch.distributed.init_process_group")
    if isinstance(group, dist.ProcessGroup):
        return group
    if group == dist.GroupMember.NON_GROUP_MEMBER:
        raise UsageError("this rank is not a member of the group")
    raise TypeError(f"expected a process group or its name, not {type(group).__name__}")


def peers_of(group: dist.ProcessGroup) -> Peers:
    """Collective, the first time."""
    peers = _peers.get(group) or _remember(group)
    if peers.local is None:
        if not _torch.serves_cpu(group):
            raise UnsupportedError(
                "this process group has no backend for the CPU; create it with "
                'backend="gloo", or with backend="cpu:gloo,cuda:nccl"'
            )
        peers.connect(group)
    return peers


def _remember(group: dist.ProcessGroup) -> Peers:
    peers = _peers.setdefault(group, Peers(group))
    _alive.add(peers)
    return peers


def _forget_in_child() -> None:
    for group in _torch.live_groups():  # even one that we never used: its backend has no threads
        _remember(group)
    for peers in _alive:
        peers.forget_in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
