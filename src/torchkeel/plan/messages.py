"""What the program's processes tell the supervisor. Each message has a connection of its own.

The socket is in a folder that only this user can enter, so pickles are safe here.
"""

import pickle
import signal
import socket
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from torchkeel.plan.guard.changes import Change, Holds
from torchkeel.snapshots.model import Frame
from torchkeel.virtual.findings import Guess, Overflow, Unsupported

AUDIT = "TORCHKEEL_PLAN_AUDIT"  # set if each process has to report its own changes to files
PARK = signal.SIGRTMAX - 2  # makes the thread that gets it give up the GIL, and wait for good

Ending = Literal["steps", "file", "checkpoint", "out_of_memory", "signal", "exit"]

_Socket = socket.socket  # the program may replace it


class Stop(NamedTuple):
    """Ends the plan. It is never answered, so its sender goes no further."""

    reason: Ending
    line: Frame | None = None
    change: Change | None = None


class Ask(NamedTuple):
    """Answered only if the change may go ahead."""

    change: Change
    thread: int
    holds: Holds = None


class Wait(NamedTuple):
    """Answered when the plan ends, with the thread that ended it by harming a file, or 0."""

    pid: int


class Halted(NamedTuple):
    """The process has heard that the plan ends. `line` is where it was held."""

    pid: int
    line: Frame | None


@dataclass
class Evidence:
    """What one process has seen. Until `is_final`, it only has the figures that a crash loses."""

    pid: int
    program: str
    rank: int | None
    is_final: bool = False
    world_size: int | None = None  # if it was planned as one rank of many
    device: int = 0  # the card that the figures are of
    foreign_cards: dict[int, int] = field(default_factory=dict)  # its peak on other ranks' cards
    peak_allocated: int = 0
    peak_reserved: int = 0
    steps: int = 0
    weights_since: float | None = None  # when it first had parameters or used the GPU
    host_has_invented_values: bool = False
    until: float = field(default=0.0, compare=False)
    snapshot: dict[str, Any] | None = None
    step_ends: list[int] = field(default_factory=list)  # the length of its trace after each step
    history_is_cut: bool = False
    has_optimizer: bool = False
    idle_optimizers: list[Frame] = field(default_factory=list)
    guesses: list[Guess] = field(default_factory=list)
    unsupported: list[Unsupported] = field(default_factory=list)
    overflows: list[Overflow] = field(default_factory=list)
    steps_since_overflow: int = 0
    died_of: Literal["out_of_memory", "another_error"] | None = None
    wanted_ranks: bool = False  # it died for lack of a launcher, or of a second card
    compiled_at: list[Frame] = field(default_factory=list)
    cudnn_call_bytes: int = 0
    nccl_groups: int = 0
    withheld: list[str] = field(default_factory=list)  # calls that would have changed the hub


Message = Stop | Ask | Wait | Halted | Evidence


def post(address: str, message: Message) -> socket.socket:
    connection = _Socket(socket.AF_UNIX)
    try:
        connection.settimeout(None)
        connection.connect(address)
        send(connection, message)
    except BaseException:
        connection.close()
        raise
    return connection


def send(connection: socket.socket, value: object) -> None:
    connection.sendall(pickle.dumps(value), socket.MSG_NOSIGNAL)


def receive(connection: socket.socket) -> Any:
    """Raises EOFError if the other side has gone."""
    with connection.makefile("rb") as file:
        return pickle.load(file)
