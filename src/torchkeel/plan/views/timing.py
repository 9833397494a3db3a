"""What a plan says about time, in the words that the terminal and the page share."""

import math

from torchkeel.plan.result import Plan, PlannedDevice
from torchkeel.report.wording import count
from torchkeel.timing.card import missing_rates
from torchkeel.timing.estimate import Generation, Timing

_PARTS = {
    "products": "Matrix products",
    "convolutions": "Convolutions",
    "attention": "Attention",
    "memory_bound": "Memory-bound kernels",
    "copies": "Copies to and from the card",
    "communication": "Exposed communication",
    "waiting": "Waiting for the host",
}
_UNITS = (("h", 3600, 2), ("min", 60, 2), ("s", 1, 1), ("ms", 1e-3, 0))  # each from this many up


def duration(seconds: float) -> str:
    """With two or three digits, which is all that a prediction deserves."""
    unit, size = next((unit, size) for unit, size, least in _UNITS if seconds >= least * size)
    value = seconds / size
    return f"{value:,.{0 if value >= 10 else 1 if value >= 1 else 2}f} {unit}"


def headline(timing: Timing) -> str:
    """Such as "about 412 ms a step (360 ms to 490 ms)"."""
    about = "roughly" if timing.is_rough else "about"
    what = "on the card in all" if timing.step_seconds is None else "a step"
    spread = f"{duration(timing.low_seconds)} to {duration(timing.high_seconds)}"
    return f"{about} {duration(timing.seconds)} {what} ({spread})"


def parts(plan: Plan, device: PlannedDevice) -> list[tuple[str, float, float]]:
    """The label, the seconds and the share of each part that is worth a line, largest first."""
    if not (timing := device.timing) or not timing.seconds:
        return []
    labels = dict(_PARTS)
    if sum(each.pid == device.pid for each in plan.devices) > 1:
        labels["waiting"] = "Waiting for other cards or the host"
    split = timing.split._asdict().items()
    rows = [(labels[name], seconds, seconds / timing.seconds) for name, seconds in split]
    return sorted((row for row in rows if row[2] >= 0.005), key=lambda row: -row[1])


def caveats(plan: Plan) -> list[str]:
    """The sentences that go with the figures, or that say why there are none."""
    if not plan.card.platform.is_timed:
        vendor = plan.card.platform.vendor
        return [
            f"There is no time, since the model of time has not been fitted to {vendor}'s cards."
        ]
    if missing := missing_rates(plan.card):
        return [
            f"To get a time, add these keys to {plan.card.name}'s profile: {', '.join(missing)}."
        ]
    timings = [device.timing for device in plan.devices if device.timing]
    if not timings:
        return []
    waits_for_data = any(doubt.code == "loading" for each in timings for doubt in each.doubts)
    sentences = [] if waits_for_data else ["Work on the CPU is not included."]
    if doubts := dict.fromkeys(doubt.text for each in timings for doubt in each.doubts):
        sentences.append(f"This time is rough: {'; '.join(doubts)}.")
    if timings[0].is_borrowed:
        sentences.append(
            f"No kernels were measured on {plan.card.name}, so its efficiencies are borrowed from "
            "cards of a similar architecture."
        )
    return sentences


def totals(plan: Plan) -> list[str]:
    generation = plan.timing and plan.timing.generation
    return ([_generating(generation)] if generation else []) + _job_totals(plan)


def _generating(call: Generation) -> str:
    size = f" with {count(call.prompt_tokens, 'prompt token')}" if call.prompt_tokens else ""
    first = (
        f"For {count(call.sequences, 'sequence')}{size}, generate takes about "
        f"{duration(call.first_token_seconds)} to the first token"
    )
    if (rate := call.tokens_per_second) is None:
        return f"{first}."
    together = " in all" * (call.sequences > 1)
    return f"{first}, and then makes {rate:,.{int(rate < 10)}f} tokens a second{together}."


def _job_totals(plan: Plan) -> list[str]:
    """The time of the whole job and of one pass, with its cost if the card has a price."""
    timing, job, sentences = plan.timing, plan.job, []
    if timing is None:
        return []
    if timing.step_seconds is None:
        cost = plan.cost_of(timing.seconds)
        return [] if cost is None else [f"That costs about {money(cost)}."]
    if job:
        sentences.append(f"The whole job, {count(job.steps, 'step')}, {_takes(plan, job.seconds)}")
    loader = next(iter(plan.coverage.training), None)
    if loader and loader.batches:
        steps = math.ceil(loader.batches / loader.per_step)
        if not job or steps <= job.steps:
            takes = _takes(plan, steps * timing.step_seconds, is_priced=not job)
            sentences.append(f"One pass over the data, {count(steps, 'step')}, {takes}")
    elif not job:
        sentences.append(f"A run of 1,000 steps {_takes(plan, 1000 * timing.step_seconds)}")
    return sentences + ["Give the job's length with --total-steps."] * (job is None)


def _takes(plan: Plan, seconds: float, *, is_priced: bool = True) -> str:
    cost = plan.cost_of(seconds) if is_priced else None
    on_cards = f" on {plan.card_count} cards" * (plan.card_count > 1)
    paid = "" if cost is None else f", for a cost of {money(cost)}{on_cards}"
    return f"takes about {duration(seconds)}{paid}."


def money(amount: float) -> str:
    """In the currency of the user's price, with at least two digits that count."""
    places = 2 if amount >= 0.1 or amount <= 0 else 1 - math.floor(math.log10(amount))
    return f"{amount:,.{places}f}"


def slowest_device(plan: Plan) -> PlannedDevice:
    return next((each for each in plan.devices if each.timing is plan.timing), plan.devices[0])
