"""Answers a program's system calls from its private view of the files.

A handler returns the call's result, or None to let the kernel make the call, with the real path in
place of the program's where they differ. The kernel gets no call that would change an old file.
"""

import contextlib
import ctypes
import errno
import os
import socket
import stat
import struct
from collections import deque

from torchkeel.plan import processes
from torchkeel.plan.guard import sockets
from torchkeel.plan.guard.call import Call
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.seccomp import failure
from torchkeel.plan.guard.syscalls import AT_SYMLINK_NOFOLLOW
from torchkeel.plan.guard.view import Place

_AT_REMOVEDIR, _AT_SYMLINK_FOLLOW, _RENAME_NOREPLACE = 0x200, 0x400, 1
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_TRUNC
_READING_HANDLERS = {"inspect", "read_link", "list_folder", "working_folder", "run", "connect"}
_MAX_ADDRESS_BYTES = 110  # of a sockaddr_un


class Emulator:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay, self._view = overlay, overlay.view
        # What is left of each listing, by process, descriptor and folder.
        self._listings: dict[tuple[int, int, str], deque[bytes]] = {}

    def answer(self, call: Call) -> int | None:
        """Raises `Refusal` if the plan has to end."""
        handler = call.signature.handler
        only_reads = handler in _READING_HANDLERS or (
            handler == "open" and not call.flags & (_WRITING | os.O_CREAT)
        )
        try:
            result: int | None = getattr(self, handler)(call)
        except OSError as error:
            # A process that hides its memory from us may still read, as ssh does.
            is_hidden = str(error.filename).startswith(f"/proc/{call.thread}/")
            return None if only_reads and is_hidden else -(error.errno or errno.EIO)
        return result

    def open(self, call: Call) -> int | None:
        flags, overlay = call.flags, self._overlay
        if flags & os.O_PATH:
            flags &= os.O_NOFOLLOW
        must_be_new = bool(flags & os.O_CREAT and flags & os.O_EXCL)
        follow = not (flags & os.O_NOFOLLOW or must_be_new)
        place = self._look_up(call, follow, quickly=not flags & (_WRITING | os.O_CREAT))
        real = place.real
        if flags & os.O_CREAT and (must_be_new or not place.mode):
            if call.path()[0].endswith("/"):
                return -errno.EISDIR
            real = self._reserve(call, place)
        elif not place.mode:
            return -errno.ENOENT
        elif stat.S_ISDIR(place.mode):
            if flags & os.O_TMPFILE == os.O_TMPFILE:
                real = overlay.store_for(real).folder
            elif self._listings:  # the descriptor may have been closed in the middle of one
                pid = processes.process_of(call.thread)
                call.on_return = lambda number: self._listings.pop((pid, number, real), None)
        elif flags & _WRITING and not flags & os.O_DIRECTORY and stat.S_ISREG(place.mode):
            action = "append to" if flags & os.O_APPEND else "write to"
            real = self._writable(place, action, keep_content=not flags & os.O_TRUNC)
        if flags & os.O_APPEND:
            overlay.appended.add(real)
        _lead(call, place, real)
        return None

    def inspect(self, call: Call) -> int | None:
        if not (place := self._look_up(call, quickly=True)).mode:
            return -errno.ENOENT
        _lead(call, place, place.real)
        return None

    def read_link(self, call: Call) -> int | None:
        if not call.read(call["p"], 1).strip(b"\0"):
            return None  # of a descriptor
        place = self._look_up(call, quickly=True)
        if not stat.S_ISLNK(place.mode):
            return -errno.EINVAL if place.mode else -errno.ENOENT
        target = os.readlink(place.real)
        if place.real.startswith("/proc/"):  # whose links hold real paths
            if not target.startswith("/"):
                return None
            target = self._view.path_of(target)
        data = os.fsencode(target)[: call["n"] & 0xFFFFFFFF]
        call.write(call["b"], data)
        return len(data)

    def working_folder(self, call: Call) -> int | None:
        if (path := self._view.path_of(real := call.link("cwd"))) == real:
            return None
        if len(data := os.fsencode(path) + b"\0") > call["n"]:
            return -errno.ERANGE
        call.write(call["b"], data)
        return len(data)

    def list_folder(self, call: Call) -> int | None:
        descriptor, folder = call.descriptor, call.path()[1]
        if folder not in self._view.table and all(key[2] != folder for key in self._listings):
            return None
        key = (processes.process_of(call.thread), descriptor, folder)
        if key not in self._listings:
            if processes.field(call.thread, "pos:", f"fdinfo/{descriptor}") != "0":
                return None  # the kernel began this listing before the folder changed
            names = [".", "..", *(name for name, _ in self._view.entries(folder))]
            self._listings[key] = deque(map(_folder_entry, names))
        left, data = self._listings[key], bytearray()
        if not left:
            del self._listings[key]
        while left and len(data) + len(left[0]) <= call["n"] & 0xFFFFFFFF:
            data += left.popleft()
        call.write(call["b"], bytes(data))
        return len(data) if data or not left else -errno.EINVAL

    def truncate(self, call: Call) -> int | None:
        place, size = self._look_up(call), ctypes.c_long(call["n"]).value
        if not stat.S_ISREG(place.mode):
            return self.inspect(call)  # it will fail
        _lead(call, place, self._writable(place, "overwrite", keep_content=size != 0))
        return None

    def remove(self, call: Call) -> int:
        self._overlay.remove(self._entry(call), is_folder=bool(call.flags & _AT_REMOVEDIR))
        return 0

    def rename(self, call: Call) -> int:
        source, target = self._entry(call), self._entry(call, last=True)
        if call.flags & ~_RENAME_NOREPLACE:
            return -errno.EINVAL  # as from a file system that can't exchange two names
        if call.flags and source.mode and target.mode:
            return -errno.EEXIST
        self._overlay.rename(source, target)
        return 0

    def link(self, call: Call) -> int:
        if not call.path()[0]:
            return -errno.ENOENT  # as for a caller without privileges
        source = self._look_up(call, bool(call.flags & _AT_SYMLINK_FOLLOW))
        if not source.mode:
            return -errno.ENOENT
        self._overlay.link(source, self._entry(call, last=True))
        return 0

    def make(self, call: Call) -> None:
        """A folder, a link or a named pipe."""
        place = self._entry(call)
        _lead(call, place, self._reserve(call, place))

    def bind(self, call: Call) -> int | None:
        if place := self._socket_file(call, follow=False):
            if place.mode:
                return -errno.EADDRINUSE
            _lead_socket(call, real := self._overlay.reserve(place))
            self._overlay.temporary.add(real)
        return None

    def connect(self, call: Call) -> int | None:
        """Also for a datagram with an address."""
        if (place := self._socket_file(call, follow=True)) and place.is_diverted:
            if not place.mode:
                return -errno.ENOENT
            _lead_socket(call, place.real)
        return None

    def _socket_file(self, call: Call, *, follow: bool) -> Place | None:
        address = sockets.read_address(call, call["a"], call["l"])
        if not isinstance(address, str) or address.startswith("@"):
            return None
        start = "/" if address.startswith("/") else call.link("cwd")
        return self._view.find(address, start, follow=follow, thread=call.thread)

    def run(self, call: Call) -> int | None:
        path, place = call.path()[0], self._look_up(call)
        if not place.mode:
            return -errno.ENOENT
        if path and (words := _interpreter(place)):
            interpreter = self._view.find(os.fsdecode(words[0]), call.link("cwd"), follow=True)
            if not interpreter.mode:
                return -errno.ENOENT
            if place.is_diverted or interpreter.is_diverted:
                # The kernel would name the script by its real path, or miss a new interpreter.
                pointers = [*map(call.push, words), call["p"], *_pointers(call, call["v"])[1:], 0]
                call.replace("v", call.push(struct.pack(f"{len(pointers)}Q", *pointers)))
                call.replace("p", call.push(os.fsencode(interpreter.real)))
                return None
        _lead(call, place, place.real)
        return None

    def set_attribute(self, call: Call) -> int | None:
        """Permissions, owner, times and extended attributes. Only an old file's path can take a
        change to a private copy, so those of an old folder, link or open file stay as they are.
        """
        path, opened = call.path()
        if not path:
            return None if self._overlay.is_own(opened) or not os.path.lexists(opened) else 0
        place = self._look_up(call)
        if not place.mode:
            return -errno.ENOENT
        if place.real.startswith("/proc/") and stat.S_ISLNK(place.mode):
            return 0  # it leads to a file that the program was given open
        is_same = "m" in call.signature.arguments and call["m"] & 0o7777 == place.mode & 0o7777
        if not self._overlay.is_own(place.real) and (is_same or not stat.S_ISREG(place.mode)):
            return 0
        _lead(call, place, self._overlay.make_writable(place, "change"))
        return None

    def _reserve(self, call: Call, place: Place) -> str:
        real = self._overlay.reserve(place)
        if call["m"] & 0o777 and not call["m"] & 0o077:
            self._overlay.temporary.add(real)
        return real

    def _writable(self, place: Place, action: str, *, keep_content: bool) -> str:
        if not self._overlay.is_own(place.real) and not os.access(place.real, os.W_OK):
            raise failure(errno.EACCES)
        return self._overlay.make_writable(place, action, keep_content=keep_content)

    def _look_up(self, call: Call, follow: bool | None = None, *, quickly: bool = False) -> Place:
        path, start = call.path()
        if follow is None:
            follow = not call.flags & AT_SYMLINK_NOFOLLOW
        find = self._view.find_quickly if quickly else self._view.find
        return find(path, start, follow=follow or path.endswith("/"), thread=call.thread)

    def _entry(self, call: Call, *, last: bool = False) -> Place:
        return self._view.find(*call.path(last=last), thread=call.thread)


def _lead(call: Call, place: Place, real: str) -> None:
    """Have the kernel make the call on `real`."""
    if place.is_diverted or real != place.real:
        call.replace("p", call.push(os.fsencode(real)))


def _lead_socket(call: Call, real: str) -> None:
    address = struct.pack("H", socket.AF_UNIX) + os.fsencode(real)
    if len(address) > _MAX_ADDRESS_BYTES:
        raise failure(errno.ENAMETOOLONG)
    call.replace("a", call.push(address))
    call.replace("l", len(address))


def _folder_entry(name: str) -> bytes:
    """A `linux_dirent64` of unknown type, so a reader that cares will ask with `stat`."""
    text = os.fsencode(name)
    size = (19 + len(text) + 8) // 8 * 8
    return struct.pack("=QqHB", 1, 0, size, 0) + text.ljust(size - 19, b"\0")


def _interpreter(program: Place) -> list[bytes]:
    """The program that a script's first line names, and its one argument if it has any."""
    if stat.S_ISREG(program.mode) and os.access(program.real, os.X_OK):
        with contextlib.suppress(OSError), open(program.real, "rb") as file:
            if (line := file.readline(256)).startswith(b"#!"):
                return line[2:].strip(b" \t\n").split(None, 1)
    return []


def _pointers(call: Call, array: int) -> list[int]:
    found: list[int] = []
    while array and (pointer := call.read_words(array + 8 * len(found), 1)[0]):
        found.append(pointer)
    return found
