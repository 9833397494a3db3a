"""The doubts that come of what a plan neither ran nor bounded. Each says how to settle it."""

from collections.abc import Iterator

from torchkeel.plan.coverage import Gap
from torchkeel.plan.evidence import Evidence, Outcome
from torchkeel.plan.result import Reason, Verdict
from torchkeel.report.wording import place
from torchkeel.snapshots.model import Frame

_ALL = "--steps all runs every iteration."
_TEXTS = {
    "branch": (
        "A branch at {place} never ran, and may use the card. It depends on something that a plan "
        "can't foresee, such as the time or a loss. Make its condition true for one plan, or try "
        "--steps all."
    ),
    "swallowed": (
        "The program caught an error at {place} each time it got there, so what follows never ran "
        "({detail}). Remove the cause, and plan again."
    ),
    "irregular": (
        "The loop at {place} kept bringing new shapes or work that its batches don't explain, so "
        f"a larger one may come. A longer --look-ahead follows it further, and {_ALL}"
    ),
    "unmeasured": (
        "The batches of the loop at {place} vary in size, and there was no time to measure them "
        "all. A larger one may come. Give it more time with --look-ahead {detail}."
    ),
    "gathered": (
        "The loop at {place} gathers results in a way that the plan can't extend, so what follows "
        f"ran on too few of them. {_ALL}"
    ),
    "dropped": (
        "An iteration of the loop at {place} ran out of memory, and the program went on without "
        "trying it again. --keep-going tells how much it needs."
    ),
    "growth": (
        "Memory still grew in the loop at {place}{detail}, and the plan can't tell where that "
        f"ends. A longer --look-ahead follows it further, and {_ALL}"
    ),
}


def from_gaps(evidence: Evidence) -> Iterator[Reason]:
    return map(_reason, evidence.coverage.gaps)


def from_the_ending(outcome: Outcome) -> Iterator[Reason]:
    """A plan that ends the program has not seen what would have followed."""
    stop = outcome.stop
    for each in sorted(outcome.evidence, key=lambda each: not each.cards):
        if (line := each.coverage.unfinished_at) and (each.cards or stop.reason != "exit"):
            how = "Remove the cause of that end, or plan the rest as a program of its own."
            if stop.reason == "signal":
                how = "Let it run to its end."
            elif stop.reason in ("time", "steps"):
                how = "A longer --look-ahead goes further, and --steps all has no limit."
            yield never_ran(f"The plan ended before the rest of {place(line)} had run. {how}", line)
            return


def after_failure(outcome: Outcome) -> Reason:
    line = next((each.coverage.failed_at for each in outcome.evidence if each.cards), None)
    return never_ran(
        f"The program failed{f' at {place(line)}' if line else ''}, so what follows never ran. "
        "That may be because the plan had skipped in its loops, which --steps all doesn't do.",
        line,
    )


def never_ran(text: str, line: Frame | None) -> Reason:
    return Reason(Verdict.CANNOT_TELL, "never_ran", text, line)


def _reason(gap: Gap) -> Reason:
    detail = gap.detail
    if gap.kind == "growth":
        detail = detail and f", by {detail} each time"
    elif gap.kind == "unmeasured":
        detail = detail or "SECONDS"
    text = _TEXTS[gap.kind].format(place=place(gap.line), detail=detail)
    code = "growth" if gap.kind == "growth" else "never_ran"
    return Reason(Verdict.CANNOT_TELL, code, text, gap.line)
