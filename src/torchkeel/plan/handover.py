"""Passes one plan to another process: a connection of its own, and the program's streams."""

import os
import socket
from collections.abc import Mapping
from multiprocessing.connection import Connection

# Asks a program to leave a copy. It holds the socket on which that would get its plans, the number
# of the command's arguments, and the command's name.
INVITATION = "TORCHKEEL_TEMPLATE"

Streams = Mapping[int, int]
"""The descriptors that are to become 0, 1 or 2."""


def pair() -> tuple[socket.socket, socket.socket]:
    return socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)


def send(receiver: socket.socket, streams: Streams) -> Connection:
    ours, theirs = socket.socketpair()
    with ours, theirs:
        socket.send_fds(
            receiver, [b"P" + bytes(streams.keys())], [theirs.fileno(), *streams.values()]
        )
        return Connection(ours.detach())


def receive(sender: socket.socket) -> tuple[Connection, Streams] | None:
    """None once the sender has gone."""
    message, descriptors, *_ = socket.recv_fds(sender, 4, 4)
    for descriptor in descriptors:
        os.set_inheritable(descriptor, False)
    if not message:
        return None
    return Connection(descriptors[0]), dict(zip(message[1:], descriptors[1:], strict=True))
