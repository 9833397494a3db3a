"""What became of the files that a planned program changed."""

from dataclasses import dataclass
from typing import Literal, NamedTuple


class Obstacle(NamedTuple):
    """Why nothing but logs stayed under one path of --allow-writes."""

    allowed: str
    path: str
    reason: str  # completes a sentence that starts with `path`


@dataclass(frozen=True)
class FileChanges:
    guard: Literal["kernel"] = "kernel"
    removed: tuple[str, ...] = ()
    """New files and folders that did not stay."""
    unchanged: tuple[str, ...] = ()
    """Old files and folders that the program changed only in its private view."""
    kept: tuple[str, ...] = ()
    """What --allow-writes let the program make, change or delete."""
    downloaded: tuple[str, ...] = ()
    obstacles: tuple[Obstacle, ...] = ()
    refusal: str | None = None
    """Why the plan had to end at a file, if it did."""
