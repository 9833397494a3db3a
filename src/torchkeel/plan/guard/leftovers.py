"""Removes what a plan made that may hold invented weights, so that no real run resumes from it.

Weights can be written in any format and by any route, so this doesn't look for them. It keeps what
is known to be something else: text, pictures, and what was written before there were weights.
"""

import contextlib
import os
import re
import stat
from collections.abc import Container, Iterable

from torchkeel.plan.guard.caches import is_within
from torchkeel.plan.guard.ledger import Ledger

_SAMPLE_BYTES = 8192
_NO_WEIGHTS = re.compile(r"\.(png|jpe?g|gif|pdf|pyc|so|o|json\.gz|txt|log|csv|jsonl?)$")
_WEIGHTS = re.compile(r"\.(pt|pth|ckpt|safetensors|distcp)$")
_TRACKER_LOG = re.compile(r"/events\.out\.tfevents\.[^/]*$")
_MAPPED_DATASET = re.compile(r"/cache-[^/]*\.arrow$")  # which `datasets` would trust next time
# The names that tempfile, its Rust namesake, multiprocessing and PyTorch's shared memory make up.
_TEMPORARY = re.compile(r"/(tmp\w{8}|\.tmp\w{6}|pymp-\w{8})(?=/|$)")
_SHARED_MEMORY = re.compile(r"/dev/shm/(torch_|sem\.|psm_|pym)")
_CHECKPOINT_FOLDER = re.compile(r"check_?point|ckpt|step|epoch|iter|best|last|final|\d", re.I)


def remove_leftovers(
    ledger: Ledger, *, weights_since: float | None, weights: Container[str], genuine: Container[str]
) -> list[str]:
    """Returns what the user would miss, outermost paths only.

    `weights` and `genuine` are the files whose writers told us which they are.
    """
    made = {path for path in ledger.created if os.path.lexists(path)}
    suspects = {
        path
        for path in made
        if path in weights or (path not in genuine and _is_suspect(path, ledger, weights_since))
    }
    # Trainers resume from the newest folder, and would fail on one that has lost its weights.
    folders = {_checkpoint_folder(path, made) for path in suspects} - {""}
    doomed = suspects | {path for path in made if any(is_within(path, f) for f in folders)}
    doomed |= {path for path in made if os.path.realpath(path) in doomed}
    doomed |= set(filter(_TRACKER_LOG.search, made))
    removed = _remove(doomed)
    return sorted(path for path in removed if os.path.dirname(path) not in removed)


def remove_temporaries(ledger: Ledger) -> None:
    """Tidy up after a program that was given no time to."""
    _remove(
        path
        for path in ledger.created
        if any(path[: at.end()] in ledger.created for at in _TEMPORARY.finditer(path))
        or _SHARED_MEMORY.match(path)
    )


def _is_suspect(path: str, ledger: Ledger, weights_since: float | None) -> bool:
    if weights_since is None or _NO_WEIGHTS.search(path):
        return False
    if path in ledger.caches and not _MAPPED_DATASET.search(path):
        return False
    try:
        status = os.lstat(path)
        # The clock of a file system is coarse, and may be another machine's.
        if not stat.S_ISREG(status.st_mode) or status.st_ctime < weights_since - 0.01:
            return False
        with open(path, "rb") as file:
            return bool(_WEIGHTS.search(path)) or b"\0" in file.read(_SAMPLE_BYTES)
    except OSError:
        return False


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
