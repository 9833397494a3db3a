"""The sentences about a plan that the terminal and the page share. They are plain text."""

import os
import re
from collections.abc import Iterator, Sequence

from torchkeel.base.sizes import format_size as size
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.result import Plan, Verdict
from torchkeel.plan.views import coverage, remedies, server
from torchkeel.report import wording
from torchkeel.report.wording import count, listing
from torchkeel.snapshots.model import Frame
from torchkeel.virtual_gpu.state.findings import Guess

_LISTED_PATHS = 5
_LISTED_CARDS = 4
_LISTED_PLACES = 3
_PLAN_AGAIN = "Plan again for one, since kernels differ by card."
_OFFLOADED = "offloaded"  # the code of a note whose text completes "Fits ..., but only with"


def place(line: Frame | None) -> str:
    return wording.place(line if line and line.line else None)


def rank_name(plan: Plan) -> str:
    return f"rank {plan.rank} of {plan.world_size}"


def headline(plan: Plan) -> str:
    if plan.lone_server:
        return server.headline(plan, plan.lone_server)
    device, cards = plan.devices[0], len({each.device for each in plan.devices})
    as_rank = f" as {rank_name(plan)}" if plan.world_size else ""
    if plan.verdict is Verdict.FAILED:
        return f"No verdict: the program failed{as_rank}."
    card = f"{cards} x {plan.card.name}" if cards > 1 else plan.card.name + as_rank
    fullest = " on the fullest card" * (cards > 1)
    offloaded = next((f" with {n.text}" for n in plan.notes if n.code == _OFFLOADED), "")
    even = offloaded and f", even{offloaded}"
    if plan.verdict is Verdict.CANNOT_TELL:
        return f"Can't tell whether it fits on {card}{even}."
    if plan.verdict is Verdict.DOES_NOT_FIT:
        return f"Doesn't fit on {card}{even}{remedies.need(plan, fullest)}."
    if offloaded:
        return f"Fits on {card}, but only{offloaded}."
    if device.out_of_memory:
        shape = plan.recovered_batch_shape
        batch = f" with a batch of shape {list(shape)}" if shape else ""
        return f"Fits on {card}{batch}, after recovering from running out of memory."
    headroom = device.headroom_bytes or 0
    return f"Fits on {card}, with {size(headroom) if headroom > 0 else 'little'} to spare{fullest}."


def has_caveats(plan: Plan) -> bool:
    """Whether it fits, but not as it was written."""
    is_offloaded = any(note.code == _OFFLOADED for note in plan.notes)
    return plan.fits and (is_offloaded or any(device.out_of_memory for device in plan.devices))


def explanation(plan: Plan, *, verbose: bool = True) -> Iterator[str]:
    """What follows the headline."""
    if plan.lone_server:
        yield from server.explanation(plan, plan.lone_server)
        return
    yield from (reason.text for reason in plan.reasons)
    codes, device = {reason.code for reason in plan.reasons}, plan.devices[0]
    if "out_of_memory" in codes:
        yield from coverage.where_it_ran_out(plan)
    yield from remedies.shortfall(plan)
    if codes & {"out_of_memory", "guessed_size", "overestimate", "margin"}:
        yield _other_cards(plan)
    elif device.out_of_memory:
        yield (
            f"It caught {count(len(device.out_of_memory), 'out-of-memory error')}, the last from "
            f"{place(device.out_of_memory[-1].line)}. The peaks include the attempts that failed."
        )
    elif plan.fits:
        yield from _smaller_cards(plan)
    if "failed" in codes and any(guess.kind != "weights" for guess in plan.guesses):
        yield "If it works on a real GPU, a value that the plan guessed may have misled it."
    yield from _ending(plan)
    if plan.fits and (plan.world_size or 1) > 1:
        yield (
            "The other ranks were taken to be like this one. If one holds more, as a pipeline's "
            "stage may, plan it with --rank."
            if device.nccl_groups
            else "It exchanged nothing through NCCL, so the other ranks made no difference."
        )
    if verbose and plan.versions and plan.verdict is not Verdict.FAILED:
        versions = ", ".join(f"{name} {version}" for name, version in plan.versions.items())
        yield f"The answer holds for {versions}."


def guesses(plan: Plan, *, verbose: bool = True) -> Iterator[str]:
    """Every layer has its line, and so has every logged metric. So those share a row."""
    if plan.stop.reason == "served":  # only the engine's own warm-up saw them
        return
    weights: dict[str, list[Frame]] = {}
    shown = [guess for guess in plan.guesses if verbose or _could_change_the_answer(guess, plan)]
    metrics = [guess for guess in shown if _is_metric(guess)]
    for guess in shown:
        if guess.kind == "weights":
            weights.setdefault(guess.description, []).append(guess.line)
        elif not (metrics[1:] and _is_metric(guess)):
            through = f", through {place(guess.origin)}" if guess.origin != guess.line else ""
            times = count(guess.count, "time")
            yield f"{place(guess.line)}: {guess.description} ({times}{through})"
    if metrics[1:]:
        times = count(sum(guess.count for guess in metrics), "time")
        yield (
            f"{_places([guess.line for guess in metrics])}: unknown numbers such as losses and "
            f"metrics were read as made-up ones ({times})"
        )
    for description, lines in weights.items():
        yield f"{_places(lines)}: {description}"


def _could_change_the_answer(guess: Guess, plan: Plan) -> bool:
    """A size could, and so could a condition or a count that the user's own code reads."""
    if guess.kind != "value":
        return guess.kind == "size"
    steers = re.match(r"an unknown (bool|int)\w* read as", guess.description)
    return plan.verdict is Verdict.FAILED or bool(steers and guess.origin == guess.line)


def _is_metric(guess: Guess) -> bool:
    """A single number. A bool is a condition, which may have changed the program's course."""
    return bool(re.match(r"an unknown (?!bool)\w+ (read as|tensor \[1?\])", guess.description))


def _places(lines: Sequence[Frame]) -> str:
    names = list(dict.fromkeys(map(place, lines)))
    more = [count(len(names) - _LISTED_PLACES, "other line")] if names[_LISTED_PLACES:] else []
    return listing(names[:_LISTED_PLACES] + more)


def notes(plan: Plan) -> list[str]:
    return [*remarks(plan), *file_notes(plan)]


def remarks(plan: Plan) -> Iterator[str]:
    yield from (note.text for note in plan.notes if note.code != _OFFLOADED)
    for line in plan.compiled_at:
        yield f"torch.compile at {place(line)} ran eagerly. Compiled code needs other amounts."
    if any(device.history_is_cut for device in plan.devices):
        yield "The run was too long to record whole: the holders are from its first part."
    for device in plan.devices:
        if device.growth_bytes_per_step and plan.stop.reason == "exit":
            yield f"Memory grew by {size(device.growth_bytes_per_step)} a step, up to the end."
    if plan.withheld:
        yield f"Nothing was uploaded. These calls did nothing: {', '.join(plan.withheld)}."


def file_notes(plan: Plan) -> Iterator[str]:
    files = plan.files
    if dropped := sorted((*files.removed, *files.unchanged), key=_is_out_of_sight):
        yield (
            f"The program's changes to {_paths(dropped)} were dropped. "
            "To keep one, add --allow-writes PATH."
        )
    for allowed, path, reason in files.obstacles:
        subject = "it" if path == allowed else _paths([path])
        yield f"Of {_paths([allowed])}, nothing but logs could stay, because {subject} {reason}."
    if files.kept:
        yield f"These changes stayed: {_paths(files.kept, len(files.kept))}."
    if files.downloaded:
        caches = _paths([os.path.commonpath(list(map(os.path.dirname, files.downloaded)))])
        yield f"What was downloaded whole stayed in {caches}."


def _is_out_of_sight(path: str) -> bool:
    """Whether it is hidden, as caches are, or outside the working folder."""
    return "/." in f"/{os.path.relpath(path)}"


def _other_cards(plan: Plan) -> str:
    cards = plan.cards_that_would_do
    if cards is None:
        if not plan.shortfall and any(device.was_refused for device in plan.devices):
            return "Add --keep-going to learn how much it needs, and which cards have that."
        return "The program didn't get far enough to show all that it needs."
    if not cards:
        more = " If the job shards its state, try a larger --world-size." * bool(plan.world_size)
        vendor = plan.card.platform.vendor
        return f"No single {vendor} card of `torchkeel devices` has that much.{more}"
    return f"The smallest cards with room are {_names(cards)}. {_PLAN_AGAIN}"


def _smaller_cards(plan: Plan) -> Iterator[str]:
    room = plan.card.total_memory
    if cards := [c for c in plan.cards_that_would_do or () if c.total_memory < 0.9 * room]:
        yield f"Smaller cards have room too: {_names(cards)}. {_PLAN_AGAIN}"


def _names(cards: Sequence[DeviceProfile]) -> str:
    return listing([card.name for card in cards[:_LISTED_CARDS]])


def _ending(plan: Plan) -> Iterator[str]:
    """How much of the program the verdict speaks of, and why the plan ended."""
    stop, steps = plan.stop, count(plan.steps, "optimizer step")
    where = f" at {place(stop.line)}" if stop.line and stop.line.line else ""
    has_looked_ahead = plan.coverage.look_ahead_seconds > 0
    is_shortened = plan.coverage.has_skipped
    if has_looked_ahead and plan.fits and (is_shortened or stop.reason != "exit"):
        yield from coverage.covered(plan)
    if stop.reason == "exit":
        if not is_shortened and not plan.exit_status:
            yield f"The program ran to its end{f', in {steps}' if plan.steps else ''}."
        elif not is_shortened and plan.steps:
            yield f"It had taken {steps}."
        return
    if stop.reason == "file":
        yield (
            f"The plan ended after {steps}, because the program was about to {stop.action} "
            f"{_paths([stop.path or ''])}{where}, and {plan.files.refusal}. It is untouched. To go "
            "further, give the program another path, or let it open the file only for reading."
        )
    elif stop.reason == "checkpoint":
        why = "is too large to invent" + (", or needs other ranks" if plan.world_size else "")
        yield f"The plan ended after {steps}, before a checkpoint{where} that {why}."
    elif stop.reason == "out_of_memory":
        yield f"The plan ended after {steps}, because the program kept running out of memory."
    elif stop.reason == "signal":
        yield f"The plan was interrupted after {steps}."
    elif stop.reason == "upload":
        yield (
            f"The plan ended{where}, before the program could send something to {stop.path}. "
            "That might have held invented values. What follows wasn't planned."
        )
    elif stop.reason == "time":
        yield f"The plan ended{where}, because looking ahead took too long."
    elif not (has_looked_ahead and plan.fits):
        yield f"The plan stopped the program after {steps}."
    if plan.fits and not has_looked_ahead:
        yield "The verdict covers only those steps. Without --steps, a plan looks further ahead."


def _paths(paths: Sequence[str], most: int = _LISTED_PATHS) -> str:
    relative = ((path, os.path.relpath(path)) for path in paths[:most])
    names = ", ".join(path if short.startswith("..") else short for path, short in relative)
    return names + (f" and {len(paths) - most:,} more" if paths[most:] else "")
