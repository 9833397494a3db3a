"""A plan or a search as a page: the terminal's verdict, then what to do, and then the details."""

from collections.abc import Iterable, Iterator

from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.search import ranking
from torchkeel.plan.search.result import Row, Search
from torchkeel.plan.views import budget, curve, remedies, server, timing, wording
from torchkeel.plan.views import search as search_wording
from torchkeel.report import markup
from torchkeel.report.html import Opening, Section, section_of, write_sections
from torchkeel.report.markup import Element, card, element, paragraphs
from torchkeel.report.page_data import ran_out_at_peak
from torchkeel.report.wording import Finding, count, findings, labels, refused_request
from torchkeel.serving.result import Server

_LEVELS = {Verdict.FITS: "fine", Verdict.CANNOT_TELL: "warning"}
_SERVER_COLOURS = ("parameters", "activations", "temporaries", "unknown", "kv_cache")
_PREDICTION = "This is a prediction. The program ran on a virtual GPU, and nothing was measured."


def write_plan_page(plan: Plan, path: str) -> None:
    headline = wording.headline(plan)
    is_behind = plan.server and plan.server.load and plan.server.load.is_overloaded
    level = "warning" if is_behind or wording.has_caveats(plan) else _LEVELS.get(plan.verdict)
    cards = [_verdict(level, headline, *_answer(plan)), *_remedies(plan), *_details(plan)]
    write_sections(_sections(plan), path, Opening("plan", headline, cards))


def write_search_page(search: Search, path: str) -> None:
    """A search of one row goes on with that row's plan."""
    headline = search_wording.headline(search)
    body = paragraphs(search_wording.explanation(search))
    if len(search.rows) != 1:
        cards, sections = [*_winners(search), *_results(search), *_curves(search)], []
    else:
        [row] = search.rows
        body += [element("h3", wording.headline(row.plan)), *_answer(row.plan), *_command(row)]
        cards, sections = [*_curves(search), *_details(row.plan)], _sections(row.plan)
    verdict = _verdict(_LEVELS.get(search.verdict), headline, *body)
    write_sections(sections, path, Opening("search", headline, [verdict, *cards]))


def _sections(plan: Plan) -> list[Section]:
    analyses = [device.analysis for device in plan.devices if device.analysis]
    return [
        section_of(label, analysis, _findings(plan, analysis))
        for label, analysis in zip(labels(analyses), analyses, strict=True)
    ]


def _findings(plan: Plan, device: DeviceAnalysis) -> list[Finding]:
    """The verdict knows the whole job and the whole card, so it alone gives a cause."""
    shown = []
    for each in findings(device):
        if each.level == "problem":
            text = f"{refused_request(device, device.out_of_memory[-1])} allocated."
            request = Finding("problem", "The request that found no room", text, each.tick)
            shown += [] if ran_out_at_peak(device) else [request]
        elif each.growing_lines or (each.tick if each.level == "note" else plan.fits):
            shown.append(each)
    return shown


def _verdict(level: str | None, headline: str, *body: Element) -> Element:
    parts = element("h1", headline), *body, element("p.quiet", _PREDICTION)
    style = f"--level: var(--{level or 'problem'})"
    return element("section.card.wide.tinted", *parts, id="verdict", style=style)


def _answer(plan: Plan) -> Iterator[Element]:
    if gaps := [reason.text for reason in plan.reasons if reason.code == "never_ran"]:
        yield element("h3", "What the plan didn't see")
        yield element("ul", *(element("li", *markup.with_code(text)) for text in gaps))
    if figures := dict(_key_figures(plan)):
        yield markup.facts(figures)
    yield from paragraphs(text for text in wording.explanation(plan) if text not in gaps)


def _key_figures(plan: Plan) -> Iterator[tuple[str, str]]:
    if plan.lone_server:
        yield from ((name, text) for name, text in server.search_cells(plan) if text)
        return
    if needs := search_wording.needs(plan):
        yield "It needs", needs
        yield f"One {plan.card.name} has", size(plan.card.total_memory)
    if not (plan.fits and plan.timing):
        return
    about, job = "roughly " * plan.timing.is_rough, plan.job
    if plan.timing.step_seconds:
        yield "A step takes", about + timing.duration(plan.timing.step_seconds)
    if job:
        steps = f", {count(job.steps, 'step')}" * bool(job.steps)
        yield f"The whole job{steps}", about + timing.duration(job.seconds)
    if job and job.cost is not None:
        yield f"Its cost, at {_price(plan)} an hour", about + timing.money(job.cost)


def _price(plan: Plan) -> str:
    cards = f"{plan.card_count} x " * (plan.card_count > 1)
    return "" if plan.price_per_hour is None else cards + timing.money(plan.price_per_hour)


def _remedies(plan: Plan) -> Iterator[Element]:
    if plan.remedies is None:
        return
    body = []
    if plan.remedies:
        best = [0] if plan.remedies[0].has_room else []
        body.append(markup.labelled_table(remedies.TITLES, remedies.rows(plan), best))
    for number, remedy in remedies.worth_making(plan):
        body.append(element("h3", f"{number}. {', '.join(remedy.summaries)}"))
        for line in remedy.how:
            where, has_code, code = line.partition(": ")
            body.append(element("p", where + has_code))
            body += [markup.copyable(code)] if code else []
    ending = paragraphs(remedies.conclusion(plan))
    yield card("Remedies, the best first", *body, *ending, is_wide=True)


def _details(plan: Plan) -> Iterator[Element]:
    if plan.server:
        yield from _server(plan, plan.server)
    if not plan.lone_server:
        host = budget.host_memory(plan)
        for device in budget.used_devices(plan):
            after = paragraphs([f"Host RAM: {host}"] if host else [])
            yield card(budget.title(plan, device), _figures(budget.rows(plan, device)), *after)
        yield from _time(plan)
    remarks = {"Guesses that the program saw": wording.guesses(plan), "Notes": wording.notes(plan)}
    for title, texts in remarks.items():
        if body := paragraphs(texts):
            yield card(title, *body, is_wide=True)


def _server(plan: Plan, found: Server) -> Iterator[Element]:
    bar, marks = element("div.bar.card-bar"), {}
    for (label, amount, _), name in zip(server.parts(found), _SERVER_COLOURS, strict=True):
        paint, share = f"background: var(--{name})", (amount or 0) / plan.card.total_memory
        bar.append(element("i", style=f"{paint}; width: {share:.2%}"))
        marks[label] = element("i.swatch", style=paint)
    for title, rows in server.tables(plan, found):
        yield card(title, *[bar] * (rows[0][0] in marks), _figures(rows, **marks))


def _figures(rows: Iterable[tuple[str, str, str]], **marks: Element) -> Element:
    return markup.table(
        [
            element("td", marks.get(label, ""), label),
            element("td.number", figure),
            element("td.quiet", remark),
        ]
        for label, figure, remark in rows
    )


def _time(plan: Plan) -> Iterator[Element]:
    device = timing.slowest_device(plan)
    if device.timing:
        rows = markup.table(
            [
                element("td", label),
                element("td.number", timing.duration(seconds)),
                element("td.number.quiet", f"{share:.0%}"),
                element("td", element("span.bar", element("i", style=f"width: {share:.1%}"))),
            ]
            for label, seconds, share in timing.parts(plan, device)
        )
        remarks = paragraphs([" ".join(timing.totals(plan)), " ".join(timing.caveats(plan))])
        yield card(f"Predicted time: {timing.headline(device.timing)}", rows, *remarks)
    elif caveats := paragraphs(timing.caveats(plan)):
        yield card("Time", *caveats)


def _best_rows(search: Search) -> dict[int, list[str]]:
    """The numbers of the rows that win, and at what."""
    efforts, best = ranking.efforts(search), dict[int, list[str]]()
    priced = [each for each in efforts if each.cost is not None]
    for name, effort in (
        ("cheapest", ranking.cheapest(priced) if priced[1:] else None),
        ("fastest" if efforts[1:] else "best", ranking.fastest(efforts)),
    ):
        if effort:
            best.setdefault(search.rows.index(effort.row), []).append(name)
    return best


def _cells(search: Search) -> tuple[list[str], list[list[str]]]:
    titles, rows = search_wording.table(search)
    prices = [_price(row.plan) for row in search.rows]
    if not any(prices):
        return titles, rows
    return [*titles, "Price an hour"], [[*row, p] for row, p in zip(rows, prices, strict=True)]


def _winners(search: Search) -> Iterator[Element]:
    for number, names in _best_rows(search).items():
        row, (titles, cells) = search.rows[number], _cells(search)
        results = list(zip(titles, cells[number], strict=True))[titles.index("Verdict") + 1 :]
        title = f"The {' and '.join(names)}: {search_wording.setting(search, row)}"
        yield card(title, markup.facts(dict(results)), *_command(row))


def _command(row: Row, title: str = "To plan it again") -> Iterator[Element]:
    yield element("p.quiet", f"{title}:")
    yield markup.copyable(search_wording.command(row))


def _results(search: Search) -> Iterator[Element]:
    if search.rows:
        table = markup.labelled_table(*_cells(search), _best_rows(search))
        commands = element("details", element("summary", "The command that plans each row"))
        for row in search.rows:
            commands.extend(_command(row, search_wording.setting(search, row)))
        yield card("Results", table, commands, is_wide=True)


def _curves(search: Search) -> Iterator[Element]:
    if search.largest and search.rows:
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
        yield card("The memory that each trial needed", charts, legend, is_wide=True)
