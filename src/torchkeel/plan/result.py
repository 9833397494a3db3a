"""The result of a plan. The terminal, the JSON and the page are views of it."""

from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from torchkeel.adapters.remedies.changes import Change, Code, Effect, Part
from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.allowances import Allowance
from torchkeel.plan.coverage import Coverage
from torchkeel.plan.evidence import Setup, Stop
from torchkeel.plan.guard.report import FileChanges
from torchkeel.plan.job import Job, whole_seconds
from torchkeel.serving.result import Server
from torchkeel.snapshots.model import Frame, ModuleName, Snapshot
from torchkeel.timing.estimate import Timing
from torchkeel.virtual_gpu.state.findings import Guess, Note, Overflow, Unsupported


class Verdict(str, Enum):
    """From the weakest claim on the result to the strongest."""

    FITS = "fits"
    CANNOT_TELL = "cannot_tell"
    FAILED = "failed"
    DOES_NOT_FIT = "does_not_fit"


class Reason(NamedTuple):
    """Why the verdict is not "fits"."""

    verdict: Verdict
    code: str
    text: str
    line: Frame | None = None


@dataclass(frozen=True)
class PlannedDevice:
    """One process's use of one card."""

    device: int
    pid: int | None
    rank: int | None
    program: str | None
    verdict: Verdict
    steps: int
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    allowances: tuple[Allowance, ...]
    nccl_groups: int
    needed_bytes: int
    headroom_bytes: int | None  # None if the job's peak may be yet to come
    growth_bytes_per_step: int
    timing: Timing | None  # None if the plan didn't finish, or the card's profile has no rates
    out_of_memory: tuple[Overflow, ...]
    history_is_cut: bool
    snapshot: Snapshot | None = field(repr=False, compare=False)
    analysis: DeviceAnalysis | None = field(repr=False, compare=False)

    @property
    def was_refused(self) -> bool:
        """Whether the program got an out-of-memory error."""
        return any(each.raised for each in self.out_of_memory)

    @property
    def step_seconds(self) -> float | None:
        return self.timing.step_seconds if self.timing else None


@dataclass(frozen=True)
class Shortfall:
    """Of the fullest card of a job that doesn't fit, or only just."""

    asked_by: ModuleName | None  # for the first request that didn't fit
    parts: dict[Part, int]  # of the whole job's peak, largest first
    room_bytes: int  # what the allocator may reserve for the job to fit with ease
    promising: tuple[Code, ...]  # the changes that could matter
    ruled_out: frozenset[Code]  # those that the job has made, or has no use for
    expandable_settings: str | None  # the allocator's, with expandable segments, if it lacks them
    expandable_bytes: int | None  # what the job then needs, if that is enough to fit
    is_sharded: bool


@dataclass(frozen=True)
class Remedy:
    """Some changes, and the plan of the program with them."""

    changes: tuple[Code, ...]
    summaries: tuple[str, ...]
    how: tuple[str, ...]
    effect: Effect
    verdict: Verdict
    has_room: bool  # it fits, or the only doubts are not about the memory that it took
    doubt: str | None
    failure: str | None
    needed_bytes: int | None  # None if the program failed
    step_seconds: float | None
    cards_that_would_do: tuple[DeviceProfile, ...] | None = field(repr=False)


@dataclass(frozen=True)
class Plan:
    """Its fields follow the keys of the JSON: see docs/formats.md."""

    verdict: Verdict
    reasons: tuple[Reason, ...]  # the strongest first
    card: DeviceProfile = field(repr=False)
    price_per_hour: float | None  # of one card
    rank: int | None
    world_size: int | None
    steps: int
    coverage: Coverage
    setup: Setup = field(repr=False)
    stop: Stop
    exit_status: int | None  # None if the plan ended the program; negative for a signal
    devices: tuple[PlannedDevice, ...]  # the fullest first; one of zeros if the GPU was not used
    # Smallest first. None if the program didn't get to show all that it needs.
    cards_that_would_do: tuple[DeviceProfile, ...] | None = field(repr=False)
    recovered_batch_shape: tuple[int, ...] | None
    host_memory_bytes: int
    versions: dict[str, str]
    notes: tuple[Note, ...]
    guesses: tuple[Guess, ...]
    unsupported: tuple[Unsupported, ...]
    compiled_at: tuple[Frame, ...]
    withheld: tuple[str, ...]
    files: FileChanges
    shortfall: Shortfall | None = field(default=None, repr=False)
    remedies: tuple[Remedy, ...] | None = None  # the best first; None unless they were asked for
    offers: tuple[Change, ...] = field(default=(), repr=False)  # all that could be planned
    server: Server | None = None
    all_steps: int | None = field(default=None, repr=False)  # if the plan saw the job's end
    total_steps: int | None = field(default=None, repr=False)  # if the user gave them

    @property
    def fits(self) -> bool:
        return self.verdict is Verdict.FITS

    @property
    def lone_server(self) -> Server | None:
        """The server, if the verdict is about it, and not about training that goes on beside it."""
        return None if self.steps or self.verdict is Verdict.FAILED else self.server

    @property
    def card_count(self) -> int:
        """How many cards the whole job takes."""
        return self.world_size or len({device.device for device in self.devices})

    @property
    def timing(self) -> Timing | None:
        """That of the slowest device."""
        timings = (device.timing for device in self.devices if device.timing)
        return max(timings, key=lambda timing: timing.seconds, default=None)

    @property
    def job(self) -> Job | None:
        """The whole run, with its evaluations. None if its length or its time is unknown."""
        timings = [(each.pid, each.timing) for each in self.devices if each.timing]
        steps = self.all_steps if self.total_steps is None else self.total_steps
        if steps is None or self.timing is None:
            return None
        if self.all_steps is not None:
            seconds = whole_seconds(timings) * (steps / self.all_steps if self.all_steps else 1)
        else:
            seconds = steps * self.timing.seconds
        return Job(steps, seconds, self.cost_of(seconds))

    def cost_of(self, seconds: float) -> float | None:
        """What the job's cards cost for that long, if a price was given."""
        price = self.price_per_hour
        return None if price is None else price * self.card_count * seconds / 3600
