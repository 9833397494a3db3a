"""Where a socket leads and who listens there, from the tables under /proc (proc_net(5))."""

import contextlib
import os
import socket
import struct
from collections.abc import Iterator
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import NamedTuple

from torchkeel.plan.guard.call import Call

_MAX_ADDRESS_BYTES = 128
_ESTABLISHED, _CONNECTING = "01", "02"


class Endpoint(NamedTuple):
    host: IPv4Address | IPv6Address
    port: int

    def __str__(self) -> str:
        return (
            f"[{self.host}]:{self.port}" if self.host.version == 6 else f"{self.host}:{self.port}"
        )


Address = Endpoint | str
"""A Unix socket has a path, or an abstract name that starts with "@"."""


class Entry(NamedTuple):
    inode: int  # 0 if no process holds it
    local: Endpoint
    remote: Endpoint
    is_open: bool  # neither end has closed it


def read_address(call: Call, pointer: int, length: int) -> Address | None:
    """None for no address, or for one of the kernel's own, as netlink has."""
    data = call.read(pointer, min(length & 0xFFFFFFFF, _MAX_ADDRESS_BYTES)) if pointer else b""
    family = struct.unpack_from("H", data)[0] if len(data) > 2 else None
    if family == socket.AF_UNIX:
        name = data[2:].partition(b"\0")[0] or data[2:].replace(b"\0", b"@")
        return os.fsdecode(name)
    if family == socket.AF_INET and len(data) >= 8:
        return _endpoint(data[4:8], int.from_bytes(data[2:4], "big"))
    if family == socket.AF_INET6 and len(data) >= 24:
        return _endpoint(data[8:24], int.from_bytes(data[2:4], "big"))
    return None


def is_unix(descriptor_link: str) -> bool:
    """A shortcut past the tables, which are slow to read. False if the kernel doesn't say."""
    try:
        return os.getxattr(descriptor_link, "system.sockprotoname").startswith(b"UNIX")
    except OSError:
        return False


def entries(thread: int, protocol: str) -> list[Entry]:
    """The "tcp" or "udp" sockets of a thread's network."""
    return [
        Entry(int(row[9]), _parse(row[1]), _parse(row[2]), row[3] in (_ESTABLISHED, _CONNECTING))
        for table in (protocol, f"{protocol}6")
        for row in _rows(thread, table)
    ]


def listeners(thread: int, address: Address, table: list[Entry]) -> set[int]:
    """The inodes of this machine's sockets that may receive what is sent to an address."""
    if isinstance(address, str):
        return {int(row[6]) for row in _rows(thread, "unix") if row[7:] == [address]} - {0}
    if not _is_local(address):
        return set()
    return {
        entry.inode
        for entry in table
        if entry.inode and entry.local.port == address.port
        if entry.local == address or entry.local.host.is_unspecified or address.host.is_unspecified
    }


def _is_local(address: Endpoint) -> bool:
    family = socket.AF_INET if address.host.version == 4 else socket.AF_INET6
    with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((str(address.host), 0))
        return not address.host.is_multicast
    return False


def _rows(thread: int, table: str) -> Iterator[list[str]]:
    with contextlib.suppress(FileNotFoundError), open(f"/proc/{thread}/net/{table}", "rb") as lines:
        next(lines, None)
        yield from (os.fsdecode(line).split() for line in lines)


def _parse(text: str) -> Endpoint:
    """The host is written as 32-bit words, each in the machine's byte order."""
    host, port = text.split(":")
    words = [int(host[at : at + 8], 16) for at in range(0, len(host), 8)]
    return _endpoint(struct.pack(f"{len(words)}I", *words), int(port, 16))


def _endpoint(packed: bytes, port: int) -> Endpoint:
    host = ip_address(packed)
    return Endpoint(getattr(host, "ipv4_mapped", None) or host, port)
