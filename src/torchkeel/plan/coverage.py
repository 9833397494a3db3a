"""How much of a program's whole run a plan has seen."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from torchkeel.snapshots.model import Frame

Stage = Literal["largest_batch", "evaluation"]
GapKind = Literal["branch", "swallowed", "irregular", "unmeasured", "gathered", "dropped", "growth"]


class Gap(NamedTuple):
    """Something that the real run may do on the card, which the plan neither ran nor bounded."""

    kind: GapKind
    line: Frame
    detail: str = ""


@dataclass
class LoaderCoverage:
    """One pass over a DataLoader, for training or for an evaluation."""

    line: Frame  # where the program reads it
    batches: int | None = None  # in the whole pass; None if its end is unknown
    measured: int = 0  # how many of them were looked at
    shapes: Literal["fixed", "same_so_far", "varied"] = "same_so_far"
    largest_shape: tuple[int, ...] | None = None  # of the largest tensor in the largest batch
    error: str | None = None  # what the loader raised while the plan looked ahead
    served: int = 0  # the batches that the program was given
    per_step: int = 1
    workers: int = 0
    loading_seconds: float | None = None  # that one worker takes for a batch, on this machine
    is_shortened: bool = False
    has_missed_batches: bool = False  # that were skipped without being measured
    gathered_bytes: int = 0  # what a shortened loop keeps on the card in all


@dataclass
class Coverage:
    """Steps count from 1. Without look-ahead, it stays empty."""

    look_ahead_seconds: float = 0
    training: list[LoaderCoverage] = field(default_factory=list)
    evaluations: list[LoaderCoverage] = field(default_factory=list)
    unread_loaders: list[Frame] = field(default_factory=list)  # where each was made
    gaps: list[Gap] = field(default_factory=list)
    unfinished_at: Frame | None = None  # work that lay ahead when the plan ended the program
    failed_at: Frame | None = None  # the user's line, if the program died of an error
    ordinary_steps: int | None = None  # the steps before the plan first skipped any
    timed_steps: range | None = None  # those that are like most of the real run's
    mean_step_seconds: float | None = None  # over all the data, if its batches vary
    skipped_steps: int = 0
    uncopied_bytes: int = 0  # the most that skipped iterations would have gathered on the host
    dropped_batches: int = 0  # that ran out of memory, and that the program went on without
    has_skipped: bool = False
    has_endless_loop: bool = False
    has_begun_another_epoch: bool = False
    has_saved_a_checkpoint: bool = False
    stage_at_overflow: Stage | None = None

    def is_ordinary(self, step: int) -> bool:
        return step > 1 and (self.timed_steps is None or step in self.timed_steps)
