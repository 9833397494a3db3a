"""Once something is invented, lets nothing but downloads leave the plan's own processes.

Making a connection sends nothing of the program's, so it is the writes that are judged. The kernel
sees only ciphertext of TLS. So Python's TLS shows us its plaintext, and any other is refused.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterable

from torchkeel.plan import processes
from torchkeel.plan.guard import sockets
from torchkeel.plan.guard.call import Call, Refusal
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.requests import HEAD_BYTES, Requests
from torchkeel.plan.guard.sockets import Address

SEND = "send to"  # the action of a refusal

_DNS_PORT = 53
# The C library asks these for the names of hosts and users.
_NAME_SERVICES = (
    *("/run/nscd/", "/var/run/nscd/", "/var/lib/sss/pipes/nss"),
    *("/run/systemd/resolve/", "/run/systemd/userdb/", "/run/avahi-daemon/"),
)
_MAX_PIECES = 1024  # of one call, as in Linux
_MAX_REMEMBERED = 10_000


class Sends:
    """Sockets are known by their inodes, which all processes that share one agree on."""

    def __init__(self, overlay: Overlay, pids: Callable[[], Iterable[int]]) -> None:
        self.requests = Requests()
        self._overlay, self._pids = overlay, pids
        self._shows_plaintext: set[int] = set()
        self._foreign_unix: dict[int, str] = {}  # the tables don't say where these lead
        self._inside: set[int] = set()  # connections that are known to stay in the plan

    def note_connect(self, call: Call) -> None:
        with contextlib.suppress(OSError):
            inode = os.stat(_link(call, call.descriptor)).st_ino
            self._inside.discard(inode)
            address = sockets.read_address(call, call["a"], call["l"])
            if isinstance(address, str) and self._is_foreign(call, address, []):
                self._foreign_unix[inode] = address

    def note_tls(self, call: Call, descriptor: int) -> None:
        """All that is sent on this socket will first come to `check_plaintext`."""
        self._shows_plaintext.add(os.stat(_link(call, descriptor)).st_ino)

    def check_plaintext(self, call: Call, descriptor: int, start: bytes, size: int) -> None:
        inode = os.stat(link := _link(call, descriptor)).st_ino
        is_download = self.requests.is_download(inode, start, size)
        if not is_download and (peer := self._foreign_peer(call, link, inode, None)):
            raise Refusal(SEND, str(peer))

    def check(self, call: Call) -> None:
        """Raises `Refusal` if the call would send anything but a download out of the plan."""
        try:
            status = os.stat(link := _link(call, call.descriptor))
        except FileNotFoundError:
            return  # the call will fail
        except PermissionError:
            raise Refusal(SEND, "a place that it hides from the plan") from None
        if stat.S_ISFIFO(status.st_mode) and (path := os.readlink(link)).startswith("/"):
            is_own = self._overlay.is_private(path) or not os.path.lexists(path)
            if not is_own and not _was_given(status.st_ino):
                raise Refusal(SEND, path)
        if stat.S_ISSOCK(status.st_mode) and status.st_ino not in self._shows_plaintext:
            address, start, size = _message(call)
            peer = self._foreign_peer(call, link, status.st_ino, address)
            if peer and not self.requests.is_download(status.st_ino, start, size):
                raise Refusal(SEND, str(peer))

    def _foreign_peer(
        self, call: Call, link: str, inode: int, address: Address | None
    ) -> Address | None:
        if address:
            table = [] if isinstance(address, str) else sockets.entries(call.thread, "udp")
            return address if self._is_foreign(call, address, table) else None
        if inode in self._inside or inode in self._foreign_unix:
            return self._foreign_unix.get(inode)
        for protocol in () if sockets.is_unix(link) else ("tcp", "udp"):
            table = sockets.entries(call.thread, protocol)
            if own := next((entry for entry in table if entry.inode == inode), None):
                is_foreign = self._is_foreign(call, own.remote, table, is_open=own.is_open)
                if is_foreign and not _was_given(inode):
                    return own.remote
                break
        if len(self._inside) > _MAX_REMEMBERED:
            self._inside.clear()
        self._inside.add(inode)
        return None

    def _is_foreign(
        self, call: Call, address: Address, table: list[sockets.Entry], *, is_open: bool = True
    ) -> bool:
        if isinstance(address, str) and not address.startswith("@"):
            place = self._overlay.view.find(address, call.link("cwd"), follow=True)
            is_own = not place.mode or self._overlay.is_of_the_plan(place.real)
            return not is_own and not address.startswith(_NAME_SERVICES)
        if not isinstance(address, str) and address.port in (0, _DNS_PORT):
            return False
        if listeners := sockets.listeners(call.thread, address, table):
            held = {status.st_ino for pid in self._pids() for status in _open_sockets(pid)}
            return not listeners <= held
        # Nobody is there if one of the plan's own processes has hung up.
        return is_open or not (isinstance(address, str) or address.host.is_loopback)


def _link(call: Call, descriptor: int) -> str:
    return f"/proc/{call.thread}/fd/{descriptor}"


def _open_sockets(pid: int) -> Iterable[os.stat_result]:
    statuses = (status for _, status in processes.open_files(pid))
    return (status for status in statuses if stat.S_ISSOCK(status.st_mode))


def _was_given(inode: int) -> bool:
    """Whether the user gave the plan this descriptor, as its output."""
    return any(status.st_ino == inode for _, status in processes.open_files(os.getpid()))


def _message(call: Call) -> tuple[Address | None, bytes, int]:
    """The address that a call names, the first bytes that it sends, and how many there are."""
    letters, array, count = call.signature.arguments, call["v"], call["n"]
    address = sockets.read_address(call, call["a"], call["l"])
    if "h" in letters:
        name, length, array, count = call.read_words(call["h"], 4)
        address = sockets.read_address(call, name, length)
    if "b" in letters:
        pieces = [(call["b"], count)]
    elif "v" in letters or "n" not in letters:
        words = call.read_words(array, 2 * min(count, _MAX_PIECES))
        pieces = list(zip(words[::2], words[1::2], strict=True))
    else:  # many messages, or the content of a file
        return address, b"", call["n"]
    start = b""
    for pointer, size in pieces:
        start += call.read(pointer, min(size, HEAD_BYTES - len(start)))
    return address, start, sum(size for _, size in pieces)
