"""The file in which a job's processes leave their results for the one that reports.

It has no name, so nothing is left behind however the job ends. The launched process holds it open,
and the others reach it through /proc. It starts with the length of its finished records, so a
process that is killed in the middle of one spoils no other.
"""

from __future__ import annotations

import contextlib
import fcntl
import marshal
import os
from collections.abc import Iterator
from functools import partial

TYPE_CHECKING = False  # the launcher imports this, and typing is slow
if TYPE_CHECKING:
    from typing import Any, BinaryIO

_HEADER = 8
FIRST_DESCRIPTOR = 200  # clear of the numbers that programs and shell scripts use


def create_spool(*, inheritable: bool = True) -> list[str | int] | None:
    """Returns its address, for `open_spool`; None if there is nowhere to put it."""
    import tempfile

    try:
        with tempfile.TemporaryFile() as file:
            duplicate = fcntl.F_DUPFD if inheritable else fcntl.F_DUPFD_CLOEXEC
            descriptor = fcntl.fcntl(file, duplicate, FIRST_DESCRIPTOR)
    except OSError:
        return None
    status = os.fstat(descriptor)
    return [f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino]


def close_spool(address: list[Any]) -> None:
    os.close(int(os.path.basename(address[0])))


class Spool:
    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def append(self, record: dict[str, Any], **attachments: bytes) -> None:
        """Attachments may be large, so they are read only by those who ask for them."""
        self._file.seek(_HEADER + self.length())
        sizes = {name: len(data) for name, data in attachments.items()}
        self._file.writelines([marshal.dumps((record, sizes)), *attachments.values()])
        length = self._file.tell() - _HEADER
        self._file.seek(0)
        self._file.write(length.to_bytes(_HEADER, "little"))
        self._file.flush()

    def records(self, start: int = 0) -> list[dict[str, Any]]:
        """Those added since its length was `start`.

        An attachment appears as a function that reads it, while the spool is open.
        """
        end = _HEADER + self.length()
        found = []
        self._file.seek(_HEADER + start)
        while self._file.tell() < end:
            record, sizes = marshal.load(self._file)
            for name, size in sizes.items():
                record[name] = partial(self._read, self._file.tell(), size)
                self._file.seek(size, os.SEEK_CUR)
            found.append(record)
        return found

    def _read(self, offset: int, size: int) -> bytes:
        self._file.seek(offset)
        return self._file.read(size)

    def length(self) -> int:
        self._file.seek(0)
        return int.from_bytes(self._file.read(_HEADER), "little")


@contextlib.contextmanager
def open_spool(address: list[Any] | None) -> Iterator[Spool | None]:
    """The spool, locked; None if its holder has closed it or ended."""
    file = _open(*address) if address else None
    if file is None:
        yield None
        return
    with file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        yield Spool(file)


def _open(path: str, device: int, inode: int) -> BinaryIO | None:
    try:
        status = os.stat(path)  # by now the number may stand for a file of the user's
        return open(path, "r+b") if (status.st_dev, status.st_ino) == (device, inode) else None
    except OSError:
        return None
