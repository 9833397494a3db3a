"""Finds the control groups whose limits bind this process."""

import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple


class Cgroup(NamedTuple):
    directory: Path
    version: int


def enclosing_cgroups(controller: str, root: Path = Path("/")) -> list[Cgroup]:
    """This process's cgroup and its visible ancestors, innermost first. `root` holds proc/."""
    paths = _own_paths(controller, root)
    found: list[Cgroup] = []
    for version, mounted_group, mount_point in _mounts(controller, root):
        path = paths.get(version)
        if path is None:
            continue
        if ".." in path.parts + mounted_group.parts or not path.is_relative_to(mounted_group):
            path = mounted_group  # a namespace hides the way down, and the top still binds us
        inner = path.relative_to(mounted_group)
        found += (Cgroup(mount_point / level, version) for level in (inner, *inner.parents))
    return [group for group in dict.fromkeys(found) if os.path.isdir(group.directory)]


def read_lines(path: Path) -> list[str]:
    """The lines of a kernel file, or none where this kernel or container lacks it."""
    try:
        # Not splitlines(), which also cuts at characters that a cgroup's name may have.
        return os.fsdecode(path.read_bytes()).removesuffix("\n").split("\n")
    except OSError:
        return []


def as_number(text: str) -> int:
    """A kernel's count, or 0 for anything else, such as "max" and -1."""
    return int(text) if re.fullmatch(r"[0-9]{1,20}", text) else 0


def _own_paths(controller: str, root: Path) -> dict[int, PurePosixPath]:
    paths = {}
    for line in read_lines(root / "proc/self/cgroup"):
        match line.split(":", 2):
            case ["0", "", path]:
                paths[2] = PurePosixPath(path)
            case [_, controllers, path] if controller in controllers.split(","):
                paths[1] = PurePosixPath(path)
    return paths


def _mounts(controller: str, root: Path) -> Iterator[tuple[int, PurePosixPath, Path]]:
    for line in read_lines(root / "proc/self/mountinfo"):
        match line.split(" "):
            case [_, _, _, group, point, *_, "-", "cgroup2", _, _]:
                version = 2
            case [_, _, _, group, point, *_, "-", "cgroup", _, options] if (
                controller in options.split(",")
            ):
                version = 1
            case _:
                continue
        yield version, PurePosixPath(_unescape(group)), root / _unescape(point).lstrip("/")


def _unescape(field: str) -> str:
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), field)
