"""Judges a plan: it says "fits" or "doesn't fit" only when nothing that it saw casts doubt."""

import signal
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum
from typing import NamedTuple

from torchkeel.base.sizes import format_size as size
from torchkeel.hardware.catalog import device_profiles
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan.allowances import allowances
from torchkeel.plan.messages import Evidence
from torchkeel.plan.supervisor import Outcome
from torchkeel.plan.usage import Usage
from torchkeel.report.wording import place
from torchkeel.snapshots.model import Frame


class Verdict(Enum):
    """From the weakest claim on the result to the strongest."""

    FITS = "fits"
    CANNOT_TELL = "cannot_tell"
    FAILED = "failed"
    DOES_NOT_FIT = "does_not_fit"


class Reason(NamedTuple):
    verdict: Verdict
    code: str
    text: str
    line: Frame | None = None


@dataclass(frozen=True)
class Plan:
    profile: DeviceProfile
    outcome: Outcome
    usages: list[Usage]  # of the processes that used the GPU, the hungriest first
    reasons: list[Reason]  # against "fits", the strongest first

    @property
    def verdict(self) -> Verdict:
        return self.reasons[0].verdict if self.reasons else Verdict.FITS

    @property
    def has_seen_all_it_needs(self) -> bool:
        """A program that met an out-of-memory error would have gone on to ask for more."""
        was_refused = any(o.raised for usage in self.usages for o in usage.evidence.overflows)
        is_cut = any(r.code in ("failed", "unsupported", "lost", "too_early") for r in self.reasons)
        return bool(self.usages) and not was_refused and not is_cut

    def cards_that_would_do(self) -> list[DeviceProfile]:
        """Smallest first. A card from before Ampere lacks bfloat16 and flash attention."""
        oldest = min(self.profile.compute_capability or (0, 0), (8, 0))
        cards = (card for card in device_profiles() if (card.compute_capability or ()) >= oldest)
        fitting = (card for card in cards if all(_has_room(card, each) for each in self.usages))
        return sorted(fitting, key=lambda card: card.total_memory)


def judge(outcome: Outcome, profile: DeviceProfile) -> Plan:
    used = [each for each in outcome.evidence if each.peak_reserved or each.overflows]
    used.sort(key=lambda each: (not each.overflows, -each.peak_reserved))
    usages = [Usage(each, profile) for each in used]
    reasons = [reason for usage in usages for reason in _from_memory(usage, outcome)]
    reasons += _from_unsupported_calls(outcome)
    if failure := _failure(outcome):
        # What a program that broke off never got to do is no news.
        reasons = [reason for reason in reasons if reason.code in _EXPLAIN_A_FAILURE]
        if not any(_explains_failure(reason, outcome) for reason in reasons):
            reasons.append(failure)
    elif not usages and not reasons:
        reasons.append(_unused(outcome))
    else:
        reasons += _from_sharing(usages, profile)
    reasons.sort(key=lambda reason: -list(Verdict).index(reason.verdict))
    return Plan(profile, outcome, usages, list(dict.fromkeys(reasons)))


_EXPLAIN_A_FAILURE = ("out_of_memory", "guessed_size", "unsupported")


def _explains_failure(reason: Reason, outcome: Outcome) -> bool:
    if reason.code != "unsupported":
        return True
    return any(call.raised for each in outcome.evidence for call in each.unsupported)


def _doubt(code: str, text: str, line: Frame | None = None) -> Reason:
    return Reason(Verdict.CANNOT_TELL, code, text, line)


def _from_memory(usage: Usage, outcome: Outcome) -> Iterator[Reason]:
    evidence, stop = usage.evidence, outcome.stop
    if not evidence.is_final:
        text = f"Process {evidence.pid} was killed before it could report: it may have needed more."
        yield _doubt("lost", text)
        return
    ended_well = not (outcome.exit_status or evidence.died_of) and stop.reason != "out_of_memory"
    if evidence.overflows and not usage.has_recovered(ended_well=ended_well):
        yield _overflow(usage)
        return
    for line in evidence.idle_optimizers:
        yield _doubt(
            "optimizer_never_stepped",
            f"The optimizer from {place(line)} never stepped, so its state isn't counted."
            + (" Plan more --steps." if stop.reason == "steps" else ""),
            line,
        )
    yield from _from_foreign_cards(evidence)
    is_cut_short = stop.reason != "exit"
    if is_cut_short and evidence.steps and usage.growth_per_step:
        yield _growth(usage)
    has_trained = evidence.has_optimizer or any(each.steps for each in outcome.evidence)
    if is_cut_short and not (has_trained or usage.has_run_a_model):
        yield _doubt("too_early", "The plan ended before the program had run a model.", stop.line)
    # A program that has backed off from a full card would do so on a smaller one too.
    if not evidence.overflows and not usage.survives_the_worst_allowances():
        yield _margin(usage)


def _from_foreign_cards(evidence: Evidence) -> Iterator[Reason]:
    if cards := evidence.foreign_cards:
        places = ", ".join(f"{size(peak)} on cuda:{card}" for card, peak in cards.items())
        text = (
            f"Rank {evidence.rank} used cards that other ranks need: it reserved {places}. "
            "Does it call torch.cuda.set_device(LOCAL_RANK) first, and load with a map_location?"
        )
        yield _doubt("foreign_card", text)


def _overflow(usage: Usage) -> Reason:
    overflow = usage.evidence.overflows[-1]
    shortage = overflow.shortage
    room = shortage.total if shortage.limit is None else shortage.limit
    text = (
        f"{place(overflow.line)} asked for {size(shortage.requested)} with "
        f"{size(shortage.allocated)} allocated and {size(shortage.reserved)} reserved, of "
        f"{size(room)}{'' if shortage.limit is None else ' that its memory fraction allows'}."
    )
    if not overflow.rests_on_guess:
        return Reason(Verdict.DOES_NOT_FIT, "out_of_memory", text, overflow.line)
    guess = next(guess for guess in reversed(usage.evidence.guesses) if guess.kind == "size")
    text += f" But a size at {place(guess.line)} depends on data, and was taken at its upper bound."
    return _doubt("guessed_size", text, overflow.line)


def _growth(usage: Usage) -> Reason:
    rate, site = usage.growth_per_step, usage.leaks[0].site if usage.leaks else None
    where = f", most of it at {place(site)}" if site else ""
    text = (
        f"Memory still grows by {size(rate)} a step{where}. That would fill the card in about "
        f"{max(usage.headroom_bytes, 0) // rate + 1:,} more steps. If it levels off, a plan of "
        "more --steps will show that."
    )
    return _doubt("growth", text, site)


def _margin(usage: Usage) -> Reason:
    left = usage.profile.total_memory - usage.evidence.peak_reserved
    low = sum(each.low for each in usage.allowances)
    high = sum(each.high for each in usage.allowances)
    text = (
        f"The peak leaves {size(left)} of the card, and what no counter shows takes from "
        f"{size(low)} to {size(high)}."
    )
    return _doubt("margin", text)


def _from_unsupported_calls(outcome: Outcome) -> Iterator[Reason]:
    for evidence in outcome.evidence:
        for call in evidence.unsupported:
            text = f"The virtual GPU can't run {call.name}, at {place(call.line)}: {call.reason}"
            yield _doubt("unsupported", f"{text.rstrip('.')}.", call.line)


def _from_sharing(usages: list[Usage], profile: DeviceProfile) -> Iterator[Reason]:
    """Each process has had a card to itself. Different ranks would, but others share one."""
    for usage in usages:
        start = usage.evidence.weights_since or 0
        sharing = [each for each in usages if each.evidence.rank == usage.evidence.rank]
        together = [
            u for u in sharing if (u.evidence.weights_since or 0) <= start <= u.evidence.until
        ]
        total = sum(each.most_needed_bytes for each in together)
        if len(together) > 1 and total > profile.total_memory:
            text = (
                f"{len(together)} processes used the GPU at once. Each fits alone, but their peaks "
                f"and allowances add up to {size(total)}."
            )
            yield _doubt("shared_card", text)
            return


def _unused(outcome: Outcome) -> Reason:
    if outcome.stop.reason not in ("exit", "steps"):
        text = "The plan ended before the program had used the GPU."
    elif outcome.evidence:
        text = "The program never used the GPU. Does it move its model to 'cuda'?"
    else:
        text = (
            "The program never used the GPU: no Python ran under torchkeel. It must "
            "run in the Python where torchkeel is installed, and keep its environment."
        )
    return _doubt("gpu_unused", text)


def _failure(outcome: Outcome) -> Reason | None:
    status = outcome.exit_status
    if not status:
        # A shell's pipe, or its next command, hides the status of the process that matters.
        used = [each for each in outcome.evidence if each.peak_reserved] or outcome.evidence
        dead = [each for each in used if each.died_of and outcome.stop.reason != "signal"]
        if not dead:
            return None
        text = f"{dead[0].program or 'Python'} (process {dead[0].pid}) ended with an error."
        return Reason(Verdict.FAILED, "failed", text)
    if status > 0:
        text = f"The program exited with status {status}."
        if any(each.wanted_ranks for each in outcome.evidence):
            text += " It seems to be written for several cards: add --world-size N."
        return Reason(Verdict.FAILED, "failed", text)
    text = f"The program was killed by signal {-status} ({signal.strsignal(-status)})."
    if -status == signal.SIGSEGV:
        text += (
            " Native code that calls CUDA itself, or reads a GPU tensor's bytes, can cause that."
        )
    return Reason(Verdict.FAILED, "failed", text)


def _has_room(card: DeviceProfile, usage: Usage) -> bool:
    evidence = usage.evidence
    extra = allowances(card, evidence.cudnn_call_bytes, evidence.nccl_groups)
    return evidence.peak_reserved + sum(each.high for each in extra) <= card.total_memory
