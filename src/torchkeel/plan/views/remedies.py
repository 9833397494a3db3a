"""The words for a job's shortfall and its remedies. They are plain text."""

from collections.abc import Iterator

from torchkeel.adapters.remedies.changes import Code, Effect
from torchkeel.base.sizes import format_size as size
from torchkeel.plan.result import Plan, Remedy, Verdict
from torchkeel.plan.views.timing import duration
from torchkeel.report.wording import listing, module_name

TITLES = ("", "Change", "Needs", "Fits", "Step", "Results")

_NAMES = {
    Code.EXPANDABLE_SEGMENTS: "expandable segments",
    Code.NO_GRAD: "torch.no_grad()",
    Code.ATTENTION: "a fused attention kernel",
    Code.FUSED_OPTIMIZER: "a fused optimizer",
    Code.CHECKPOINTING: "checkpointing",
    Code.CHUNKED_LOSS: "a loss in chunks",
    Code.TILING: "tiling",
    Code.OFFLOAD: "offloading to the host",
    Code.SMALLER_BATCH: "a smaller batch",
    Code.AUTOCAST: "autocast",
    Code.HALF_WEIGHTS: "16-bit weights",
    Code.OPTIMIZER_8BIT: "an 8-bit optimizer",
    Code.QUANTIZE: "quantized weights",
    Code.SHORTER_INPUT: "a smaller input",
    Code.SHARD: "sharding over more cards",
}
_FITS = {Verdict.FITS: "yes", Verdict.CANNOT_TELL: "can't tell", Verdict.DOES_NOT_FIT: "no"}
_EFFECTS = {Effect.NONE: "same", Effect.ROUNDING: "differ in rounding", Effect.RESULTS: "differ"}
_LISTED_PARTS = 3


def need(plan: Plan, where: str) -> str:
    """Completes "Doesn't fit on l4"."""
    needed, is_whole = plan.devices[0].needed_bytes, plan.cards_that_would_do is not None
    short = needed - plan.card.total_memory
    if not (is_whole or (plan.shortfall and short > 0)):
        return ""
    more = f", which is {size(short)} too much" * (short > 0)
    return f": it needs {'about' if is_whole else 'at least'} {size(needed)}{where}{more}"


def shortfall(plan: Plan) -> Iterator[str]:
    """What follows the reason why a job doesn't fit, or only just."""
    if not (found := plan.shortfall):
        return
    least = sum(found.parts.values()) / 20
    parts = [f"{part.value} ({size(n)})" for part, n in found.parts.items() if n >= least]
    asker = f"That request was for {module_name(found.asked_by)}. " if found.asked_by else ""
    yield f"{asker}The job's peak is mostly {listing(parts[:_LISTED_PARTS])}."
    if plan.remedies is not None:
        return
    if needed := found.expandable_bytes:
        variable = plan.card.platform.allocator_variable
        yield (
            f"It fits with {variable}={found.expandable_settings}, and then needs "
            f"{size(needed)}. --remedies plans that and other changes."
        )
    elif names := [_NAMES[code] for code in found.promising]:
        yield f"Add --remedies to plan what could make room, such as {listing(names, 'or')}."
    else:
        yield "Add --remedies to plan changes that could make room."


def progress(remedy: Remedy | None) -> str:
    if remedy is None:
        return "running the program again, with no limit on memory, to learn all that it needs"
    need = f"needs {size(remedy.needed_bytes)}" if remedy.needed_bytes else "doesn't fit"
    need = "the program fails" if remedy.failure else need
    return f"with {listing(remedy.summaries)}: {need}"


def rows(plan: Plan) -> Iterator[tuple[str, ...]]:
    for number, remedy in enumerate(plan.remedies or (), 1):
        # A job that fits may reserve more than its share, until the allocator has to give it up.
        is_cache = remedy.has_room and (remedy.needed_bytes or 0) > plan.card.total_memory
        need = "the card" if is_cache else remedy.needed_bytes and size(remedy.needed_bytes)
        yield (
            str(number),
            ", ".join(remedy.summaries),
            need or "",
            _FITS.get(remedy.verdict, "fails"),
            duration(remedy.step_seconds) if remedy.step_seconds else "",
            "" if remedy.failure else _EFFECTS[remedy.effect],
        )


def worth_making(plan: Plan) -> Iterator[tuple[int, Remedy]]:
    """Those that have room, or else the nearest, with their numbers."""
    for number, remedy in enumerate(plan.remedies or (), 1):
        if remedy.has_room or (number == 1 and not remedy.failure):
            yield number, remedy


def instructions(plan: Plan) -> Iterator[str]:
    """These lines must not be broken."""
    for number, remedy in worth_making(plan):
        yield from (f"{'' if n else number:>2}  {line}" for n, line in enumerate(remedy.how))


def conclusion(plan: Plan) -> Iterator[str]:
    remedies, found = plan.remedies or (), plan.shortfall
    for number, remedy in enumerate(remedies, 1):
        if remedy.failure:
            yield f"With {number}, the program fails: {remedy.failure}"
        elif remedy.doubt and remedy.has_room and number == 1:
            yield f"With {number} it had room, but a doubt remains. {remedy.doubt}"
    if any(remedy.has_room for remedy in remedies):
        return
    if plan.lone_server and remedies:
        yield "Nothing that was planned starts. Try a larger card, or a 4-bit model."
        return
    if not found:
        yield "No change was planned: " + ("it fits." if plan.fits else "memory isn't the doubt.")
        return
    if remedies and (nearest := remedies[0]).needed_bytes:
        cards = nearest.cards_that_would_do
        card = f", and with it the job has room on {cards[0].name}" if cards else ""
        yield f"Nothing that was planned fits. The first came nearest{card}."
    offered = {Code.EXPANDABLE_SEGMENTS, *(offer.code for offer in plan.offers)}
    if names := [_NAMES[code] for code in found.promising if code not in offered]:
        yield (
            f"The trace also points to {listing(names, 'or')}, but the plan found no line in this "
            "program at which to make that change. Make it by hand, and plan again."
        )
    elif not remedies:
        yield "The trace points to no change that could make enough room."
