"""How a program's view of the files differs from the real ones."""

import contextlib
import os
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.view import is_within


class Change(NamedTuple):
    path: str
    real: str  # what the program has there, or "" if it deleted the path
    is_old: bool  # whether something stands at the path on the disk

    @property
    def is_in_place(self) -> bool:
        """A new folder that is on the disk by now, since a path inside it has been kept."""
        return is_folder(self.real) and is_folder(self.path)


def find_changes(overlay: Overlay, in_detail: Collection[str] = ()) -> list[Change]:
    """A new folder is one change, followed by its contents if they concern a path `in_detail`."""
    view, found = overlay.view, list[Change]()

    def compare(path: str, real: str) -> None:
        is_old, real = os.path.lexists(path), real if os.path.lexists(real) else ""
        is_copy = is_old and overlay.originals.get(real) == path
        if real == path or not (is_old or real) or (is_copy and _is_unchanged(real, path)):
            return
        is_merged = is_folder(real) and is_folder(path)
        if not is_merged:
            found.append(Change(path, real, is_old))
        is_wanted = any(is_within(path, each) or is_within(each, path) for each in in_detail)
        if is_merged or (is_folder(real) and is_wanted and not is_old):
            with contextlib.suppress(PermissionError):
                entries = dict.fromkeys(os.listdir(path) if is_merged else (), "")
                for name, inner in (entries | dict(view.entries(real))).items():
                    compare(os.path.join(path, name), inner)

    for folder, entries in view.table.items():
        with contextlib.suppress(OSError):
            if view.path_of(folder) == folder and view.find(folder).real == folder:
                for name, real in entries.items():
                    compare(os.path.join(folder, name), real)
    return sorted(set(found))


def is_folder(real: str) -> bool:
    return os.path.isdir(real) and not os.path.islink(real)


def ancestors(path: str) -> Iterator[str]:
    while path != "/":
        yield (path := os.path.dirname(path))


def outermost(paths: Iterable[str]) -> tuple[str, ...]:
    unique = set(paths)
    return tuple(sorted(path for path in unique if unique.isdisjoint(ancestors(path))))


def _is_unchanged(copy: str, original: str) -> bool:
    """A copy keeps its original's time, so this one was opened but never written."""
    statuses = os.lstat(copy), os.lstat(original)
    return len({(each.st_mode, each.st_size, each.st_mtime_ns) for each in statuses}) == 1
