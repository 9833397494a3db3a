"""A plan or a search as a page. It opens with the terminal's verdict, in the same words."""

from collections.abc import Iterable, Iterator, Sequence

from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.search.result import Search
from torchkeel.plan.views import budget, curve, server, timing, wording
from torchkeel.plan.views import search as search_wording
from torchkeel.report.html import Opening, Section, section_of, write_sections
from torchkeel.report.markup import Element, element
from torchkeel.report.wording import findings, labels

_LEVELS = {Verdict.FITS: "fine", Verdict.CANNOT_TELL: "warning"}
_PREDICTION = "This is a prediction. The program ran on a virtual GPU, and nothing was measured."


def write_plan_page(plan: Plan, path: str) -> None:
    headline = wording.headline(plan)
    cards = [_verdict(plan.verdict, headline, wording.explanation(plan)), *_details(plan)]
    write_sections(_sections(plan), path, Opening("plan", headline, cards))


def write_search_page(search: Search, path: str) -> None:
    """A search of one row goes on with that row's plan."""
    headline = search_wording.headline(search)
    reasons = list(search_wording.explanation(search))
    plans = [row.plan for row in search.rows if len(search.rows) == 1]
    for plan in plans:
        reasons += [wording.headline(plan), *wording.explanation(plan)]
    cards = [_verdict(search.verdict, headline, reasons), *_comparison(search)]
    cards += (card for plan in plans for card in _details(plan))
    sections = [section for plan in plans for section in _sections(plan)]
    write_sections(sections, path, Opening("search", headline, cards))


def _sections(plan: Plan) -> list[Section]:
    analyses = [device.analysis for device in plan.devices if device.analysis]
    sections = []
    for label, analysis in zip(labels(analyses), analyses, strict=True):
        # A green card would contradict any other verdict.
        shown = [each for each in findings(analysis) if plan.fits or each.level != "fine"]
        sections.append(section_of(label, analysis, shown))
    return sections


def _verdict(verdict: Verdict, headline: str, reasons: Iterable[str]) -> Element:
    return element(
        "section.card.wide.tinted",
        element("h1", headline),
        *_paragraphs(reasons),
        element("p.quiet", _PREDICTION),
        id="verdict",
        style=f"--level: var(--{_LEVELS.get(verdict, 'problem')})",
    )


def _details(plan: Plan) -> Iterator[Element]:
    for name, rows in server.tables(plan, plan.server) if plan.server else ():
        yield _card(name, _figures(rows))
    for device in () if plan.lone_server else budget.used_devices(plan):
        host = budget.host_memory(plan)
        after = _paragraphs([f"Host RAM: {host}"] if host else [])
        yield _card(budget.title(plan, device), _figures(budget.rows(plan, device)), *after)
    yield from () if plan.lone_server else _time(plan)
    remarks = {"Guesses that the program saw": wording.guesses(plan), "Notes": wording.notes(plan)}
    for title, texts in remarks.items():
        if paragraphs := _paragraphs(texts):
            yield _card(title, *paragraphs, is_wide=True)


def _time(plan: Plan) -> Iterator[Element]:
    device = timing.slowest_device(plan)
    if device.timing:
        rows = (
            [
                element("td", label),
                element("td.number", timing.duration(seconds)),
                element("td.number.quiet", f"{share:.0%}"),
                element("td", element("span.bar", element("i", style=f"width: {share:.1%}"))),
            ]
            for label, seconds, share in timing.parts(plan, device)
        )
        remarks = element("p.quiet", " ".join(timing.totals(plan) + timing.caveats(plan)))
        yield _card(f"Predicted time: {timing.headline(device.timing)}", _table(rows), remarks)
    elif caveats := _paragraphs(timing.caveats(plan)):
        yield _card("Time", *caveats)


def _comparison(search: Search) -> Iterator[Element]:
    if not search.rows:
        return
    titles, cells = search_wording.table(search)
    rows = [[element("th", title) for title in titles]]
    for row, texts in zip(search.rows, cells, strict=True):
        rows.append([element("td" if row.plan.fits else "td.quiet", text) for text in texts])
    commands = (element("p.code.command", search_wording.command(row)) for row in search.rows)
    details = element("details", element("summary", "The command that plans each row"), *commands)
    yield _card("Results", _table(rows), details, is_wide=True)
    if search.largest:
        figures = (
            element(
                "figure",
                element("figcaption", search_wording.label(row)),
                curve.curve(row, search.largest.name),
            )
            for row in search.rows
            if row.trials
        )
        charts, legend = element("div.curves", *figures), element("p.quiet", curve.LEGEND)
        yield _card("The memory that each trial needed", charts, legend, is_wide=True)


def _card(title: str, *body: Element, is_wide: bool = False) -> Element:
    return element("section.card.wide" if is_wide else "section.card", element("h2", title), *body)


def _figures(rows: Iterable[tuple[str, str, str]]) -> Element:
    return _table(
        [element("td", label), element("td.number", figure), element("td.quiet", remark)]
        for label, figure, remark in rows
    )


def _table(rows: Iterable[Sequence[Element]]) -> Element:
    return element("div.scroll", element("table", *(element("tr", *cells) for cells in rows)))


def _paragraphs(texts: Iterable[str]) -> list[Element]:
    return [element("p", text) for text in texts]
