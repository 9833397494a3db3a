"""The only code that changes the real files. Whatever it writes appears whole, or not at all."""

import contextlib
import os
import shutil
from collections.abc import Container, Iterator, Sequence

from torchkeel.plan.guard.changes import Change, ancestors, is_folder
from torchkeel.plan.guard.overlay import Overlay
from torchkeel.plan.guard.store import copy_file


def add_download(overlay: Overlay, path: str) -> str | None:
    """Put the program's private file, link or folder in its real place, if that is free.

    Returns that place. The program then reads the file there, like any other of the user's.
    """
    view = overlay.view
    place = view.find(path)
    path = view.path_of(place.entry)
    if not (place.mode and overlay.is_private(place.real)) or os.path.lexists(path):
        return None
    if os.path.islink(place.real):
        target = os.readlink(place.real)
        if not os.path.exists(os.path.normpath(os.path.join(os.path.dirname(path), target))):
            return None
        os.makedirs(os.path.dirname(path), exist_ok=True)
        os.symlink(target, path)
    elif is_folder(place.real):
        apply(list(_tree(overlay, path, place.real)))
    else:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        _add_file(place.real, path)
        view.put(place, path)
        os.unlink(place.real)
    return path


def apply(changes: Sequence[Change], spent: Container[str] = ()) -> None:
    """All is staged first, since one file may be another's original, and the disk may be full.

    `changes` are sorted, and a new folder comes with its contents. Files that are `spent` won't be
    written again, so they are linked rather than copied.
    """
    drafts: dict[str, str] = {}  # of the outermost paths, which one rename each puts in place
    try:
        for path, real, _ in (change for change in changes if change.real):
            if outer := next((each for each in ancestors(path) if each in drafts), None):
                draft = drafts[outer] + path[len(outer) :]
            else:
                os.makedirs(os.path.dirname(path), exist_ok=True)
                draft = drafts[path] = _draft_beside(path)
            if os.path.islink(real):
                os.symlink(os.readlink(real), draft)
            elif os.path.isdir(real):
                os.mkdir(draft, os.stat(real).st_mode | 0o700)
            elif os.path.isfile(real):  # and no socket or named pipe
                _stage(real, draft, may_link=real in spent)
        for path, draft in drafts.items():
            if os.path.lexists(draft):
                os.replace(draft, path)
    finally:
        for draft in drafts.values():
            _remove(draft)
    for change in changes:
        if not change.real:
            _remove(change.path)


def _tree(overlay: Overlay, path: str, real: str) -> Iterator[Change]:
    yield Change(path, real, False)
    for name, inner in overlay.view.entries(real) if is_folder(real) else ():
        yield from _tree(overlay, f"{path}/{name}", inner)


def _add_file(real: str, path: str) -> None:
    """A link fails rather than replace. Across disks, the copy has no name until it is whole."""
    with contextlib.suppress(OSError):
        os.link(real, path)
        return
    try:
        unnamed = os.open(os.path.dirname(path), os.O_TMPFILE | os.O_WRONLY, 0o600)
    except OSError:  # as on NFS
        try:
            copy_file(real, draft := _draft_beside(path))
            if not os.path.lexists(path):
                os.rename(draft, path)
        finally:
            _remove(draft)
        return
    try:
        copy_file(real, link := f"/proc/self/fd/{unnamed}")
        os.link(link, path, src_dir_fd=unnamed)  # with a descriptor, Python follows the link
    finally:
        os.close(unnamed)


def _stage(real: str, draft: str, *, may_link: bool) -> None:
    if may_link:
        with contextlib.suppress(OSError):
            os.link(real, draft)
            return
    copy_file(real, draft)


def _draft_beside(path: str) -> str:
    return os.path.join(os.path.dirname(path), f".torchkeel-{os.urandom(6).hex()}.tmp")


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        (shutil.rmtree if is_folder(path) else os.unlink)(path)
