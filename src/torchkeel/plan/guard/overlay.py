"""Carries out a program's changes to files without touching any file that it didn't make.

Each method does to the view what its system call would do to the disk, and fails as that would.
"""

import contextlib
import errno
import os
import stat
from collections.abc import Iterable

from torchkeel.plan.guard.call import Refusal
from torchkeel.plan.guard.seccomp import failure
from torchkeel.plan.guard.store import (
    MAX_COPY_BYTES,
    SHARED_MEMORY,
    Store,
    TooLargeToCopy,
    copy_file,
)
from torchkeel.plan.guard.view import Place, View, is_within


class Overlay:
    def __init__(self, cache_folders: Iterable[str], base: "Overlay | None" = None) -> None:
        """Inside the `cache_folders`, which are torchkeel's own, changes are real.

        It starts with the view of a `base`, whose private files are old ones here.
        """
        self.view: View = base.view.copy() if base else View()
        self.store = Store()
        self.scratch: str = base.scratch if base else self.store.new_path()  # for adapters' files
        os.makedirs(self.scratch, exist_ok=True)
        self.appended: set[str] = set()  # private files that were opened as logs are
        self.originals: dict[str, str] = {}  # what each private copy began as
        self.temporary: set[str] = set(base.temporary if base else ())  # as mkstemp makes them
        self._memory_store: Store | None = None  # so that shared memory stays in RAM
        self._cache_prefixes = tuple(f"{folder}/" for folder in cache_folders)

    def is_private(self, real: str) -> bool:
        return real in self.store or real in (self._memory_store or ())

    def is_own(self, real: str) -> bool:
        """Whether the program may really change it."""
        return self.is_private(real) or real.startswith((*self._cache_prefixes, "/proc/", "/sys/"))

    def is_of_the_plan(self, real: str) -> bool:
        return self.is_private(real) or is_within(real, self.scratch)

    def swap_stores(self, other: "Overlay") -> None:
        """With a new overlay that is based on this one, it freezes the files so far for that."""
        self.store, other.store = other.store, self.store
        self._memory_store, other._memory_store = other._memory_store, self._memory_store

    def discard_all(self) -> None:
        for store in filter(None, (self.store, self._memory_store)):
            store.remove()

    def reserve(self, place: Place) -> str:
        """The real path at which to make a new entry. Two that race for a name get the same."""
        if place.mode:
            raise failure(errno.EEXIST)
        _check_writable(place.folder)
        if self.is_private(place.real) or self._is_cached(place):
            return place.real
        real = self.store_for(place.folder).new_path()
        self.view.put(place, real)
        return real

    def store_for(self, folder: str) -> Store:
        if folder != SHARED_MEMORY:
            return self.store
        self._memory_store = self._memory_store or Store(SHARED_MEMORY)
        return self._memory_store

    def make_writable(self, place: Place, action: str, *, keep_content: bool = True) -> str:
        """Returns the real path to change, which is a private copy if the file is an old one."""
        if self.is_own(place.real):
            return place.real
        copy = self.store_for(place.folder).new_path()
        if keep_content:
            try:
                copy_file(place.real, copy, MAX_COPY_BYTES)
            except TooLargeToCopy:
                reason = f"it is too large for a private copy (over {MAX_COPY_BYTES >> 30} GiB)"
                raise Refusal(action, self.view.path_of(place.entry), reason) from None
            except OSError as error:
                reason = f"its private copy could not be made ({error.strerror})"
                raise Refusal(action, self.view.path_of(place.entry), reason) from None
            self.originals[copy] = place.real
        else:
            open(copy, "x").close()
        os.chmod(copy, stat.S_IMODE(place.mode) | _access_as_owner(place.real))
        self.view.put(place, copy)
        return copy

    def remove(self, place: Place, *, is_folder: bool) -> None:
        self._check_removable(place, is_folder=is_folder)
        self._discard(place)
        self.view.put(place, "")

    def rename(self, source: Place, target: Place) -> None:
        if not source.mode:
            raise failure(errno.ENOENT)
        if "." in (source.name, target.name):
            raise failure(errno.EBUSY)
        if self._is_cached(source) != self._is_cached(target):
            raise failure(errno.EXDEV)  # and the program copies, as between two disks
        if self._is_cached(source):
            os.rename(source.real, target.real)
            return
        if target.mode and os.path.samestat(os.lstat(source.real), os.lstat(target.real)):
            return
        if self._holds(source.real, target.folder):
            raise failure(errno.EINVAL)
        if target.mode and self._holds(target.real, source.folder):
            raise failure(errno.ENOTEMPTY)
        _check_writable(source.folder)
        _check_writable(target.folder)
        if target.mode:
            self._check_removable(target, is_folder=stat.S_ISDIR(source.mode))
            self._discard(target)
        self.temporary.discard(source.real)
        self.view.put(source, "")
        self.view.put(target, source.real)

    def link(self, source: Place, target: Place) -> None:
        if target.mode:
            raise failure(errno.EEXIST)
        is_descriptor = source.real.startswith("/proc/")  # of a file made with O_TMPFILE
        if stat.S_ISLNK(source.mode) and not is_descriptor:
            os.symlink(os.readlink(source.real), self.reserve(target))
            return
        if not (stat.S_ISREG(source.mode) or is_descriptor):
            raise failure(errno.EPERM)
        real = self.make_writable(source, "link")
        # Only with a folder's descriptor, which an absolute path ignores, does Python follow links.
        os.link(real, self.reserve(target), src_dir_fd=0)

    def _is_cached(self, place: Place) -> bool:
        return place.real == place.entry and place.real.startswith(self._cache_prefixes)

    def _check_removable(self, place: Place, *, is_folder: bool) -> None:
        if not place.mode:
            raise failure(errno.ENOENT)
        if is_folder != stat.S_ISDIR(place.mode):
            raise failure(errno.ENOTDIR if is_folder else errno.EISDIR)
        if place.name == ".":
            raise failure(errno.EINVAL)
        _check_writable(place.folder)
        if is_folder and any(self.view.entries(place.real)):
            raise failure(errno.ENOTEMPTY)

    def _discard(self, place: Place) -> None:
        if self.is_own(place.real):
            self.temporary.discard(place.real)
            with contextlib.suppress(OSError):
                (os.rmdir if stat.S_ISDIR(place.mode) else os.unlink)(place.real)

    def _holds(self, folder: str, real: str) -> bool:
        while real not in (folder, "/"):
            real = self.view.parent(real)
        return real == folder


def _check_writable(folder: str) -> None:
    if not os.access(folder, os.W_OK | os.X_OK):
        raise failure(errno.EROFS if os.statvfs(folder).f_flag & os.ST_RDONLY else errno.EACCES)


def _access_as_owner(real: str) -> int:
    """We own a copy, so what a group's permissions allowed has to be allowed to the owner."""
    if os.stat(real).st_uid == os.geteuid():
        return 0
    return stat.S_IRUSR * os.access(real, os.R_OK) | stat.S_IWUSR * os.access(real, os.W_OK)
