"""Judges a plan: it says "fits" or "doesn't fit" only when nothing that it saw casts doubt."""

import signal
from collections.abc import Iterable, Iterator

from torchkeel.base.sizes import format_size as size
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.plan import gaps
from torchkeel.plan.evidence import CardEvidence, Evidence, Outcome
from torchkeel.plan.result import Plan, PlannedDevice, Reason, Verdict
from torchkeel.plan.serving import from_server
from torchkeel.plan.suggestions import stand_ins
from torchkeel.plan.usage import Usage
from torchkeel.report.wording import count, place
from torchkeel.snapshots.loading import collector_paused
from torchkeel.snapshots.model import Frame

# With any of these, the peak may have been yet to come.
_UNFINISHED = {
    *("failed", "refused", "server_refused", "unsupported", "lost", "gpu_unused"),
    *("too_early", "one_step", "optimizer_never_stepped", "never_ran"),
}
_EXPLAIN_A_FAILURE = {
    *("out_of_memory", "server_refused", "guessed_size", "overestimate", "unsupported"),
}


@collector_paused()
def judge(
    outcome: Outcome,
    profile: DeviceProfile,
    price_per_hour: float | None = None,
    total_steps: int | None = None,
) -> Plan:
    evidence = outcome.evidence
    usages = [Usage(each, card, profile) for each in evidence for card in each.cards]
    usages.sort(key=lambda usage: (not usage.card.overflows, -usage.card.peak_reserved))
    by_usage = {usage: list(_from_memory(usage, outcome)) for usage in usages}
    reasons = _all_reasons(outcome, by_usage, profile)
    was_refused = any(each.raised for usage in usages for each in usage.card.overflows)
    died_of_it = was_refused and any(reason.code in _EXPLAIN_A_FAILURE for reason in reasons)
    is_finished = not died_of_it and _UNFINISHED.isdisjoint(reason.code for reason in reasons)
    if not was_refused and any(usage.card.overflows for usage in usages):  # it kept going
        is_finished &= not _failure(outcome) and outcome.stop.reason not in ("signal", "time")
    shown = usages or [Usage(Evidence(0, "", None), CardEvidence(), profile)]
    first = shown[0].evidence
    ranked = next((each for each in (first, *evidence) if each.world_size), None)
    server = next((each.server for each in evidence if each.server), None)
    is_whole = is_finished and not was_refused and not server  # which takes what a card has
    return Plan(
        verdict=_strongest(reasons),
        reasons=tuple(reasons),
        card=profile,
        price_per_hour=profile.price_per_hour if price_per_hour is None else price_per_hour,
        rank=ranked.rank if ranked else None,
        world_size=ranked.world_size if ranked else None,
        steps=max((each.steps for each in evidence), default=0),
        coverage=max((first, *evidence), key=lambda each: each.steps).coverage,
        setup=first.setup,
        stop=outcome.stop,
        exit_status=outcome.exit_status,
        devices=tuple(_device(each, by_usage.get(each, []), is_finished) for each in shown),
        # A program that met an out-of-memory error would have gone on to ask for more.
        cards_that_would_do=_cards_with_room(usages) if is_whole else None,
        recovered_batch_shape=None if died_of_it else first.batch_after_overflow,
        host_memory_bytes=max(map(_host_bytes, evidence), default=0),
        versions={k: v for each in (*evidence, first) for k, v in each.versions.items()},
        notes=tuple({note.text: note for each in evidence for note in each.notes}.values()),
        guesses=tuple(guess for each in evidence for guess in each.guesses),
        unsupported=tuple(call for each in evidence for call in each.unsupported),
        compiled_at=tuple(line for each in evidence for line in each.compiled_at),
        withheld=tuple(sorted({name for each in evidence for name in each.withheld})),
        files=outcome.files,
        offers=tuple(first.offers),
        server=server,
        all_steps=_all_steps(outcome),
        total_steps=total_steps,
    )


def _all_reasons(
    outcome: Outcome, by_usage: dict[Usage, list[Reason]], profile: DeviceProfile
) -> list[Reason]:
    reasons = [reason for found in by_usage.values() for reason in found]
    reasons += _from_unsupported_calls(outcome)
    failure = _failure(outcome)
    if failure and not _failed_after_skipping(outcome):
        # What a program that broke off never got to do is no news.
        reasons = [reason for reason in reasons if reason.code in _EXPLAIN_A_FAILURE]
        if not any(_explains_failure(reason, outcome) for reason in reasons):
            reasons.append(failure)
    elif not by_usage and not reasons:
        reasons.append(_unused(outcome, profile))
    else:
        reasons += _from_sharing(list(by_usage), profile)
        if failure:
            reasons = [reason for reason in reasons if reason.code != "one_step"]
            reasons.append(gaps.after_failure(outcome))
        elif outcome.stop.reason != "served" and _EXPLAIN_A_FAILURE.isdisjoint(
            reason.code for reason in reasons
        ):
            reasons += gaps.from_the_ending(outcome)
    reasons.sort(key=lambda reason: -list(Verdict).index(reason.verdict))
    return list(dict.fromkeys(reasons))


def _failed_after_skipping(outcome: Outcome) -> bool:
    """A program may count on every iteration of a loop that the plan has shortened."""
    dead = [each for each in outcome.evidence if each.cards and each.died_of]
    return bool(dead) and all(
        each.died_of == "another_error"
        and not each.refusal
        and each.coverage.has_skipped
        and not any(call.raised for call in each.unsupported)
        for each in dead
    )


def _strongest(reasons: Iterable[Reason]) -> Verdict:
    verdicts = (reason.verdict for reason in reasons)
    return max(verdicts, key=list(Verdict).index, default=Verdict.FITS)


def _device(usage: Usage, reasons: list[Reason], is_finished: bool) -> PlannedDevice:
    evidence, card, verdict = usage.evidence, usage.card, _strongest(reasons)
    has_only_gaps = evidence.steps > 1 and {reason.code for reason in reasons} <= {"never_ran"}
    has_only_gaps &= evidence.is_final and evidence.coverage.has_skipped
    return PlannedDevice(
        device=card.device,
        pid=evidence.pid or None,
        rank=evidence.rank,
        program=evidence.program or None,
        verdict=verdict if is_finished or reasons else Verdict.CANNOT_TELL,
        steps=evidence.steps,
        peak_allocated_bytes=card.peak_allocated,
        peak_reserved_bytes=card.peak_reserved,
        allowances=tuple(usage.allowances),
        nccl_groups=evidence.nccl_groups,
        needed_bytes=usage.needed_bytes,
        headroom_bytes=usage.headroom_bytes if is_finished else None,
        growth_bytes_per_step=usage.growth_per_step if evidence.steps else 0,
        timing=usage.timing() if (is_finished or has_only_gaps) and not evidence.server else None,
        out_of_memory=tuple(card.overflows),
        history_is_cut=evidence.history_is_cut,
        snapshot=usage.snapshot,
        analysis=usage.analysis,
    )


def _all_steps(outcome: Outcome) -> int | None:
    used = [each for each in outcome.evidence if each.cards]
    has_ended = outcome.stop.reason in ("exit", "upload")
    coverages = [each.coverage for each in used]
    if not has_ended or outcome.exit_status or any(each.died_of for each in used):
        return None
    if any(each.has_endless_loop or each.unfinished_at for each in coverages):
        return None
    if outcome.stop.reason == "upload" and not all(each.look_ahead_seconds for each in coverages):
        return None
    return sum(each.steps + each.coverage.skipped_steps for each in used)


def _host_bytes(evidence: Evidence) -> int:
    return evidence.host_bytes + evidence.coverage.uncopied_bytes


def _cards_with_room(usages: list[Usage]) -> tuple[DeviceProfile, ...]:
    """Smallest first."""
    cards = stand_ins(
        usages[0].profile,
        formats={name for each in usages for name in each.evidence.formats},
        largest_bytes=max(each.largest_bytes for each in usages),
        card_count=usages[0].evidence.world_size or len({each.card.device for each in usages}),
    )
    fitting = (card for card in cards if all(each.has_room_on(card) for each in usages))
    return tuple(sorted(fitting, key=lambda card: card.total_memory))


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
    has_dropped = evidence.coverage.dropped_batches
    if usage.card.overflows and (has_dropped or not usage.has_recovered(ended_well=ended_well)):
        yield _overflow(usage)
        return
    if evidence.server:
        yield from from_server(evidence.server)
        if not evidence.has_optimizer:
            yield from gaps.from_gaps(evidence)
            return
    for line in evidence.idle_optimizers:
        yield _doubt(
            "optimizer_never_stepped",
            f"The optimizer from {place(line)} never stepped, so its state isn't counted."
            + (" Plan more --steps." if stop.reason == "steps" else ""),
            line,
        )
    yield from _from_foreign_cards(evidence, usage.profile.device_type)
    yield from gaps.from_gaps(evidence)
    is_cut_short = stop.reason != "exit"
    has_looked_ahead = evidence.coverage.look_ahead_seconds > 0
    if is_cut_short and not has_looked_ahead and evidence.steps and usage.growth_per_step:
        yield _growth(usage)
    has_trained = evidence.has_optimizer or any(each.steps for each in outcome.evidence)
    if not (has_trained or usage.has_run_a_model):
        if is_cut_short:
            text = "The plan ended before the program had run a model."
            yield _doubt("too_early", text, stop.line)
        elif site := usage.line_of_weights:
            text = f"The program put a model on the card at {place(site)}, but never ran it."
            yield gaps.never_ran(f"{text} If it caught an error, remove the cause.", site)
    if is_cut_short and _has_only_one_step(evidence, stop.reason):
        text = (
            "The plan ended before the second optimizer step. That one usually needs more than "
            "the first, because the optimizer's state then exists beside the activations."
        )
        yield _doubt("one_step", text + " Plan more --steps." * (stop.reason == "steps"), stop.line)
    # A program that has backed off from a full card would do so on a smaller one too.
    if not usage.card.overflows and not usage.has_room_on(usage.profile):
        yield _margin(usage)


def _has_only_one_step(evidence: Evidence, stop_reason: str) -> bool:
    """A program that caught an out-of-memory error may have started again from nothing."""
    has_restarted = any(each.raised for card in evidence.cards for each in card.overflows)
    if has_restarted and stop_reason != "steps":
        return evidence.steps_since_overflow == 1
    return evidence.steps == 1


def _from_foreign_cards(evidence: Evidence, kind: str) -> Iterator[Reason]:
    if cards := evidence.foreign_cards:
        places = ", ".join(f"{size(peak)} on {kind}:{card}" for card, peak in cards.items())
        text = (
            f"Rank {evidence.rank} used cards that other ranks need: it reserved {places}. "
            f"Does it call torch.{kind}.set_device(LOCAL_RANK) first, and load with a map_location?"
        )
        yield _doubt("foreign_card", text)


def _overflow(usage: Usage) -> Reason:
    overflow = usage.card.overflows[-1]
    shortage = overflow.shortage
    room = shortage.total if shortage.limit is None else shortage.limit
    text = (
        f"{place(overflow.line)} asked for {size(shortage.requested)} with "
        f"{size(shortage.allocated)} allocated and {size(shortage.reserved)} reserved, of "
        f"{size(room)}{'' if shortage.limit is None else ' that its memory fraction allows'}."
    )
    if dropped := usage.evidence.coverage.dropped_batches:
        text += f" The program goes on, but without {count(dropped, 'batch', 'batches')}."
    if 0 < usage.profile.max_allocation < shortage.segment_size:
        text += f" No single tensor on this card can reach {size(usage.profile.max_allocation)}."
    if len(usage.evidence.cards) > 1:
        text = f"On {usage.profile.device_type}:{usage.card.device}, {text}"
    if note := next((note for note in usage.evidence.notes if note.overestimates), None):
        return _doubt("overestimate", f"{text} But it may need less. {note.text}", overflow.line)
    if not overflow.rests_on_guess:
        return Reason(Verdict.DOES_NOT_FIT, "out_of_memory", text, overflow.line)
    guess = next(guess for guess in reversed(usage.evidence.guesses) if guess.kind == "size")
    text += f" But a size at {place(guess.line)} depends on data, and was taken at its upper bound."
    return _doubt("guessed_size", text, overflow.line)


def _growth(usage: Usage) -> Reason:
    rate, site = usage.growth_per_step, usage.leaks[0].site if usage.leaks else None
    where = f", most of it at {place(site)}" if site else ""
    what = "Memory still grows" if usage.leaks else "Each step's peak rises"
    text = (
        f"{what} by {size(rate)} a step{where}. That would fill the card in about "
        f"{max(usage.headroom_bytes, 0) // rate + 1:,} more steps. If it levels off, a plan of "
        "more --steps will show that."
    )
    return _doubt("growth", text, site)


def _margin(usage: Usage) -> Reason:
    runtime = usage.profile.platform.runtime
    left = usage.profile.total_memory - usage.card.peak_reserved
    low = sum(each.low for each in usage.allowances)
    high = sum(each.high for each in usage.allowances)
    text = (
        f"The peak leaves {size(left)} of the card. The {runtime} context and libraries add "
        f"{size(low)} to {size(high)}, which PyTorch does not count."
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
        card = usage.evidence.rank, usage.card.device
        sharing = [each for each in usages if (each.evidence.rank, each.card.device) == card]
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


def _unused(outcome: Outcome, profile: DeviceProfile) -> Reason:
    if outcome.stop.reason not in ("exit", "steps"):
        text = "The plan ended before the program had used the GPU."
    elif outcome.evidence:
        text = f"The program never used the GPU. Does it move its model to '{profile.device_type}'?"
    else:
        text = (
            "The program never used the GPU: no Python ran under torchkeel. It must "
            "run in the Python where torchkeel is installed, and keep its environment."
        )
    return _doubt("gpu_unused", text)


def _failure(outcome: Outcome) -> Reason | None:
    if refusal := next((each.refusal for each in outcome.evidence if each.died_of), None):
        text = f"The card refuses the call in the traceback above, whatever is free: {refusal}"
        return Reason(Verdict.DOES_NOT_FIT, "refused", text)
    status = outcome.exit_status
    if not status:
        # A shell's pipe, or its next command, hides the status of the process that matters.
        used = [each for each in outcome.evidence if each.cards] or outcome.evidence
        dead = [each for each in used if each.died_of and outcome.stop.reason != "signal"]
        if not dead:
            return None
        text = f"{dead[0].program or 'Python'} (process {dead[0].pid}) ended with an error."
        return Reason(Verdict.FAILED, "failed", text)
    if status > 0:
        text = f"The program exited with status {status}."
        lacked = {each.lacked for each in outcome.evidence}
        if "launcher" in lacked:
            text += " It seems to be written for several ranks: add --world-size N."
        elif "device_type" in lacked:
            text += (
                " It names another vendor's device type, and would fail so on this card too. "
                "torch.accelerator.current_accelerator() suits every vendor."
            )
        elif "cards" in lacked:
            text += (
                " It asked for a card that it wasn't given: add --cards N if one process uses "
                "them all, or --world-size N if it starts a process for each."
            )
        return Reason(Verdict.FAILED, "failed", text)
    text = f"The program was killed by signal {-status} ({signal.strsignal(-status)})."
    if -status == signal.SIGSEGV:
        text += " Native code that calls the driver, or reads a GPU tensor's bytes, can cause that."
    return Reason(Verdict.FAILED, "failed", text)
