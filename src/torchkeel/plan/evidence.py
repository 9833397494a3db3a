"""What the program's processes and the supervisor tell each other, and what comes of it."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchkeel.adapters.remedies.changes import Change
from torchkeel.plan.coverage import Coverage
from torchkeel.plan.guard.report import FileChanges
from torchkeel.serving.result import Server
from torchkeel.snapshots.model import Frame, ModuleName
from torchkeel.timing.estimate import Record
from torchkeel.virtual_gpu.state.findings import Guess, Note, Overflow, Unsupported

StopReason = Literal[
    "steps", "file", "checkpoint", "upload", "time", "out_of_memory", "served", "signal", "exit"
]


class Started(NamedTuple):
    """A Python process will report when the plan ends, as long as this thread of it lives."""

    pid: int
    thread: int


class Stop(NamedTuple):
    """Asks the supervisor to end the plan. Only the first counts."""

    reason: StopReason
    line: Frame | None = None
    action: str | None = None  # what the program was about to do to a file
    path: str | None = None


class End(NamedTuple):
    """Tells every process to report. `thread` is the one that the file guard holds, or 0."""

    thread: int


class Halted(NamedTuple):
    """The process has heard that the plan ends. `line` is where it was held."""

    pid: int
    line: Frame | None


class Setup(NamedTuple):
    """What the program already does to save memory, at the moment when it ran out."""

    weight_dtype: str | None = None  # that of most parameters
    trainable_share: float = 1
    optimizers: tuple[str, ...] = ()  # their classes
    records_graph: bool = True
    is_under_autocast: bool = False
    is_evaluating: bool = False


@dataclass
class CardEvidence:
    """One process's use of one card."""

    device: int = 0
    peak_allocated: int = 0
    peak_reserved: int = 0
    snapshot: dict[str, Any] | None = None
    step_ends: list[int] = field(default_factory=list)  # the length of its trace after each step
    modules: dict[ModuleName, tuple[int, ...]] = field(default_factory=dict)  # as in Recording
    overflows: list[Overflow] = field(default_factory=list)


@dataclass
class Evidence:
    """What one process has seen. Until `is_final`, it only has the figures that a crash loses."""

    pid: int
    program: str
    rank: int | None
    is_final: bool = False
    world_size: int | None = None  # if it was planned as one rank of many
    cards: list[CardEvidence] = field(default_factory=list)  # those that it used
    foreign_cards: dict[int, int] = field(default_factory=dict)  # its peak on other ranks' cards
    steps: int = 0
    coverage: Coverage = field(default_factory=Coverage)
    calls: Record | None = field(default=None, compare=False)  # what the clock recorded
    weights_since: float | None = None  # when it first had parameters or used the GPU
    host_has_invented_values: bool = False
    host_bytes: int = 0
    until: float = field(default=0.0, compare=False)
    history_is_cut: bool = False
    has_optimizer: bool = False
    idle_optimizers: list[Frame] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    unsupported: list[Unsupported] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)
    setup: Setup = field(default_factory=Setup)
    offers: list[Change] = field(default_factory=list)  # if it was watched for remedies
    steps_since_overflow: int = 0
    batch_after_overflow: tuple[int, ...] | None = None  # the shape of the model's next input
    died_of: Literal["out_of_memory", "another_error"] | None = None
    refusal: str | None = None
    """The error that it died of, if that is how the card refuses a call."""
    lacked: Literal["launcher", "cards", "device_type"] | None = None  # as its last error suggests
    compiled_at: list[Frame] = field(default_factory=list)
    cudnn_call_bytes: int = 0
    nccl_groups: int = 0
    formats: frozenset[str] = frozenset()  # those that it used, of the ones that some cards lack
    server: Server | None = None
    outside_bytes: int = 0  # what it held from the driver at its end, past PyTorch
    withheld: list[str] = field(default_factory=list)  # calls that would have changed the hub
    versions: dict[str, str] = field(default_factory=dict)


@dataclass
class Outcome:
    """All that the supervisor knows when the program's last process has gone."""

    stop: Stop
    exit_status: int | None = None  # None if we ended it; negative for a signal
    evidence: list[Evidence] = field(default_factory=list)
    files: FileChanges = field(default_factory=FileChanges)
