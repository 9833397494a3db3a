"""Yes or no, and why."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Answer:
    """True only for native support. Emulated support runs, but not on hardware made for it."""

    support: Literal["native", "emulated", "no"]
    reason: str

    def __bool__(self) -> bool:
        return self.support == "native"


def answer(holds: bool, reason: str) -> Answer:
    return Answer("native" if holds else "no", reason)
