"""What to search, and the plan that each combination of values stands for."""

import dataclasses
import itertools
import math
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torchkeel.base.errors import UsageError
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.launch.program import command_for
from torchkeel.plan.request import LOOK_AHEAD_SECONDS, Request

MAX_ROWS = 500
DEFAULT_HIGH = 1 << 24


class Range(NamedTuple):
    """Both ends are included."""

    name: str
    low: int = 1
    high: int = DEFAULT_HIGH


@dataclass(frozen=True)
class Question:
    """`program`, `world_size` and `cards` may hold `{NAME}`."""

    request: Request  # what all plans share
    program: Sequence[str]  # as the user wrote it
    profiles: Sequence[DeviceProfile]
    varied: Mapping[str, Sequence[str]] = field(default_factory=dict)
    largest: Range | None = None
    world_size: str | None = None
    cards: str = "1"
    prices: Mapping[str, float] = field(default_factory=dict)  # per hour, by the card's name

    @property
    def names(self) -> list[str]:
        return [*self.varied, *([self.largest.name] if self.largest else [])]

    @property
    def is_single_plan(self) -> bool:
        return len(self.profiles) == 1 and not self.names

    @property
    def row_count(self) -> int:
        return len(self.profiles) * math.prod(map(len, self.varied.values()))

    def combinations(self) -> list[dict[str, str]]:
        choices = itertools.product(*self.varied.values())
        return [dict(zip(self.varied, values, strict=True)) for values in choices]

    def request_for(self, profile: DeviceProfile, values: Mapping[str, str]) -> Request:
        return dataclasses.replace(
            self.request,
            command=command_for(self._words(values)),
            profile=profile,
            world_size=_count("--world-size", self.world_size, values) if self.world_size else None,
            cards=_count("--cards", self.cards, values),
            price_per_hour=self.prices.get(profile.name),
        )

    def command_line(self, profile: DeviceProfile, values: Mapping[str, str]) -> tuple[str, ...]:
        """The `torchkeel plan` command that makes this one plan."""
        request = self.request_for(profile, values)
        words = ["torchkeel", "plan", "--device", profile.name]
        settings = {
            "--steps": None if request.look_ahead else request.steps or "all",
            "--look-ahead": request.look_ahead != LOOK_AHEAD_SECONDS and int(request.look_ahead),
            "--total-steps": request.total_steps,
            "--requests": request.workload and request.workload.text,
            "--world-size": request.world_size,
            "--rank": request.rank,
            "--cards": request.cards > 1 and request.cards,
            "--conf": request.conf,
        }
        words += [word for name, value in settings.items() if value for word in (name, str(value))]
        if profile.name in self.prices:
            words += ["--price", f"{profile.name}={self.prices[profile.name]:g}"]
        words += ["--keep-going"] * request.keep_going
        return (*words, *self._words(values))

    def _words(self, values: Mapping[str, str]) -> list[str]:
        """A whole word may stand for several flags, as `--lora --rank 8`, or for none."""
        words = []
        for word in self.program:
            filled = fill(word, values)
            choices = self.varied.get(word[1:-1], ()) if filled != word else ()
            are_flags = any(each.startswith("--") for each in choices)
            try:
                words += shlex.split(filled) if are_flags else [filled]
            except ValueError as error:
                raise UsageError(f"--vary: can't split {filled!r} into flags: {error}") from None
        return words

    def check(self) -> None:
        """Refuse now what would otherwise go wrong after a long wait."""
        texts = [*self.program, self.world_size or "", self.cards]
        for name in self.names:
            if self.names.count(name) > 1:
                raise UsageError(f"{name} is given to both --largest and --vary; choose one")
            if not any(f"{{{name}}}" in text for text in texts):
                raise UsageError(
                    f"nothing uses {name}: put {{{name}}} in the program's arguments, "
                    "where its value goes"
                )
        if self.row_count > MAX_ROWS:
            raise UsageError(f"a search can have {MAX_ROWS} rows at most, not {self.row_count:,}")
        lowest = {self.largest.name: str(self.largest.low)} if self.largest else {}
        for profile, values in itertools.product(self.profiles, self.combinations()):
            self.request_for(profile, values | lowest).check()


def fill(text: str, values: Mapping[str, str]) -> str:
    """Other braces are left alone, and so are those in the values."""
    return re.sub(r"\{([^{}]+)\}", lambda found: values.get(found[1], found[0]), text)


def _count(option: str, template: str, values: Mapping[str, str]) -> int:
    text = fill(template, values)
    if not (text.isdecimal() and len(text) < 19 and int(text) > 0):
        raise UsageError(f"{option}: {text!r} is not a whole number above 0")
    return int(text)
