"""The files as a planned program sees them: the real ones, under a table of differences.

The table says, for a name in a folder, which real path stands there instead, or that nothing does.
A new or changed file is a path in the private folder. A renamed file is its original's path, so
renaming copies nothing. Folders are known by their real paths, which never change.
"""

import errno
import os
import stat
from collections.abc import Iterator
from typing import NamedTuple

from torchkeel.plan.guard.seccomp import failure

_MAX_LINKS = 40  # as in Linux
_MAX_REMEMBERED_FOLDERS = 10_000


class Place(NamedTuple):
    """Where a path leads."""

    folder: str  # the real path of the folder that it is in
    name: str
    real: str  # what stands there, or "" if the program deleted it
    mode: int  # 0 if nothing stands there
    is_diverted: bool  # whether the kernel, given the same path, might end up elsewhere

    @property
    def entry(self) -> str:
        return _join(self.folder, self.name)


class View:
    def __init__(self) -> None:
        self.table: dict[str, dict[str, str]] = {}
        self._positions: dict[str, tuple[str, str]] = {}  # the table, by real path
        self._remembered: dict[tuple[str, str], Place] = {}

    def copy(self) -> "View":
        other = View()
        other.table = {folder: dict(entries) for folder, entries in self.table.items()}
        other._positions = dict(self._positions)
        return other

    def put(self, place: Place, real: str) -> None:
        """Make `real` stand at a place, or nothing if it is ""."""
        entries = self.table.setdefault(place.folder, {})
        if self._positions.get(place.real) == (place.folder, place.name):
            del self._positions[place.real]
        if real == place.entry or not (real or os.path.lexists(place.entry)):
            entries.pop(place.name, None)
        else:
            entries[place.name] = real
            if real:
                self._positions[real] = (place.folder, place.name)
        if not entries:
            del self.table[place.folder]
        self._remembered.clear()

    def find(self, path: str, start: str = "/", *, follow: bool = False, thread: int = 0) -> Place:
        """Walk a path from the real folder `start`, as the kernel would, and fail as it would."""
        return self._walk(path, Place(start, ".", start, stat.S_IFDIR, False), follow, thread)

    def find_quickly(self, path: str, start: str, *, follow: bool, thread: int) -> Place:
        """For reads, which are many: it remembers the way to each folder."""
        head, _, name = path.rpartition("/")
        if not name or not head or path.startswith(("/proc/", "/dev/")):
            return self.find(path, start, follow=follow, thread=thread)
        if (folder := self._remembered.get((start, head))) is None:
            if len(self._remembered) > _MAX_REMEMBERED_FOLDERS:
                self._remembered.clear()
            folder = self.find(head + "/.", start, follow=True, thread=thread)
            self._remembered[start, head] = folder
        if name not in (".", "..") and not stat.S_ISLNK((place := self._step(folder, name)).mode):
            return place
        return self._walk(name, folder, follow, thread)

    def entries(self, folder: str) -> Iterator[tuple[str, str]]:
        """The name and the real path of each thing in a folder."""
        listed = self.table.get(folder, {})
        yield from ((name, real) for name, real in listed.items() if os.path.lexists(real))
        yield from (
            (name, _join(folder, name)) for name in os.listdir(folder) if name not in listed
        )

    def parent(self, real: str) -> str:
        return self._positions[real][0] if real in self._positions else os.path.dirname(real)

    def path_of(self, real: str) -> str:
        """The path under which the program knows a real one."""
        folder, name = self._positions.get(real) or os.path.split(real)
        return _join(self.path_of(folder), name) if name else folder

    def _walk(self, path: str, here: Place, follow: bool, thread: int) -> Place:
        names, links = _names_in_reverse(path), 0
        while names:
            name = names.pop()
            if not stat.S_ISDIR(here.mode):
                raise failure(errno.ENOTDIR if here.mode else errno.ENOENT)
            if here.real == "/proc" and name in ("self", "thread-self"):
                name = str(thread)
            here = self._step(here, name)
            if stat.S_ISLNK(here.mode) and (names or (follow and not _is_given_descriptor(here))):
                if (links := links + 1) > _MAX_LINKS:
                    raise failure(errno.ELOOP)
                target = os.readlink(here.real)
                if here.real.startswith("/proc/"):  # whose links hold real paths
                    target = self.path_of(target)
                names += _names_in_reverse(target)
                here = Place(here.folder, ".", here.folder, stat.S_IFDIR, here.is_diverted)
        if path.endswith("/") and here.mode and not stat.S_ISDIR(here.mode):
            raise failure(errno.ENOTDIR)
        return here

    def _step(self, here: Place, name: str) -> Place:
        folder, is_diverted = here.real, here.is_diverted
        if name in ("/", ".", ".."):
            real = "/" if name == "/" else folder if name == "." else self.parent(folder)
            is_diverted |= name == ".." and folder in self._positions
            return Place(real, ".", real, stat.S_IFDIR, is_diverted)
        if folder in self.table and name in self.table[folder]:
            real, is_diverted = self.table[folder][name], True
        else:
            real = _join(folder, name)
        try:
            mode = os.lstat(real).st_mode
        except FileNotFoundError:
            mode = 0
        return Place(folder, name, real, mode, is_diverted)


def is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(folder.rstrip("/") + "/")


def _join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if folder != "/" else f"/{name}"


def _names_in_reverse(path: str) -> list[str]:
    names = [name for name in reversed(path.split("/")) if name]
    return [*names, "/"] if path.startswith("/") else names


def _is_given_descriptor(link: Place) -> bool:
    """Whether it is a link like /proc/self/fd/1, to a pipe or to what is already open to write."""
    if not link.real.startswith("/proc/") or link.name in ("cwd", "root", "exe"):
        return False
    return bool(link.mode & stat.S_IWUSR) or not os.path.lexists(os.readlink(link.real))
