"""Plans and searches in the terminal. In a verbose plan the verdict comes last, to stay in view."""

import sys
from collections.abc import Iterable
from typing import TextIO

from rich.console import RenderableType
from rich.padding import Padding
from rich.table import Column, Table
from rich.text import Text

from torchkeel.base.text import printable
from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.search.result import Search
from torchkeel.plan.views import brief, budget, remedies, server, timing, wording
from torchkeel.plan.views import search as search_wording
from torchkeel.report import terminal
from torchkeel.report.console import plain


def show_plan(plan: Plan, file: TextIO | None = None, *, verbose: bool = False) -> None:
    if verbose:
        terminal.print_parts(lambda bar: _parts(plan, bar), file or sys.stderr)
    else:
        brief.show(plan, file or sys.stderr)
    if plan.remedies is not None:
        _show_remedies(plan, file or sys.stderr)


def _show_remedies(plan: Plan, file: TextIO) -> None:
    if plan.remedies:
        table = Table(*(Column(title, overflow="fold") for title in remedies.TITLES), box=None)
        for remedy, cells in zip(plan.remedies, remedies.rows(plan), strict=True):
            table.add_row(*map(plain, cells), style="" if remedy.has_room else "dim")
        terminal.print_parts(lambda _: ["", _title("Remedies, the best first"), table], file)
    if lines := list(remedies.instructions(plan)):  # the console would break long ones
        print("", *map(printable, lines), sep="\n", file=file)
    if ending := list(remedies.conclusion(plan)):
        terminal.print_parts(lambda _: ["", *map(_paragraph, ending)], file)


def show_search(search: Search, file: TextIO | None = None, *, verbose: bool = False) -> None:
    file = file or sys.stderr
    if len(search.rows) == 1:
        if search.verdict is Verdict.FAILED:
            print(*map(printable, search.rows[0].output.splitlines()), sep="\n", file=file)
        show_plan(search.rows[0].plan, file, verbose=verbose)
    terminal.print_parts(lambda _: _search_parts(search), file)
    if search.rows:
        print("\nTo plan one row:" if search.rows[1:] else "\nTo plan it again:", file=file)
    rows = search_wording.unfolded(search)
    if len(search.rows) > search_wording.MANY_ROWS:
        rows = rows[:1]
    for row in rows:  # not through the console, which would break long lines
        print(f" {printable(search_wording.command(row))}", file=file)


def _search_parts(search: Search) -> list[RenderableType]:
    parts: list[RenderableType] = [""]
    if len(search.rows) > 1:
        titles, rows = search_wording.table(search)
        shown = set(map(id, search_wording.unfolded(search)))
        table = Table(*(Column(plain(title), overflow="fold") for title in titles), box=None)
        for row, cells in zip(search.rows, rows, strict=True):
            if id(row) in shown:
                table.add_row(*map(plain, cells), style="" if row.plan.fits else "dim")
        parts += [table, ""]
        if folded := [row.plan.card.name for row in search.rows if id(row) not in shown]:
            parts += [_paragraph(f"It doesn't fit on {', '.join(folded)}."), ""]
    style = brief.STYLES.get(search.verdict, "bold red")
    headline = plain(search_wording.headline(search), style)
    return [*parts, headline, *map(_paragraph, search_wording.explanation(search))]


def _parts(plan: Plan, bar: str) -> list[RenderableType]:
    parts: list[RenderableType] = [""]
    if shown := budget.shown_moment(plan):
        name, when, moment = shown
        parts += [Text.assemble((name, "bold"), f" ({when})"), *terminal.moment_tables(moment, bar)]
    parts += _section("Guesses that the program saw", wording.guesses(plan))
    parts += _section("Notes", wording.notes(plan))
    for name, rows in server.tables(plan, plan.server) if plan.server else ():
        parts += [_title(name), _figures(rows), ""]
    if not plan.lone_server:
        for device in budget.used_devices(plan):
            parts += [_title(budget.title(plan, device)), _figures(budget.rows(plan, device)), ""]
        if host_memory := budget.host_memory(plan):
            parts += [Text.assemble(("Host RAM: ", "bold"), host_memory), ""]
        parts += _time(plan)
    parts.append(
        Text(printable(wording.headline(plan)), brief.STYLES.get(plan.verdict, "bold red"))
    )
    return [*parts, *map(_paragraph, wording.explanation(plan))]


def _time(plan: Plan) -> list[RenderableType]:
    device = timing.slowest_device(plan)
    if not device.timing:
        return _section("Time", timing.caveats(plan))
    figures = (Column(justify="right") for _ in range(2))
    table = Table(Column(), *figures, box=None, show_header=False)
    for label, seconds, share in timing.parts(plan, device):
        table.add_row(label, timing.duration(seconds), f"{share:.0%}")
    title = Text.assemble(("Predicted time: ", "bold"), timing.headline(device.timing))
    return [title, table, _paragraph(" ".join(timing.totals(plan) + timing.caveats(plan))), ""]


def _section(title: str, paragraphs: Iterable[str]) -> list[RenderableType]:
    body = [_paragraph(text) for text in paragraphs]
    return [_title(title), *body, ""] if body else []


def _title(text: str) -> Text:
    return Text(printable(text), "bold")


def _paragraph(text: str) -> Padding:
    return Padding(Text(printable(text)), (0, 0, 0, 1))


def _figures(rows: Iterable[tuple[str, str, str]]) -> Table:
    columns = Column(), Column(justify="right"), Column(style="dim")
    table = Table(*columns, box=None, show_header=False)
    for cells in rows:
        table.add_row(*map(plain, cells))
    return table
