"""Knows which files the program made. Any other was there before, and must stay as it is."""

import os
import stat
from collections.abc import Sequence

from torchkeel.plan.guard.caches import Caches
from torchkeel.plan.guard.changes import Change, Holds
from torchkeel.plan.guard.paths import is_within

# Names for the kernel, or for a descriptor that the program was given.
_NOT_FILES = ("/proc/", "/sys/", "/dev/fd/", "/dev/stdout", "/dev/stderr")
_FOLLOWS_LINKS = ("overwrite", "append to", "write to")


class Ledger:
    def __init__(self, caches: Caches, allowed: Sequence[str] = ()) -> None:
        self.caches = caches
        self.created: set[str] = set()
        self.weights: set[str] = set()
        self.genuine: set[str] = set()
        self.drafts: set[str] = set()  # which were to be renamed over a file of the user's
        self._allowed = [os.path.realpath(path) for path in allowed]

    def admit(self, change: Change, holds: Holds = None) -> Change | None:
        """Note a change that may go ahead, or else return the harm that it would do."""
        if change.action == "link":
            self._link(_entry(change.path), _entry(change.destination))
            return None
        if change.path.startswith(_NOT_FILES):
            return None
        follows = change.action in _FOLLOWS_LINKS
        path = os.path.realpath(change.path) if follows else _entry(change.path)
        if follows and os.path.isdir(path):  # which fails
            return None
        if not os.path.lexists(path):
            if follows or change.action == "create":
                self.created.add(path)
        elif change.action != "create" and self._is_protected(path, holds == "weights"):
            return Change(change.action, path)
        elif change.action == "rename":
            return self._rename(path, _entry(change.destination))
        if holds:
            (self.weights if holds == "weights" else self.genuine).add(path)
        elif follows:
            self.genuine.discard(path)
        return None

    def _is_protected(self, path: str, against_weights: bool) -> bool:
        """Invented weights replace nothing, not even in a cache or where writes are allowed."""
        if path in self.created:
            return False
        try:
            status = os.lstat(path)
        except OSError:
            return False
        if stat.S_IFMT(status.st_mode) not in (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK):
            return False
        is_lock = path.endswith(".lock") and status.st_size == 0
        is_allowed = any(is_within(path, allowed) for allowed in self._allowed)
        return against_weights or not (is_lock or is_allowed or path in self.caches)

    def _rename(self, source: str, destination: str) -> Change | None:
        if self._is_protected(destination, source in self.weights):
            self.drafts.add(source)
            return Change("overwrite", destination)
        replaces_an_old_file = os.path.lexists(destination) and destination not in self.created
        if replaces_an_old_file or source not in self.created:
            self.created.discard(destination)  # or we might remove it
            return None
        for paths in (self.created, self.weights, self.genuine):
            inside = paths if os.path.isdir(source) else paths & {source}
            moved = [path for path in inside if is_within(path, source)]
            # The old names stay, in case the call fails.
            paths.update([destination + path[len(source) :] for path in moved])
        return None

    def _link(self, source: str, destination: str) -> None:
        """A new name for an old file is as good a way to harm it."""
        is_new = source in self.created or source.startswith(_NOT_FILES)
        if is_new and not os.path.lexists(destination):
            self.created.add(destination)


def _entry(path: str) -> str:
    """The path's own entry in its folder, even if that is a link."""
    folder, name = os.path.split(path.rstrip("/") or "/")
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))
