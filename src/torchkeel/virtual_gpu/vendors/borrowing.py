"""Owns up to NVIDIA's rules, where they stand in for another vendor's."""

import functools
from collections.abc import Callable
from typing import Any

from torchkeel import ops
from torchkeel.base.sizes import format_size
from torchkeel.ops.entries import traits_of
from torchkeel.virtual_gpu.events import Event, OperatorCall
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import platform

_IN_EVERY_BUILD = ("aten::multinomial",)  # its limit is checked before any kernel is chosen


def note_borrowed_rules(gpu: VirtualGpu) -> None:
    largest: dict[str, int] = {}  # by operator

    def note_rule(event: Event) -> None:
        if isinstance(event, OperatorCall) and (size := _borrowed_bytes(event)):
            name = event.call.operator.family
            largest[name] = max(size, largest.get(name, 0))
            names = sorted(largest, key=largest.__getitem__, reverse=True)
            gpu.findings.note(
                "borrowed_rules",
                f"The scratch memory of {', '.join(names)} follows NVIDIA's kernels, since "
                f"{platform().vendor}'s are not modelled. It is at most "
                f"{format_size(largest[names[0]])} for a call.",
            )

    gpu.events.set_stage("borrowing", note_rule)


def doubt_limits(gpu: VirtualGpu) -> None:
    for entry in ops.registry:
        traits = traits_of(entry.qualname)
        if traits.check_limits and not entry.qualname.startswith(_IN_EVERY_BUILD):
            traits.check_limits = functools.partial(
                _doubt_limit, gpu, entry.qualname, traits.check_limits
            )


def _borrowed_bytes(event: OperatorCall) -> int:
    scratch = event.call.operator.entry.scratch
    if not getattr(scratch.rule, "__module__", "").startswith(ops.rules.__name__):
        return 0
    return sum(need for need in event.call.apply(scratch.needs) if isinstance(need, int))


def _doubt_limit(gpu: VirtualGpu, name: str, check: Callable[[Any], None], arguments: Any) -> None:
    try:
        check(arguments)
    except RuntimeError as error:
        gpu.findings.skip(
            f"{name} at this size",
            f"NVIDIA's kernel refuses it ({error}), and {platform().vendor}'s may too. "
            "Split the call, or try it on the card",
        )
