"""Decides what stays under the paths of --allow-writes.

A path's changes stay together. If one of them can't, the others may be half of something, such as
a checkpoint's folder without its weights, so only logs stay.

What was finished before anything invented could be written is kept unseen. Later, weights may be in
any format, so a file must be recognised as a record: text, a picture, a database or a snapshot.
"""

import contextlib
import os
import re
import stat
import time
from collections.abc import Collection, Iterator, Sequence

from torchkeel.plan.guard import publishing
from torchkeel.plan.guard.changes import Change, ancestors, is_folder
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.report import Obstacle
from torchkeel.plan.guard.view import is_within

_BLOCK_BYTES = 1 << 20
# PNG, JPEG, GIF, PDF, a database, a pickled memory snapshot, and TensorBoard's events.
_BINARY_RECORD = re.compile(
    rb"(?s)\x89PNG|\xff\xd8\xff|GIF8|%PDF|SQLite format 3|\x80.{,24}segments|.{,32}brain\.Event"
)
_JOURNAL = re.compile(r"-(journal|wal|shm)$")  # SQLite's, without which its database isn't whole
_MANY_FLOATS = re.compile(rb"(?<![\d.])(?:\d+\.\d+(?:[eE][-+]?\d+)?[-\s,;\[\]()]+){16}")
_TABLE_HEADER = re.compile(rb'"?[A-Za-z][^\n\[{]*\n')


class Keeper:
    def __init__(self, overlay: Overlay, allowed: Sequence[str]) -> None:
        self.allowed = sorted({os.path.realpath(path) for path in allowed}, reverse=True)
        self._overlay, self._started = overlay, time.time()
        self._early: dict[str, tuple[int, int]] | None = None  # each file at the first invention
        self._hollow: set[str] = set()
        self._hollow_sizes: set[int] = set()  # by which copies are known

    @property
    def has_seen_an_invention(self) -> bool:
        return self._early is not None

    def note_invention(self) -> None:
        if self._early is None:
            self._early = {}
            for entries in self._overlay.view.table.values():
                for real in entries.values():
                    with contextlib.suppress(OSError):
                        self._early[real] = _version(real)

    def withhold(self, path: str) -> None:
        self._hollow.add(path)
        with contextlib.suppress(OSError):
            if (size := os.lstat(self._overlay.view.find(path).real).st_size) > _BLOCK_BYTES:
                self._hollow_sizes.add(size)

    def is_untainted(self, real: str) -> bool:
        """Whether a file was finished before anything invented could get into it."""
        if os.lstat(real).st_size in self._hollow_sizes:
            return False
        is_early = self._early is None or self._early.get(real) == _version(real)
        return is_early or not self._overlay.is_private(real)

    def keep(
        self, changes: Sequence[Change], unfinished: Collection[str], *, was_cut: bool
    ) -> tuple[list[Change], list[Obstacle]]:
        """Apply and return the changes that may stay. `unfinished` files were still open, and
        `was_cut` says that the plan may have ended in the middle of a series of changes.
        """
        kept, obstacles, left = list[Change](), list[Obstacle](), set(changes)
        for root in self.allowed:  # the innermost first, so that each is judged alone
            own = sorted(change for change in left if _belongs(change.path, root))
            left.difference_update(own)
            own = [change for change in own if not change.is_in_place]
            faults = {c.path: why for c in own if (why := self._fault(c, root, unfinished))}
            if own and was_cut and not faults:
                faults[root] = "may be unfinished, since the plan was cut short"
            staying = list(self._logs(own, root, faults)) if faults else own
            try:
                publishing.apply(staying, self._overlay.store)
                kept += staying
            except OSError as error:
                faults = {root: f"could not be written ({error.strerror})"}
                staying = []
            if len(staying) < len(own):
                obstacles.append(Obstacle(root, *min(faults.items())))
        return kept, obstacles

    def _fault(self, change: Change, root: str, unfinished: Collection[str]) -> str | None:
        try:
            old = change.is_old and self._fault_of_old(change, root)
            return old or self._fault_of_new(change, root, unfinished)
        except OSError as error:
            return f"could not be read ({error.strerror})"

    def _fault_of_new(self, change: Change, root: str, unfinished: Collection[str]) -> str | None:
        path, real, _ = change
        if real and os.path.islink(real):
            target = self._overlay.view.find(path, follow=True)
            is_kept = is_within(self._overlay.view.path_of(target.entry), root)
            if not target.mode or (self._overlay.is_private(target.real) and not is_kept):
                return "is a link to something that doesn't stay"
        elif os.path.isfile(real):
            if not self._hollow.isdisjoint((path, *ancestors(path))):
                return "stands for weights that were not downloaded"
            if not self.is_untainted(real) and not _is_record(real, path):
                return "may hold invented weights"
            if real in unfinished and not _is_record(real, path):
                return "was still being written"
        return None

    def _fault_of_old(self, change: Change, root: str) -> str | None:
        if change.real and is_folder(change.path) != is_folder(change.real):
            return "would turn from a file into a folder, or back"
        for path in _files_under(change.path):
            if os.lstat(path).st_ctime > self._started:
                return "was changed by someone else meanwhile"
            if not _belongs(self._overlay.view.path_of(path), root):
                return "was moved to a place that doesn't stay"
            if not _is_record(path, path):
                return "would be lost, and may be a real checkpoint"
        return None

    def _logs(self, changes: list[Change], root: str, faults: Collection[str]) -> Iterator[Change]:
        """Files that were appended to, or written both before the first invention and after."""
        overlay = self._overlay
        # A trainer resumes from the newest folder, and would fail on one that has lost its weights.
        broken = {os.path.dirname(path) for path in faults} - {root}
        broken &= {change.path for change in changes}
        for change in changes:
            path, real, is_old = change
            if not os.path.isfile(real) or self._fault(change, root, {real}):
                continue
            grew = real in (self._early or ()) and not self.is_untainted(real)
            is_log = real in overlay.appended or (grew and _is_text(real))
            loses_nothing = not is_old or overlay.originals.get(real) == path
            if is_log and loses_nothing and broken.isdisjoint(ancestors(path)):
                yield change


def _belongs(path: str, root: str) -> bool:
    return is_within(path, root) or _JOURNAL.sub("", path) == root


def _version(real: str) -> tuple[int, int]:
    status = os.lstat(real)
    return status.st_size, status.st_mtime_ns


def _files_under(path: str) -> Iterator[str]:
    if is_folder(path):
        for name in os.listdir(path):
            yield from _files_under(f"{path}/{name}")
    else:
        yield path


def _is_record(real: str, path: str) -> bool:
    if not stat.S_ISREG(os.lstat(real).st_mode):
        return False
    with open(real, "rb") as file:
        is_known = _BINARY_RECORD.match(file.read(64)) or _JOURNAL.search(path)
    return bool(is_known) or _is_text(real)


def _is_text(real: str) -> bool:
    """Rows of bare numbers don't count, since weights can be written that way."""
    with open(real, "rb") as file:
        block = file.read(_BLOCK_BYTES)
        is_table = bool(_TABLE_HEADER.match(block))
        while block:
            if b"\0" in block or (not is_table and _MANY_FLOATS.search(block)):
                return False
            block = file.read(_BLOCK_BYTES)
    return True
