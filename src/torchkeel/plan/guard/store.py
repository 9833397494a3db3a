"""The private folder, which holds every file that a planned program writes or changes."""

import contextlib
import ctypes
import errno
import fcntl
import glob
import itertools
import os
import shutil
import stat
import tempfile

from torchkeel.plan.guard.seccomp import libc

MAX_COPY_BYTES = 1 << 30
SHARED_MEMORY = "/dev/shm"

_PREFIX, _LOCK = "torchkeel-", "lock"
_FICLONE = 0x40049409
_TMPFS_MAGIC = 0x01021994


class TooLargeToCopy(Exception):
    pass


class Store:
    """Its lock file names it, and is held while its plan lives. A plan removes abandoned ones."""

    def __init__(self, parent: str | None = None) -> None:
        parent = parent or _disk()
        remove_abandoned(parent)
        self.folder = tempfile.mkdtemp(prefix=_PREFIX, dir=parent)
        self._lock = os.open(f"{self.folder}/{_LOCK}", os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # without a lock, no other plan may remove it
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            os.write(self._lock, os.fsencode(self.folder))
        self._numbers = itertools.count()

    def __contains__(self, path: object) -> bool:
        return str(path).startswith(self.folder + "/")

    def new_path(self) -> str:
        return f"{self.folder}/{next(self._numbers)}"

    def remove(self) -> None:
        _remove_tree(self.folder)
        os.close(self._lock)


def remove_abandoned(*parents: str) -> None:
    """Remove the stores whose supervisor was killed."""
    for parent in parents or (_disk(), SHARED_MEMORY):
        for lock in glob.glob(f"{glob.escape(parent)}/{_PREFIX}*/{_LOCK}"):
            with contextlib.suppress(OSError), open(lock, "r+b") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if file.read() == os.fsencode(abandoned := os.path.dirname(lock)):
                    _remove_tree(abandoned)


def copy_file(source: str, destination: str, limit: int | None = None) -> None:
    """Shares the blocks where the file system can. Otherwise it copies all but the holes."""
    with open(source, "rb") as old, open(destination, "wb") as new:
        status = os.fstat(old.fileno())
        try:
            fcntl.ioctl(new, _FICLONE, old.fileno())
        except OSError:
            if limit is not None and min(status.st_size, status.st_blocks * 512) > limit:
                raise TooLargeToCopy from None
            _copy_data(old.fileno(), new.fileno())
            new.truncate(status.st_size)
    os.chmod(destination, stat.S_IMODE(status.st_mode))
    os.utime(destination, ns=(status.st_atime_ns, status.st_mtime_ns))


def _copy_data(source: int, destination: int) -> None:
    position = 0
    while True:
        try:
            position = os.lseek(source, position, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:  # only a hole is left
                return
            raise
        size = os.lseek(source, position, os.SEEK_HOLE) - position
        os.lseek(destination, position, os.SEEK_SET)
        if not (sent := os.sendfile(destination, source, position, size)):
            return
        position += sent


def _disk() -> str:
    candidates = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache")]
    return os.path.realpath(next(filter(_is_usable_disk, candidates), candidates[0]))


def _is_usable_disk(folder: str) -> bool:
    """Checkpoints mustn't fill the RAM, and libraries that the program compiles must load."""
    statfs = (ctypes.c_long * 32)()
    if not os.access(folder, os.W_OK | os.X_OK) or libc.statfs(os.fsencode(folder), statfs):
        return False
    return statfs[0] != _TMPFS_MAGIC and not os.statvfs(folder).f_flag & os.ST_NOEXEC


def _remove_tree(folder: str) -> None:
    for parent, folders, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in folders):
            if not os.path.islink(path):
                os.chmod(path, 0o700)  # the program may have made it read-only
    shutil.rmtree(folder, ignore_errors=True)
