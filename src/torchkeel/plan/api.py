"""`torchkeel plan` as a Python function."""

import os
from collections.abc import Sequence
from typing import Literal

from torchkeel.base.errors import UsageError
from torchkeel.hardware.catalog import find_profile
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.launch.program import command_for
from torchkeel.plan.answer import answer
from torchkeel.plan.request import LOOK_AHEAD_SECONDS, Request
from torchkeel.plan.result import Plan
from torchkeel.serving.workload import parse_workload

_Word = str | os.PathLike[str] | int | float


def make_plan(
    program: str | os.PathLike[str] | Sequence[_Word],
    device: str | DeviceProfile,
    *,
    steps: int | Literal["all"] | None = None,
    look_ahead: float = LOOK_AHEAD_SECONDS,
    total_steps: int | None = None,
    requests: str | os.PathLike[str] | None = None,
    price_per_hour: float | None = None,
    world_size: int | None = None,
    rank: int = 0,
    cards: int = 1,
    conf: str | None = None,
    keep_going: bool = False,
    remedies: bool = False,
    verbose: bool = False,
    allow_writes: Sequence[str | os.PathLike[str]] = (),
) -> Plan:
    """Run a program on a virtual GPU, in processes of its own, and return the verdict.

    `program` is a script or a notebook, or a list of the words that follow the options of
    `torchkeel plan`, such as `["train.py", "--batch-size", 8]` or `["-m", "train"]`. The other
    arguments are that command's options. Several threads may call this at once.
    """
    counts = {"steps": None if steps == "all" else steps, "world_size": world_size, "cards": cards}
    for name, value in (counts | {"total_steps": total_steps}).items():
        if value is not None and not (isinstance(value, int) and value > 0):
            raise UsageError(f"{name} must be a whole number above 0, not {value!r}")
    if not (isinstance(rank, int) and rank >= 0):
        raise UsageError(f"rank must be a whole number from 0 up, not {rank!r}")
    if not look_ahead >= 0:
        raise UsageError(f"look_ahead must be a number of seconds, not {look_ahead!r}")
    request = Request(
        command_for(_words(program)),
        find_profile(device) if isinstance(device, str) else device,
        steps=None if steps == "all" else steps or Request.steps,
        look_ahead=0 if steps else look_ahead,
        conf=conf,
        keep_going=keep_going,
        remedies=remedies,
        verbose=verbose,
        allow_writes=_words(allow_writes),
        rank=rank,
        world_size=world_size,
        cards=cards,
        price_per_hour=price_per_hour,
        total_steps=total_steps,
        workload=None if requests is None else parse_workload(os.fspath(requests)),
    )
    request.check()
    return answer(request)


def _words(words: str | os.PathLike[str] | Sequence[_Word]) -> list[str]:
    listed = [words] if isinstance(words, str | os.PathLike) else words
    return [os.fspath(word) if isinstance(word, os.PathLike) else str(word) for word in listed]
