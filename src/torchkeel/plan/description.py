"""A plan as JSON, which the terminal shows too. Its keys are a promise: see docs/plan.md."""

from typing import Any

from torchkeel.plan.messages import Evidence
from torchkeel.plan.supervisor import Outcome
from torchkeel.plan.usage import Usage
from torchkeel.plan.verdict import Plan
from torchkeel.report.as_json import moment_json
from torchkeel.snapshots.model import Frame

Json = dict[str, Any]


def describe_plan(plan: Plan) -> Json:
    outcome, evidence = plan.outcome, plan.outcome.evidence
    usages = plan.usages or [Usage(Evidence(0, "", None), plan.profile)]
    cards = plan.cards_that_would_do() if plan.has_seen_all_it_needs else None
    ranked = next((e for e in (usages[0].evidence, *evidence) if e.world_size), None)
    return {
        "verdict": plan.verdict.value,
        "reasons": [{"code": r.code, "text": r.text, "site": _site(r.line)} for r in plan.reasons],
        "card": {"name": plan.profile.name, "total_memory": plan.profile.total_memory},
        "rank": ranked and ranked.rank,
        "world_size": ranked and ranked.world_size,
        "steps": max((each.steps for each in evidence), default=0),
        "ended": _ending(outcome),
        "devices": [_device(usage) for usage in usages],
        "cards_that_would_do": None if cards is None else [card.name for card in cards],
        "guesses": [
            {
                "kind": guess.kind,
                "description": guess.description,
                "site": _site(guess.line),
                "through": _site(guess.origin) if guess.origin != guess.line else None,
                "count": guess.count,
            }
            for each in evidence
            for guess in each.guesses
        ],
        "unsupported": [
            {"name": c.name, "reason": c.reason, "site": _site(c.line), "count": c.count}
            for each in evidence
            for c in each.unsupported
        ],
        "compiled_at": [_site(line) for each in evidence for line in each.compiled_at],
        "withheld": sorted({name for each in evidence for name in each.withheld}),
        "removed": outcome.removed,
        "guard": "kernel" if outcome.guard_sees_all else "python",
    }


def _ending(outcome: Outcome) -> Json:
    stop = outcome.stop
    return {
        "by": stop.reason,
        "exit_status": outcome.exit_status,
        "site": _site(stop.line),
        "action": stop.change and stop.change.action,
        "path": stop.change and stop.change.path,
    }


def _device(usage: Usage) -> Json:
    evidence, analysis = usage.evidence, usage.analysis
    return {
        "device": evidence.device,
        "pid": evidence.pid or None,
        "rank": evidence.rank,
        "program": evidence.program or None,
        "peak_allocated_bytes": evidence.peak_allocated,
        "peak_reserved_bytes": evidence.peak_reserved,
        "allowances": [
            {"name": a.name, "low_bytes": a.low, "typical_bytes": a.typical, "high_bytes": a.high}
            for a in usage.allowances
        ],
        "nccl_groups": evidence.nccl_groups,
        "needed_bytes": usage.needed_bytes,
        "headroom_bytes": usage.headroom_bytes,
        "steps": evidence.steps,
        "growth_bytes_per_step": usage.growth_per_step if evidence.steps else 0,
        "history": "none" if not analysis else "partial" if evidence.history_is_cut else "whole",
        "peak": analysis and moment_json(analysis, analysis.peak),
        "out_of_memory": [
            {
                "site": _site(overflow.line),
                "requested_bytes": overflow.shortage.requested,
                "allocated_bytes": overflow.shortage.allocated,
                "reserved_bytes": overflow.shortage.reserved,
                "raised": overflow.raised,
            }
            for overflow in evidence.overflows
        ],
    }


def _site(frame: Frame | None) -> Json | None:
    return frame._asdict() if frame and frame.line else None
