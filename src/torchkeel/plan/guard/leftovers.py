"""Removes what a plan made that may hold invented weights, so that no real run resumes from it.

Weights can be written in any format and by any route, so this doesn't look for them. It keeps what
is known to be something else: text, pictures, and what was written before there were weights.
"""

import contextlib
import os
import re
import stat
from collections.abc import Iterable

from torchkeel.plan.guard.ledger import Ledger
from torchkeel.plan.guard.paths import is_within

_SAMPLE_BYTES = 8192
_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp)$")
_NO_WEIGHTS = re.compile(r"\.(png|jpe?g|gif|pdf|pyc|so|o|json\.gz|txt|log|csv|jsonl?)$")
_MEMORY_SNAPSHOT = re.compile(rb"\x80.{,24}segments", re.DOTALL)
_TRACKER_LOG = re.compile(r"/events\.out\.tfevents\.[^/]*$")
_MAPPED_DATASET = re.compile(r"/cache-[^/]*\.arrow$")  # which `datasets` would trust next time
_CHECKPOINT_FOLDER = re.compile(r"check_?point|ckpt|step|epoch|iter|best|last|final|\d", re.I)
# The names that tempfile, its Rust namesake and multiprocessing make up.
_TEMPORARY = re.compile(r"/(tmp\w{8}|\.tmp\w{6}|pymp-\w{8})(?=/|$)")
_SHARED_MEMORY = re.compile(r"/dev/shm/(torch_|sem\.|psm_|pym)")


def remove_temporaries(ledger: Ledger, *, was_killed: bool) -> None:
    """Tidy up for a program that had no time to. Its tracker of shared memory never has."""
    made = ledger.created

    def is_temporary(path: str) -> bool:
        return any(path[: found.end()] in made for found in _TEMPORARY.finditer(path))

    _remove(filter(_SHARED_MEMORY.match, made))
    if was_killed:
        _remove([*filter(is_temporary, made), *(ledger.drafts & made)])


def remove_checkpoints(ledger: Ledger, since: float | None, *, any_format: bool) -> list[str]:
    """Returns the outermost paths that it removed.

    There were no weights before `since`. Unless invented values reached the host (`any_format`),
    only a file that is named like a checkpoint can be one.
    """
    made = {path for path in ledger.created if os.path.lexists(path)}
    unknown = () if since is None else made - ledger.genuine
    suspects = ledger.weights | {
        path
        for path in unknown
        if (any_format or _WEIGHTS.search(path)) and _may_hold_weights(path, ledger, since or 0)
    }
    # Trainers resume from the newest folder, and would fail on one that has lost its weights.
    folders = {_checkpoint_folder(path, made) for path in suspects} - {""}
    doomed = {p for p in made if p in suspects or any(is_within(p, f) for f in folders)}
    doomed |= {path for path in made if os.path.realpath(path) in doomed}
    removed = _remove([*doomed, *filter(_TRACKER_LOG.search, made)])
    return sorted(path for path in removed if os.path.dirname(path) not in removed)


def _may_hold_weights(path: str, ledger: Ledger, since: float) -> bool:
    if _NO_WEIGHTS.search(path) or (path in ledger.caches and not _MAPPED_DATASET.search(path)):
        return False
    try:
        status = os.lstat(path)
        if not stat.S_ISREG(status.st_mode) or status.st_ctime < since:
            return False
        with open(path, "rb") as file:
            start = file.read(_SAMPLE_BYTES)
    except OSError:
        return False
    return bool(_WEIGHTS.search(path)) or not (_is_text(start) or _MEMORY_SNAPSHOT.match(start))


def _is_text(start: bytes) -> bool:
    # The sample may end in the middle of a character.
    return b"\0" not in start and len(start.decode(errors="ignore").encode()) >= len(start) - 3


def _checkpoint_folder(path: str, made: set[str]) -> str:
    """The new folder that is one checkpoint, of which this file is a part; or else ""."""
    folder = os.path.dirname(path)
    is_one = _CHECKPOINT_FOLDER.search(os.path.basename(folder)) or path.endswith(".safetensors")
    return folder if is_one and folder in made else ""


def _remove(paths: Iterable[str]) -> set[str]:
    """A folder that someone else has put a file in stays."""
    removed = set()
    for path in sorted(paths, reverse=True):
        with contextlib.suppress(OSError):
            (os.rmdir if stat.S_ISDIR(os.lstat(path).st_mode) else os.unlink)(path)
            removed.add(path)
    return removed
