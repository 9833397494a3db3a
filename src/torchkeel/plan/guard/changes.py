"""A change that a process is about to make to a file."""

import os
from typing import Literal, NamedTuple

Action = Literal["create", "overwrite", "append to", "write to", "delete", "rename", "link"]
Holds = Literal["weights", "genuine"] | None  # what a file is to hold, if its writer can tell

WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class Change(NamedTuple):
    """Paths are absolute, with their links unresolved."""

    action: Action  # "create" fails or does nothing if the path exists
    path: str
    destination: str = ""  # of a rename or a hard link


def opening(path: str, flags: int) -> Change | None:
    """What `open` would do to the file, if anything."""
    is_writable = flags & (os.O_WRONLY | os.O_RDWR | os.O_TRUNC)
    if flags & os.O_CREAT and (flags & os.O_EXCL or not is_writable):
        return Change("create", path)
    if not is_writable or not (flags & os.O_CREAT or os.path.exists(path)):
        return None
    if flags & os.O_DIRECTORY:  # as with O_TMPFILE, which makes a file that has no name
        return None
    if flags & os.O_TRUNC:
        return Change("overwrite", path)
    return Change("append to" if flags & os.O_APPEND else "write to", path)
