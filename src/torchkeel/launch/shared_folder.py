"""Keeps the nodes of one job, each under its own `run`, from overwriting one another's files.

They can't ask one another whether they share a folder, so they look. Rank 0 keeps an empty marker
beside each output from its start until the output is written. A node that finds the marker, or a
file that has changed since it was launched, has to choose another name.
"""

import contextlib
import os
from collections.abc import Iterator


def fingerprint(path: str) -> str | None:
    """Changes whenever the file is replaced. It needs no clock, on which nodes may disagree."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return f"{status.st_ino} {status.st_mtime_ns}"


def reserve(path: str) -> bool:
    """False if someone else has."""
    try:
        os.close(os.open(_marker(path), os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666))
    except OSError as error:  # any other failure is better reported for the output itself
        return not isinstance(error, FileExistsError)
    return True


@contextlib.contextmanager
def claim(path: str, known: str | None, has_rank_0: bool) -> Iterator[bool]:
    """Whether the block may replace `path`, whose fingerprint was last `known` to be that."""
    if not (reserve(path) or has_rank_0):
        yield False
        return
    try:
        yield fingerprint(path) in (known, None)
    finally:
        with contextlib.suppress(OSError):
            os.unlink(_marker(path))


def _marker(path: str) -> str:
    folder, name = os.path.split(path)
    return os.path.join(folder, f".{name}.torchkeel")
