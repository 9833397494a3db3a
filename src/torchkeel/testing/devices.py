"""The devices that tests run on, and what they lack."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING

from torchkeel.base.errors import UsageError
from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.gates import Gate, parse_gate

if TYPE_CHECKING:
    import torch


def capabilities(device: torch.device | str | None = None) -> Capabilities:
    """What the gates see: `Capabilities.detect(device)`, probed once."""
    return _detect(None if device is None else str(device))


@functools.cache
def _detect(device: str | None) -> Capabilities:
    return Capabilities.detect(device)


def parse_gates(texts: Iterable[object]) -> list[Gate]:
    gates = [parse_gate(text) for text in texts]
    if not gates:
        raise UsageError("name at least one gate, such as 'cuda'")
    return gates


def unmet(
    gates: Iterable[Gate], device: str | None = None, *, emulated: bool = False
) -> dict[Gate, str]:
    """The gates that don't hold, each with the reason."""
    enough = ("native", "emulated") if emulated else ("native",)
    answers = {gate: gate.check(capabilities(device)) for gate in gates}
    return {gate: found.reason for gate, found in answers.items() if found.support not in enough}


def explain(missing: dict[Gate, str]) -> str:
    """One line: "requires cuda, sm>=80: there is no GPU"."""
    by_reason: dict[str, list[str]] = {}
    for gate, reason in missing.items():
        by_reason.setdefault(reason, []).append(gate.text)
    return "; ".join(f"requires {', '.join(gates)}: {why}" for why, gates in by_reason.items())


@functools.cache
def initialize_cuda_context_rng() -> None:
    """Start the context and the random generator of every GPU, once, so that no test pays."""
    import torch

    if not (found := capabilities("cuda").check("cuda")):
        raise AssertionError(f"initialize_cuda_context_rng needs CUDA: {found.reason}")
    for index in range(torch.cuda.device_count()):
        torch.randn(1, device=f"cuda:{index}")
