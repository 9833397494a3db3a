"""A plan's result on one screen: the verdict first, then only what bears on it."""

from collections.abc import Iterable, Iterator
from enum import IntEnum
from typing import NamedTuple, TextIO

from rich.padding import Padding
from rich.text import Text

from torchkeel.analysis.moments import Holder, Moment
from torchkeel.analysis.origins import Owner, owner_of
from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Plan, PlannedDevice, Verdict
from torchkeel.plan.views import budget, server, timing, wording
from torchkeel.report.console import console_for, plain
from torchkeel.report.wording import kind_name, place

MAX_LINES = 30
STYLES = {Verdict.FITS: "bold green", Verdict.CANNOT_TELL: "bold yellow"}

_HOLDERS = _KINDS = _GUESSES = 3


class _Rank(IntEnum):
    """When there are too many lines, the lowest rank goes first, from the bottom up."""

    DETAIL = 0
    USEFUL = 1
    IMPORTANT = 2
    ESSENTIAL = 3


class _Paragraph(NamedTuple):
    rank: _Rank
    text: Text
    indent: int = 0


def show(plan: Plan, file: TextIO) -> None:
    sections = [list(each) for each in _sections(plan)]
    with console_for(file) as console:

        def height(paragraph: _Paragraph) -> int:
            return len(paragraph.text.wrap(console, max(console.width - paragraph.indent, 1)))

        while sum(1 + sum(map(height, each)) for each in sections if each) > MAX_LINES:
            places = ((section, at) for section in sections for at in range(len(section)))
            section, at = min(reversed(list(places)), key=lambda p: p[0][p[1]].rank)
            if section[at].rank is _Rank.ESSENTIAL:
                break
            del section[at]
        for section in filter(None, sections):
            console.print()
            for paragraph in section:
                console.print(Padding(paragraph.text, (0, 0, 0, paragraph.indent)))


def _sections(plan: Plan) -> Iterator[Iterable[_Paragraph]]:
    headline = plain(wording.headline(plan), STYLES.get(plan.verdict, "bold red"))
    yield [_Paragraph(_Rank.ESSENTIAL, headline), *_explanation(plan)]
    yield [*_server(plan), *([] if plan.lone_server else _figures(plan))]
    if plan.remedies is not None:  # their table ends the result
        yield _caveats(plan)
        return
    if shown := budget.shown_moment(plan):
        yield _holders(*shown)
    yield [*_caveats(plan), _Paragraph(_Rank.ESSENTIAL, plain("--verbose has the rest.", "dim"))]


def _explanation(plan: Plan) -> Iterator[_Paragraph]:
    for number, text in enumerate(wording.explanation(plan, verbose=False)):
        rank = _Rank.IMPORTANT if number < 4 else _Rank.USEFUL
        yield _Paragraph(rank if number else _Rank.ESSENTIAL, plain(text), 1)


def _labelled(rank: _Rank, label: str, text: str) -> _Paragraph:
    return _Paragraph(rank, Text.assemble(plain(f"{label}: ", "bold"), plain(text)))


def _server(plan: Plan) -> Iterator[_Paragraph]:
    for title, rows in server.tables(plan, plan.server) if plan.server else ():
        yield _Paragraph(_Rank.IMPORTANT, plain(title, "bold"))
        width = max(len(label) for label, _, _ in rows)
        for label, figure, remark in rows:
            text = Text.assemble(plain(f"{label:<{width}} {figure:>9}  "), plain(remark, "dim"))
            yield _Paragraph(_Rank.IMPORTANT, text, 1)


def _figures(plan: Plan) -> Iterator[_Paragraph]:
    for device in budget.used_devices(plan):
        rank = _Rank.ESSENTIAL if device is plan.devices[0] else _Rank.DETAIL
        yield _labelled(rank, budget.title(plan, device), _memory(plan, device))
    if host_memory := budget.host_memory(plan):
        yield _labelled(_Rank.DETAIL, "Host RAM", host_memory)
    if slowest := timing.slowest_device(plan).timing:
        yield _labelled(_Rank.IMPORTANT, "Predicted time", timing.headline(slowest))
        yield _Paragraph(_Rank.IMPORTANT, plain(" ".join(timing.totals(plan))), 1)
    if caveats := timing.caveats(plan):
        yield _Paragraph(_Rank.USEFUL, plain(" ".join(caveats)), 1)


def _memory(plan: Plan, device: PlannedDevice) -> str:
    allowed = sum(each.typical for each in device.allowances)
    when = budget.when_measured(device) or "at the peak"
    return (
        f"{size(device.peak_allocated_bytes)} allocated and {size(device.peak_reserved_bytes)} "
        f"reserved {when}, and about {size(allowed)} outside PyTorch, of "
        f"{size(plan.card.total_memory)}"
    )


def _holders(name: str, when: str, moment: Moment) -> Iterator[_Paragraph]:
    total = moment.allocated_bytes
    kinds = sorted(moment.kinds.items(), key=lambda item: -item[1])[:_KINDS]
    shares = [f"{kind_name(kind)} {size(held)}" for kind, held in kinds if held * 50 >= total]
    yield _labelled(_Rank.USEFUL, f"{name} ({when})", ", ".join(shares))
    for holder in moment.holders[:_HOLDERS]:
        if holder.bytes * 20 >= total:
            amount = f"{size(holder.bytes):>8} {holder.bytes / total:>4.0%}"
            kind = kind_name(next(iter(holder.kinds)))
            yield _Paragraph(_Rank.DETAIL, plain(f"{amount}  {_site(holder)}: {kind}"), 1)


def _site(holder: Holder) -> str:
    """One line of a script may stand for a library's whole model."""
    through = next(iter(holder.through), None)
    is_telling = through and owner_of(through) is Owner.LIBRARY
    return place(holder.site) + (f", most through {place(through)}" if is_telling else "")


def _caveats(plan: Plan) -> Iterator[_Paragraph]:
    for text in list(wording.guesses(plan, verbose=False))[:_GUESSES]:
        yield _labelled(_Rank.USEFUL, "Guessed", text)
    for text in wording.remarks(plan):
        yield _Paragraph(_Rank.USEFUL, plain(text))
    for text in wording.file_notes(plan):
        yield _Paragraph(_Rank.ESSENTIAL, plain(text))
