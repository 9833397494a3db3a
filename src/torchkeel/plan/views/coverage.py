"""Says how much of the program's run a verdict speaks of."""

from collections.abc import Iterator

from torchkeel.base.sizes import format_size as size
from torchkeel.plan.coverage import LoaderCoverage
from torchkeel.plan.result import Plan
from torchkeel.report.wording import count, listing, place


def where_it_ran_out(plan: Plan) -> Iterator[str]:
    coverage = plan.coverage
    if coverage.stage_at_overflow == "largest_batch" and coverage.training:
        yield f"The first steps fit. It ran out on {_largest(coverage.training[-1])}."
    elif coverage.stage_at_overflow == "evaluation":
        start = "Training fits. It" if plan.steps else "It"
        loader = coverage.evaluations[-1] if coverage.evaluations else None
        if loader and loader.batches and loader.gathered_bytes:
            whole, batches = loader.gathered_bytes, count(loader.batches, "batch", "batches")
            yield f"{start} ran out in evaluation, which gathers {size(whole)} from {batches}."
        else:
            yield f"{start} ran out in evaluation."
    elif coverage.skipped_steps:
        yield f"It ran out after {count(plan.steps + coverage.skipped_steps, 'step')}."


def covered(plan: Plan) -> Iterator[str]:
    """For a plan that looked ahead: what it saw, and what it took on trust."""
    coverage, seen = plan.coverage, []
    if coverage.skipped_steps and not coverage.has_endless_loop:
        seen.append(f"{plan.steps + coverage.skipped_steps:,} steps (from {plan.steps:,} of them)")
    elif plan.steps:
        seen.append(count(plan.steps, "step"))
    seen += list(dict.fromkeys(map(_training, coverage.training)))[:3]
    seen += list(dict.fromkeys(_evaluation(each, plan) for each in coverage.evaluations))[:3]
    seen += ["a checkpoint"] * coverage.has_saved_a_checkpoint
    seen += ["the end of the program"] * (plan.stop.reason == "exit")
    if seen:
        yield f"The plan covered {listing(seen)}."
    yield from dict.fromkeys(_taken_on_trust(plan))


def _taken_on_trust(plan: Plan) -> Iterator[str]:
    coverage = plan.coverage
    for loader in (*coverage.training, *coverage.evaluations):
        name, measured = f"The DataLoader at {place(loader.line)}", loader.measured
        if loader.error:
            yield f"{name} failed at batch {measured + 1:,}, as a real run may: {loader.error}"
        elif loader.has_missed_batches:
            rest = "has no known end" if loader.batches is None else f"has {loader.batches:,}"
            why = "Several reach one length" if loader.shapes == "varied" else "They are alike"
            yield (
                f"{name} gave {measured:,} batches in {coverage.look_ahead_seconds:g} s, and "
                f"{rest}. {why}, which was taken as the limit; --look-ahead gives it more time."
            )


def _largest(loader: LoaderCoverage) -> str:
    shape = f" (shape {list(loader.largest_shape)})" if loader.largest_shape else ""
    return f"the largest of {count(loader.measured, 'batch', 'batches')}{shape}"


def _training(loader: LoaderCoverage) -> str:
    if loader.shapes == "varied":
        return _largest(loader)
    known = loader.batches if loader.shapes == "fixed" else None
    return f"{count(known or loader.measured, 'batch', 'batches')} of one shape"


def _evaluation(loader: LoaderCoverage, plan: Plan) -> str:
    what = "an evaluation" if plan.steps else "a loop"
    if loader.batches is None:
        return f"the start of {what}"
    if not loader.is_shortened:
        return f"{what} of {count(loader.served, 'batch', 'batches')}"
    return f"{what} of {loader.batches:,} batches (from {loader.served:,} of them)"
