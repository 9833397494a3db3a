"""What to plan."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from torchkeel.adapters.remedies.edits import Edit
from torchkeel.base.errors import InputError, UnsupportedError, UsageError
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.ranks import choose_rank
from torchkeel.serving.workload import Workload
from torchkeel.virtual_gpu.bridge.native import MAX_DEVICES

LOOK_AHEAD_SECONDS = 10.0  # what a plan takes unless it is given a number of steps


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    profile: DeviceProfile
    steps: int | None = 5  # None lets the program run to its end
    # The seconds to spend on looking through a loop's data. With any, the plan goes past `steps`
    # to the program's end, skipping what repeats.
    look_ahead: float = 0
    conf: str | None = None
    keep_going: bool = False
    allow_writes: Sequence[str] = ()
    rank: int = 0
    world_size: int | None = None  # if None, a launcher may tell
    cards: int = 1  # that one process sees
    price_per_hour: float | None = None  # of one card
    total_steps: int | None = None  # of the whole job, if the user knows better than the plan
    remedies: bool = False
    verbose: bool = False  # then the program's tracebacks are whole
    # These two are for the trials that look for remedies.
    watches: bool = False  # for what could be changed
    edits: tuple[Edit, ...] = ()
    workload: Workload | None = None  # for a server
    stdin: int | None = None  # the descriptors of the program's streams, if not ours
    stdout: int | None = None
    stderr: int | None = None

    def check(self) -> None:
        """Refuse now what would otherwise go wrong after a long wait."""
        if sys.platform != "linux":
            raise UnsupportedError("`torchkeel plan` needs Linux")
        if "" in self.allow_writes:
            raise UsageError("--allow-writes needs the name of a file or folder")
        python, script, *_ = *self.command, "-"
        is_script = python == sys.executable and not script.startswith("-")
        if is_script and not os.path.exists(script):
            hint = "; to run a command, put -- before it" if shutil.which(script) else ""
            raise InputError(f"can't run {script}: there is no such file{hint}")
        if self.cards > MAX_DEVICES:
            raise UsageError(f"a process can have {MAX_DEVICES} cards at most, not {self.cards:,}")
        if self.cards > 1 and self.world_size:
            raise UsageError(
                "choose one: --cards is for one process that uses several cards, and --world-size "
                "for a job with one process for each card"
            )
        if self.profile.kind == "slice" and max(self.cards, self.world_size or 1) > 1:
            raise UsageError("a job can use only one MIG slice; choose a whole card")
        if self.world_size:
            choose_rank(self.rank, self.world_size)
        elif self.rank and is_script:
            raise UsageError("--rank needs --world-size, or a launcher such as torchrun")
