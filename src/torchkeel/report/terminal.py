"""The report as a terminal shows it. Users' text enters as Text, so it is never read as markup."""

import os
import sys
from collections.abc import Callable, Sequence
from typing import TextIO

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from torchkeel.analysis.devices import DeviceAnalysis, most_urgent
from torchkeel.analysis.modules import ModuleShare, module_shares
from torchkeel.analysis.moments import Holder, Moment
from torchkeel.analysis.origins import Kind, Owner, owner_of
from torchkeel.base.sizes import format_size
from torchkeel.base.text import printable
from torchkeel.report import wording
from torchkeel.report.console import console_for

_LINES = 8
_DETAILED_DEVICES = 2  # with more, only the most urgent is explained
_BAR_WIDTH = 30
_KIND_STYLES = {
    Kind.PARAMETERS: "blue",
    Kind.GRADIENTS: "magenta",
    Kind.OPTIMIZER_STATE: "cyan",
    Kind.ACTIVATIONS: "green",
    Kind.TEMPORARIES: "yellow",
    Kind.KV_CACHE: "bright_blue",
    Kind.CUBLAS_WORKSPACE: "bright_black",
    Kind.UNKNOWN: "bright_black",
}
_LEVEL_STYLES = {"problem": "bold red", "warning": "bold yellow", "fine": "bold", "note": "bold"}


def show_report(devices: Sequence[DeviceAnalysis], file: TextIO | None = None) -> None:
    labelled = list(zip(wording.labels(devices), devices, strict=True))
    detailed = [labelled[most_urgent(devices)]] if len(devices) > _DETAILED_DEVICES else labelled

    def parts_for(bar: str) -> list[RenderableType]:
        parts: list[RenderableType] = [_comparison(labelled), ""] if len(devices) > 1 else []
        return parts + [part for pair in detailed for part in _details(*pair, bar)]

    print_parts(parts_for, file or sys.stdout)


def print_parts(parts_for: Callable[[str], list[RenderableType]], file: TextIO) -> None:
    """`parts_for` is given a character for bars that the file's encoding has."""
    with console_for(file) as console:
        bar = "\N{FULL BLOCK}" if console.encoding.startswith("utf") else "#"
        console.print(Group(*parts_for(bar)))


def _comparison(labelled: list[tuple[str, DeviceAnalysis]]) -> Table:
    numbers = (Column(title, justify="right") for title in ("Peak allocated", "Peak reserved"))
    table = Table(Column("Device", overflow="fold"), *numbers, "", box=None, pad_edge=False)
    for label, device in labelled:
        worst = wording.findings(device)[0]
        table.add_row(
            Text(label),
            format_size(device.peak_allocated_bytes),
            format_size(device.peak_reserved_bytes),
            Text(worst.title, _LEVEL_STYLES[worst.level]) if worst.is_urgent else "",
        )
    return table


def _details(label: str, device: DeviceAnalysis, bar: str) -> list[RenderableType]:
    facts = [f"Peak reserved {format_size(device.peak_reserved_bytes)}"] * device.knows_peak
    if device.limit_bytes:
        facts.append(f"limit {format_size(device.limit_bytes)}")
    facts.append(f"{wording.count(device.event_count, 'event')} on {label}")
    if device.source and os.path.basename(device.source) not in label:
        facts[-1] += f" in {printable(device.source)}"
    headline = f"{wording.peak_title(device)}: {format_size(device.peak_allocated_bytes)}"
    parts: list[RenderableType] = [
        Text.assemble((headline, "bold"), f" ({wording.when(device, device.peak)})"),
        Text(", ".join(facts), "dim"),
        "",
    ]
    if device.peak_allocated_bytes:
        parts += moment_tables(device.peak, bar)
    for finding in wording.findings(device):
        title = Text(finding.title, _LEVEL_STYLES[finding.level])
        parts += [title, Padding(Text(finding.text), (0, 0, 1, 2))]
    return parts


def moment_tables(moment: Moment, bar: str) -> list[RenderableType]:
    """What is held, by line, by module if that is known, and by kind."""
    modules = module_shares(moment.allocations)
    by_module: list[RenderableType] = (
        [_modules_table(modules, moment.allocated_bytes), ""] if modules else []
    )
    return [_holders_table(moment), "", *by_module, _kinds_table(moment, bar), ""]


def _holders_table(moment: Moment) -> Table:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("Held", "", "Blocks"))
    table = Table(*numbers, Column("Line", overflow="fold"), "Main kind", box=None)
    holders, total = moment.holders, moment.allocated_bytes
    for holder in holders[:_LINES]:
        kind = next(iter(holder.kinds))
        name = Text(wording.kind_name(kind), _KIND_STYLES[kind])
        table.add_row(
            *_amount(holder.bytes, total), f"{holder.blocks:,}", _line(holder, total), name
        )
    if rest := holders[_LINES:]:
        table.add_row(
            *_amount(sum(holder.bytes for holder in rest), total),
            f"{sum(holder.blocks for holder in rest):,}",
            wording.count(len(rest), "other line"),
            style="dim",
        )
    return table


def _line(holder: Holder, total: int) -> Text:
    """One line of a script may stand for a library's whole model, so name its largest parts."""
    text = Text(wording.place(holder.site))
    for frame, size in list(holder.through.items())[:3]:
        if size * 20 >= total and owner_of(frame) is Owner.LIBRARY:
            text.append(f"\n  {format_size(size)} through {wording.place(frame)}", "dim")
    return text


def _modules_table(modules: list[ModuleShare], total: int) -> Table:
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("Held", ""))
    table = Table(*numbers, Column("Module", overflow="fold"), "Main kinds", box=None)
    for share in modules[:_LINES]:
        main = [kind for kind, size in share.kinds.items() if size * 5 >= share.bytes]
        kinds = Text(", ").join(Text(wording.kind_name(each), _KIND_STYLES[each]) for each in main)
        table.add_row(*_amount(share.bytes, total), Text(wording.module_name(share.module)), kinds)
    if rest := modules[_LINES:]:
        amount = _amount(sum(share.bytes for share in rest), total)
        table.add_row(*amount, wording.count(len(rest), "other module"), style="dim")
    return table


def _kinds_table(moment: Moment, bar: str) -> Table:
    numbers = (Column(justify="right", no_wrap=True) for _ in range(2))
    table = Table(*numbers, Column(no_wrap=True), Column(), box=None, show_header=False)
    total = moment.allocated_bytes
    for kind, size in moment.kinds.items():
        if size:
            length = Text(bar * round(_BAR_WIDTH * size / total), _KIND_STYLES[kind])
            table.add_row(*_amount(size, total), wording.kind_name(kind), length)
    return table


def _amount(size: int, total: int) -> tuple[str, str]:
    return format_size(size), f"{size / total:.0%}" if size * 200 >= total else "<1%"
