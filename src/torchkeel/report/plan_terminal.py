"""Prints a plan, from the same plain data as the JSON result. The verdict comes last."""

import os
import sys
from collections.abc import Iterator, Mapping
from typing import Any, TextIO

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.base.sizes import format_size as size
from torchkeel.base.text import printable
from torchkeel.report import terminal, wording
from torchkeel.report.wording import count
from torchkeel.snapshots.model import Frame

Description = Mapping[str, Any]

_STYLES = {"fits": "bold green", "cannot_tell": "bold yellow"}
_ALLOWANCES = {"context": "CUDA context", "cudnn": "cuDNN workspaces", "nccl": "NCCL buffers"}
_LISTED_PATHS = 5


def show_plan(plan: Description, peak: DeviceAnalysis | None, file: TextIO | None = None) -> None:
    """`peak` is the analysis of the first of the plan's devices."""
    terminal.print_parts(lambda bar: _parts(plan, peak, bar), file or sys.stderr)


def _parts(plan: Description, peak: DeviceAnalysis | None, bar: str) -> list[RenderableType]:
    parts: list[RenderableType] = [""]
    if peak and peak.peak_allocated_bytes:
        title = Text.assemble(("At the peak", "bold"), f" ({wording.when(peak, peak.peak)})")
        parts += [title, terminal.holders_table(peak), "", terminal.kinds_table(peak, bar), ""]
    if plan["guesses"]:
        parts += [_title("Guesses that the program saw"), *_guesses(plan["guesses"]), ""]
    if notes := list(_notes(plan)):
        parts += [_title("Notes"), *map(_paragraph, notes), ""]
    for device in plan["devices"]:
        if device["peak_reserved_bytes"]:
            parts += [_title(_budget_title(plan, device)), _budget(plan, device), ""]
    parts.append(Text(printable(_headline(plan)), _STYLES.get(plan["verdict"], "bold red")))
    return [*parts, *map(_paragraph, _explanation(plan, peak))]


def _title(text: str) -> Text:
    return Text(printable(text), "bold")


def _paragraph(text: str) -> Padding:
    return Padding(Text(printable(text)), (0, 0, 0, 1))


def _place(site: Description | None) -> str:
    return wording.place(Frame(**site) if site else None)


def _guesses(guesses: list[Description]) -> Iterator[Padding]:
    weights: dict[str, dict[str, None]] = {}  # every layer has its line, so they share a row
    for guess in guesses:
        if guess["kind"] == "weights":
            weights.setdefault(guess["description"], {})[_place(guess["site"])] = None
            continue
        through = f", through {_place(guess['through'])}" if guess["through"] else ""
        times = count(guess["count"], "time")
        yield _paragraph(f"{_place(guess['site'])}: {guess['description']} ({times}{through})")
    for description, places in weights.items():
        yield _paragraph(f"{', '.join(places)}: {description}")


def _rank(plan: Description) -> str:
    return f"rank {plan['rank']} of {plan['world_size']}"


def _budget_title(plan: Description, device: Description) -> str:
    if len(plan["devices"]) == 1:
        return f"Memory of {_rank(plan)}" if plan["world_size"] else "Memory"
    rank = "" if device["rank"] is None else f", rank {device['rank']}"
    return f"Memory of {device['program']} (process {device['pid']}{rank})"


def _budget(plan: Description, device: Description) -> Table:
    table = Table(
        Column(), Column(justify="right"), Column(style="dim"), box=None, show_header=False
    )
    table.add_row("Peak allocated", size(device["peak_allocated_bytes"]))
    table.add_row("Peak reserved", size(device["peak_reserved_bytes"]))
    for each in device["allowances"]:
        spread = f"an allowance: from {size(each['low_bytes'])} to {size(each['high_bytes'])}"
        if each["name"] == "nccl":
            spread += f", for {count(device['nccl_groups'], 'group')}"
        table.add_row(f"+ {_ALLOWANCES[each['name']]}", size(each["typical_bytes"]), spread)
    table.add_row(Text(printable(plan["card"]["name"])), size(plan["card"]["total_memory"]))
    headroom = device["headroom_bytes"]
    if not any(overflow["raised"] for overflow in device["out_of_memory"]):
        if headroom >= 0:
            table.add_row("Headroom", size(headroom))
        elif plan["verdict"] == "fits":
            table.add_row("Headroom", "none", "the allocator gives up cache to make room")
        else:
            table.add_row("Short by", size(-headroom))
    return table


def _headline(plan: Description) -> str:
    card, device = plan["card"]["name"], plan["devices"][0]
    as_rank = f" as {_rank(plan)}" if plan["world_size"] else ""
    if plan["verdict"] == "failed":
        return f"No verdict: the program failed{as_rank}."
    card += as_rank
    if plan["verdict"] == "cannot_tell":
        return f"Can't tell whether it fits on {card}."
    if plan["verdict"] == "does_not_fit":
        is_known = plan["cards_that_would_do"] is not None
        need = f": it needs about {size(device['needed_bytes'])}" if is_known else ""
        return f"Doesn't fit on {card}{need}."
    if device["out_of_memory"]:
        return f"Fits on {card}, after recovering from running out of memory."
    headroom = device["headroom_bytes"]
    return f"Fits on {card}, with {size(headroom) if headroom > 0 else 'little'} to spare."


def _explanation(plan: Description, peak: DeviceAnalysis | None) -> Iterator[str]:
    yield from (reason["text"] for reason in plan["reasons"])
    codes = {reason["code"] for reason in plan["reasons"]}
    if "out_of_memory" in codes and peak:
        kind, held = max(peak.peak.kinds.items(), key=lambda item: item[1])
        is_telling = held > plan["devices"][0]["out_of_memory"][-1]["requested_bytes"]
        if is_telling and (remedy := wording.remedy(kind)):
            yield f"The largest share is {wording.kind_name(kind)}, {size(held)}: {remedy}."
    if codes & {"out_of_memory", "guessed_size", "margin"}:
        yield _other_cards(plan)
    elif overflows := plan["devices"][0]["out_of_memory"]:
        yield (
            f"It caught {count(len(overflows), 'out-of-memory error')}, the last from "
            f"{_place(overflows[-1]['site'])}. The peaks include the attempts that failed."
        )
    if "failed" in codes and any(guess["kind"] != "weights" for guess in plan["guesses"]):
        yield "If it works on a real GPU, one of the guesses above may have misled it."
    yield from _coverage(plan)
    if plan["verdict"] == "fits" and (plan["world_size"] or 1) > 1:
        yield (
            "The other ranks were taken to be like this one. If one holds more, as a pipeline's "
            "stage may, plan it with --rank."
            if plan["devices"][0]["nccl_groups"]
            else "It exchanged nothing through NCCL, so the other ranks made no difference."
        )


def _other_cards(plan: Description) -> str:
    cards = plan["cards_that_would_do"]
    if cards is None:
        if any(each["raised"] for device in plan["devices"] for each in device["out_of_memory"]):
            return "Add --keep-going to learn how much it needs, and which cards have that."
        return "The program didn't get far enough to show all that it needs."
    if not cards:
        more = " If the job shards its state, try a larger --world-size." * bool(plan["world_size"])
        return f"No single card of `torchkeel devices` has that much.{more}"
    return f"These have room: {', '.join(cards)}. Plan again for one, since kernels differ by card."


def _coverage(plan: Description) -> Iterator[str]:
    """How much of the program the verdict speaks of."""
    ended, steps = plan["ended"], count(plan["steps"], "optimizer step")
    where = f" at {_place(ended['site'])}" if ended["site"] else ""
    if ended["by"] == "exit":
        if not ended["exit_status"]:
            yield f"The program ran to its end{f', in {steps}' if plan['steps'] else ''}."
        elif plan["steps"]:
            yield f"It had taken {steps}."
        return
    if ended["by"] == "file":
        yield (
            f"The plan ended after {steps}, because the program was about to {ended['action']} "
            f"{_shorten(ended['path'])}{where}. That was there before, and is untouched. To go "
            "further, give the program another path, or name this one in --allow-writes."
        )
    elif ended["by"] == "checkpoint":
        why = "is too large to invent" + (", or needs other ranks" if plan["world_size"] else "")
        yield f"The plan ended after {steps}, before a checkpoint{where} that {why}."
    elif ended["by"] == "out_of_memory":
        yield f"The plan ended after {steps}, because the program kept running out of memory."
    elif ended["by"] == "signal":
        yield f"The plan was interrupted after {steps}."
    else:
        yield f"The plan stopped the program after {steps}."
    if plan["verdict"] == "fits":
        if plan["steps"] == 1:
            yield "A second step often needs more, since the first one makes the optimizer's state."
        yield (
            "The verdict speaks of that much alone. To cover evaluation and the longest batch, "
            "put them among the first steps, or use --steps all."
        )


def _notes(plan: Description) -> Iterator[str]:
    for site in plan["compiled_at"]:
        yield f"torch.compile at {_place(site)} ran eagerly. Compiled code needs other amounts."
    for device in plan["devices"]:
        if device["history"] == "partial":
            yield "The run was too long to record whole: the lines above are from its first part."
        if device["growth_bytes_per_step"] and plan["ended"]["by"] == "exit":
            yield f"Memory grew by {size(device['growth_bytes_per_step'])} a step, up to the end."
    if removed := plan["removed"]:
        rest = f" and {len(removed) - _LISTED_PATHS:,} more" if removed[_LISTED_PATHS:] else ""
        names = ", ".join(map(_shorten, removed[:_LISTED_PATHS]))
        yield f"Removed what the program made that may hold invented values: {names}{rest}."
    if plan["withheld"]:
        yield f"Nothing was uploaded. These calls did nothing: {', '.join(plan['withheld'])}."
    if plan["guard"] == "python":
        yield (
            "This system has no seccomp notifications, so files were guarded only from Python, "
            "torch.save and safetensors, and not from other native code or programs."
        )


def _shorten(path: str) -> str:
    relative = os.path.relpath(path)
    return path if relative.startswith("..") else relative
