"""The table and the sentences about a search that the terminal and the page share."""

import shlex
from collections.abc import Iterator, Mapping

from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.search import ranking
from torchkeel.plan.search.result import Fit, Row, Search
from torchkeel.plan.views import server, timing, wording
from torchkeel.report.wording import count

_VERDICTS = {
    Verdict.FITS: "fits",
    Verdict.DOES_NOT_FIT: "doesn't fit",
    Verdict.CANNOT_TELL: "can't tell",
    Verdict.FAILED: "failed",
}
_NEXT_VALUE = {
    Fit.TOO_LARGE: "runs out of memory",
    Fit.DOUBTFUL: "may not fit",
    Fit.REJECTED: "is rejected by the program",
}
_LISTED_ROWS = 3
MANY_ROWS = 12


def table(search: Search) -> tuple[list[str], list[list[str]]]:
    """The titles, and the cells of each row. Columns that would be empty are left out."""
    efforts = {id(each.row): each for each in ranking.efforts(search)}
    is_whole = ranking.have_jobs(search) and not any(each.is_scaled for each in efforts.values())
    work = "Whole job" if is_whole else "Same work"
    rows = [_cells(search, row, efforts.get(id(row)), work) for row in search.rows]
    columns = zip(*rows, strict=True)
    used = [index for index, column in enumerate(columns) if any(text for _, text in column)]
    titles = [rows[0][index][0] for index in used]
    return titles, [[row[index][1] for index in used] for row in rows]


def unfolded(search: Search) -> list[Row]:
    """In a long comparison of cards, those on which the job doesn't fit need no row each."""
    rows = list(search.rows)
    if len(rows) <= MANY_ROWS or rows[0].values:
        return rows
    return [row for row in rows if row.plan.verdict is not Verdict.DOES_NOT_FIT] or rows[-1:]


def _cells(
    search: Search, row: Row, effort: ranking.Effort | None, work: str
) -> list[tuple[str, str]]:
    plan, headroom = row.plan, row.plan.devices[0].headroom_bytes
    cells = [("Card", plan.card.name), *row.values.items()]
    if search.largest:
        largest = "none" if row.largest is None else f"{row.largest}{'+' * (not row.is_settled)}"
        cells.append((f"Largest {search.largest.name}", largest))
    if any(each.plan.lone_server for each in search.rows):
        return [*cells, ("Verdict", verdict(plan)), *server.search_cells(plan)]
    return [
        *cells,
        ("Verdict", verdict(plan)),
        ("Needs", needs(plan)),
        ("Headroom", size(max(headroom, 0)) if plan.fits and headroom is not None else ""),
        ("Step", _step(plan)),
        (work, timing.duration(effort.seconds) if effort else ""),
        ("Cost", timing.money(effort.cost) if effort and effort.cost is not None else ""),
    ]


def _step(plan: Plan) -> str:
    if not (plan.fits and plan.timing and plan.timing.step_seconds):
        return ""
    return "~" * plan.timing.is_rough + timing.duration(plan.timing.step_seconds)


def _comparison(search: Search) -> Iterator[str]:
    efforts = ranking.efforts(search)
    fastest, cheapest = ranking.fastest(efforts), ranking.cheapest(efforts)
    if not fastest or len(search.rows) == 1:
        return
    if fastest.row.plan.lone_server:
        yield f"Of the rows that keep up, {setting(search, fastest.row)} answers fastest."
        if cheapest:
            yield f"The cheapest of them is {setting(search, cheapest.row)}."
        return
    if efforts[1:]:
        of_timed = " of those with a time" * (len(efforts) < sum(r.plan.fits for r in search.rows))
        yield f"The fastest{of_timed} is {setting(search, fastest.row)}."
    if cheapest and sum(each.cost is not None for each in efforts) > 1:
        of_priced = " of those with a price" * any(each.cost is None for each in efforts)
        yield f"The cheapest{of_priced} is {setting(search, cheapest.row)}."
    first = efforts[0].row
    has_steps = first.plan.timing and first.plan.timing.step_seconds
    if not ranking.have_jobs(search) and has_steps:
        yield (
            f"The job's length is unknown, so each row is timed on the work that {label(first)} "
            f"does in {ranking.STEPS:,} steps. Give the length with --total-steps."
        )
    elif any(each.is_scaled for each in efforts):
        yield f"The rows do different amounts of work, so each is timed on that of {label(first)}."
    if has_steps and any(
        each.row.plan.timing and each.row.plan.timing.is_rough for each in efforts
    ):
        yield "A ~ marks a time that is only rough."


def verdict(plan: Plan) -> str:
    return _VERDICTS[plan.verdict] + " with caveats" * wording.has_caveats(plan)


def needs(plan: Plan) -> str:
    if plan.cards_that_would_do is not None:
        return size(plan.devices[0].needed_bytes)
    ran_out = plan.verdict is Verdict.DOES_NOT_FIT and plan.reasons[0].code != "refused"
    return f"over {size(plan.card.total_memory)}" if ran_out and not plan.server else ""


def label(row: Row) -> str:
    return _label(row.plan, row.values)


def setting(search: Search, row: Row) -> str:
    """Its label, with the value that was found."""
    found = {search.largest.name: str(row.largest)} if search.largest and row.largest else {}
    return _label(row.plan, row.values | found)


def _label(plan: Plan, values: Mapping[str, str]) -> str:
    return ", ".join([plan.card.name, *(f"{name}={value}" for name, value in values.items())])


def headline(search: Search) -> str:
    fitting = [row for row in search.rows if row.plan.fits]
    if not search.rows:
        return "The search was interrupted before it had an answer."
    if len(search.rows) > 1 or not search.largest:
        return f"{len(fitting)} of {count(len(search.rows), 'row')} fit{'s' * (len(fitting) == 1)}."
    row, name = search.rows[0], search.largest.name
    if row.largest is not None:
        at_least = "at least " * (not row.is_settled)
        return f"The largest {name} that fits on {label(row)} is {at_least}{row.largest}."
    if row.plan.verdict is Verdict.DOES_NOT_FIT:
        return f"No {name} fits on {label(row)}."
    return f"No {name} was found to fit on {label(row)}."


def explanation(search: Search) -> Iterator[str]:
    """What follows the headline. Rows that need the same sentence share it."""
    yield from _comparison(search)
    rows_by_text: dict[str, list[Row]] = {}
    for row in search.rows:
        for text in _about(search, row):
            rows_by_text.setdefault(text, []).append(row)
    for text, rows in rows_by_text.items():
        if len(rows) == len(search.rows):
            yield text
        else:
            more = f" and {len(rows) - _LISTED_ROWS} more" if rows[_LISTED_ROWS:] else ""
            yield f"{'; '.join(map(label, rows[:_LISTED_ROWS]))}{more}: {text}"
    if search.was_interrupted and search.rows:
        yield "The search was interrupted, so some rows are missing."


def _about(search: Search, row: Row) -> Iterator[str]:
    plan = row.plan
    if search.largest and row.largest is not None:
        yield from _about_largest(search, row, row.largest)
    elif search.largest and len(search.rows) == 1:
        yield f"Tried {', '.join(str(trial.value) for trial in row.trials)}."
    if len(search.rows) == 1:
        return  # its whole plan is shown
    if plan.fits and not plan.card.platform.is_timed:
        yield from timing.caveats(plan)
    if wording.has_caveats(plan):
        yield wording.headline(plan)
    if plan.server and plan.server.longest_length:
        yield f"It would start with a length of up to about {plan.server.longest_length:,}."
    if plan.verdict in (Verdict.CANNOT_TELL, Verdict.FAILED):
        yield plan.reasons[0].text
    if plan.verdict is Verdict.FAILED and row.output.strip():
        yield f"Its last line was: {row.output.strip().splitlines()[-1]}"


def _about_largest(search: Search, row: Row, largest: int) -> Iterator[str]:
    assert search.largest
    name, above = search.largest.name, [each for each in row.trials if each.value > largest]
    if largest == search.largest.high:
        yield f"{largest} is the end of the range, so a larger {name} may fit too."
    elif not row.is_settled and not above:
        yield f"Memory stopped growing with {name}. Does the program use it, and have enough data?"
    elif not row.is_settled:
        yield f"The search ran out of trials. Give it a range, as in --largest {name}=LOW..HIGH."
    elif len(search.rows) == 1:
        plans = count(len(row.trials), "plan")
        yield f"{above[0].value} {_NEXT_VALUE[above[0].fit]}. The search took {plans}."
    if below := [t.value for t in row.trials if t.value < largest and t.fit is Fit.TOO_LARGE]:
        yield f"{below[-1]} doesn't fit although it is smaller, so {largest} leaves no margin."


def command(row: Row) -> str:
    """The single plan of this row, for a shell."""
    return shlex.join(row.command)


def progress(plan: Plan, values: Mapping[str, str]) -> str:
    need = f", needs {amount}" if (amount := needs(plan)) else ""
    return f"{_label(plan, values)}: {verdict(plan)}{need}"
