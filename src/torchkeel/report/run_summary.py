"""The lines that `run` prints when the program ends."""

from collections.abc import Mapping, Sequence
from typing import Any

from torchkeel.base.sizes import format_size

Usage = Mapping[str, Any]  # an item of `devices` in the JSON

_MAX_PROCESSES = 8
_OUTSIDE = "mapped weights, libraries, NumPy, Python"


def summary_lines(
    usages: Sequence[Usage], virtual_gpus: Sequence[Usage], files: Sequence[str]
) -> list[str]:
    if not usages:
        lines = ["nothing to report: no process of this program had PyTorch on the heap"]
    elif len(usages) == 1:
        lines = [_heap(usages[0]), f"{_process(usages[0])} ({_OUTSIDE})"]
    else:
        shown, hidden = usages[:_MAX_PROCESSES], usages[_MAX_PROCESSES:]
        lines = [f"{_name(usage)}: {_heap(usage)}; {_process(usage)}" for usage in shown]
        if hidden:
            lines.append(f"and {len(hidden)} more processes, which --json lists")
    for gpu in virtual_gpus[:_MAX_PROCESSES]:
        owner = f" of {_name(gpu)}" if len(usages) > 1 else ""
        lines.append(f"virtual {gpu['name']}{owner}: {_heap(gpu)}")
    if files:
        lines.append(f"wrote {', '.join(files)}")
    return lines


def _name(usage: Usage) -> str:
    return f"process {usage['pid']}" if usage["rank"] is None else f"rank {usage['rank']}"


def _heap(usage: Usage) -> str:
    text = (
        f"peak allocated {format_size(usage['peak_allocated_bytes'])}, "
        f"peak reserved {format_size(usage['peak_reserved_bytes'])}"
    )
    if usage.get("limit_bytes") is not None:
        text += f" of {format_size(usage['limit_bytes'])} allowed"
    if errors := usage.get("num_ooms"):
        text += f", {errors} out-of-memory error{'s' * (errors > 1)}"
    return text


def _process(usage: Usage) -> str:
    return (
        f"peak RSS {format_size(usage['peak_rss_bytes'])}, "
        f"at least {format_size(usage['outside_heap_bytes'])} of it not in the heap"
    )
