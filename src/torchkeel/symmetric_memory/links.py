"""A Unix socket to each other rank. It carries descriptors, and tells when that rank is gone."""

import array
import contextlib
import json
import os
import secrets
import select
import socket
from collections import deque
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from torchkeel.symmetric_memory import backend, compiled

_MAX_MESSAGE = 1 << 16
_MAX_REASON = 2000


class Offer(NamedTuple):
    """A rank's segment, or else why it has none."""

    descriptor: int | None
    failure: str = ""


class Links:
    def __init__(self) -> None:
        self._sockets: dict[int, socket.socket] = {}
        self._offers: dict[int, deque[Offer]] = {}
        self._departures: dict[int, str] = {}

    def add(self, rank: int, link: socket.socket) -> None:
        link.setblocking(False)
        self._sockets[rank], self._offers[rank] = link, deque()

    def offer(self, rank: int, offer: Offer) -> None:
        self._send(rank, {"failure": offer.failure[:_MAX_REASON]}, offer.descriptor)

    def has_offer(self, rank: int, seconds: float = 0) -> bool:
        if not self._offers[rank]:
            self._receive(seconds)
        return bool(self._offers[rank])

    def take_offer(self, rank: int) -> Offer:
        """The caller closes its descriptor."""
        return self._offers[rank].popleft()

    def departures(self) -> dict[int, str]:
        """The ranks that will do nothing more, and what became of each."""
        self._receive(0)
        return dict(self._departures)

    def say_farewell(self, reason: str) -> None:
        for rank, link in self._sockets.items():
            with contextlib.suppress(OSError):
                self._send(rank, {"farewell": reason[:_MAX_REASON]}, None)
            with contextlib.suppress(OSError):
                link.shutdown(socket.SHUT_WR)

    def close(self) -> None:
        while self._sockets:
            rank, link = self._sockets.popitem()
            link.close()
            for offer in self._offers.pop(rank):
                if offer.descriptor is not None:
                    os.close(offer.descriptor)

    __del__ = close

    def _send(self, rank: int, message: dict[str, str], descriptor: int | None) -> None:
        rights = [] if descriptor is None else [array.array("i", [descriptor])]
        attached = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, each) for each in rights]
        with contextlib.suppress(ConnectionError):  # we learn of it when we wait for that rank
            data = json.dumps(message).encode()
            self._sockets[rank].sendmsg([data], attached, socket.MSG_NOSIGNAL)

    def _receive(self, seconds: float) -> None:
        ranks = {link.fileno(): r for r, link in self._sockets.items() if r not in self._departures}
        poll = select.poll()
        for descriptor in ranks:
            poll.register(descriptor, select.POLLIN)
        for descriptor, _ in poll.poll(seconds * 1000):
            self._receive_from(ranks[descriptor])

    def _receive_from(self, rank: int) -> None:
        try:
            data, attached, flags, _ = self._sockets[rank].recvmsg(
                _MAX_MESSAGE, socket.CMSG_SPACE(4), socket.MSG_CMSG_CLOEXEC
            )
        except BlockingIOError:  # another thread took it
            return
        except ConnectionError:
            data = b""
        if not data:
            self._departures.setdefault(rank, "has exited, or has destroyed the group")
        elif "farewell" in (message := json.loads(data)):
            self._departures[rank] = f"gave up ({message['farewell']})"
        elif flags & socket.MSG_CTRUNC:
            raise OSError("too many open files to take a peer's memory; raise `ulimit -n`")
        else:
            descriptor = array.array("i", attached[0][2])[0] if attached else None
            self._offers[rank].append(Offer(descriptor, message["failure"]))


def host_identity() -> str:
    """Equal for processes of one user that have one kernel and one container. Empty if unknown."""
    if not compiled.is_available():
        return ""
    try:
        os.close(compiled.native.create_file(0))  # a sandbox may forbid it
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        spaces = [os.readlink(f"/proc/self/ns/{space}") for space in ("ipc", "mnt", "net")]
    except OSError:
        return ""
    return ",".join([boot, *spaces, str(os.geteuid())])


def connect(group: dist.ProcessGroup, links: Links) -> bool:
    """Collective. Links every pair of ranks, or returns False on all of them if they are apart."""
    rank, size = group.rank(), group.size()
    # Any process can see the name of a socket, so a caller must also know the password.
    host, name, password = host_identity(), secrets.token_hex(16), secrets.token_hex(16)
    if size == 1:
        return compiled.is_available()
    with contextlib.ExitStack() as stack:
        try:
            if host:
                listener = stack.enter_context(_socket())
                listener.bind(_address(name))
                listener.listen(size)
        except OSError:
            host = ""
        cards = [c.split(" ") for c in backend.exchange(group, f"{rank} {host} {name} {password}")]
        if not host or any(card[:2] != [str(r), host] for r, card in enumerate(cards)):
            return False
        called = all(_call(links, peer, *cards[peer][2:], caller=rank) for peer in range(rank))
        if any(backend.exchange(group, "" if called else "unreachable")):
            links.close()
            return False
        _answer(links, listener, password, callers=size - rank - 1)
    return True


def _socket() -> socket.socket:
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK)


def _address(name: str) -> str:
    return f"\0torchkeel-{name}"  # abstract: it leaves no file behind


def _call(links: Links, peer: int, name: str, password: str, *, caller: int) -> bool:
    try:
        links.add(peer, link := _socket())
        link.connect(_address(name))
        link.send(f"{password} {caller}".encode(), socket.MSG_NOSIGNAL)
    except OSError:
        return False
    return True


def _answer(links: Links, listener: socket.socket, password: str, callers: int) -> None:
    """Never waits: every caller has said that it is in the listener's queue."""
    listener.setblocking(False)
    while callers:
        link, _ = listener.accept()
        link.setblocking(False)
        try:
            said, _, caller = link.recv(64).partition(b" ")
        except OSError:
            said = b""
        if secrets.compare_digest(said, password.encode()):
            links.add(int(caller), link)
            callers -= 1
        else:
            link.close()
