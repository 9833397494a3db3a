"""A plan as JSON. Its keys are a promise: see docs/formats.md."""

import dataclasses
from typing import Any

from torchkeel.base.files import SCHEMA_VERSION
from torchkeel.plan.coverage import Coverage, LoaderCoverage
from torchkeel.plan.result import Plan, PlannedDevice, Remedy, Shortfall
from torchkeel.plan.search import ranking
from torchkeel.plan.search.result import Row, Search
from torchkeel.report.as_json import moment_json
from torchkeel.serving.result import Server
from torchkeel.snapshots.model import Frame
from torchkeel.timing.estimate import Generation, Timing

Json = dict[str, Any]


def plan_json(plan: Plan) -> Json:
    cards, stop = plan.cards_that_would_do, plan.stop
    return {
        "verdict": plan.verdict.value,
        "reasons": [{"code": r.code, "text": r.text, "site": _site(r.line)} for r in plan.reasons],
        "card": {"name": plan.card.name, "total_memory": plan.card.total_memory},
        "rank": plan.rank,
        "world_size": plan.world_size,
        "steps": plan.steps,
        "coverage": _coverage(plan.coverage),
        "ended": {
            "by": stop.reason,
            "exit_status": plan.exit_status,
            "site": _site(stop.line),
            "action": stop.action,
            "path": stop.path,
        },
        "devices": [_device(device) for device in plan.devices],
        "cards_that_would_do": None if cards is None else [card.name for card in cards],
        "shortfall": plan.shortfall and _shortfall(plan.shortfall),
        "remedies": None if plan.remedies is None else list(map(_remedy, plan.remedies)),
        "recovered_batch_shape": plan.recovered_batch_shape,
        "price_per_hour": plan.price_per_hour,
        "cost": plan.cost_of(plan.timing.seconds) if plan.timing else None,
        "server": plan.server and _server(plan, plan.server),
        "job": plan.job and plan.job._asdict(),
        "host_memory_bytes": plan.host_memory_bytes,
        "versions": plan.versions,
        "notes": [{"code": n.code, "text": n.text, "site": _site(n.line)} for n in plan.notes],
        "guesses": [
            {
                "kind": guess.kind,
                "description": guess.description,
                "site": _site(guess.line),
                "through": _site(guess.origin) if guess.origin != guess.line else None,
                "count": guess.count,
            }
            for guess in plan.guesses
        ],
        "unsupported": [
            {
                "name": call.name,
                "reason": call.reason,
                "site": _site(call.line),
                "count": call.count,
            }
            for call in plan.unsupported
        ],
        "compiled_at": [_site(line) for line in plan.compiled_at],
        "withheld": plan.withheld,
        "removed": plan.files.removed,
        "unchanged": plan.files.unchanged,
        "kept": plan.files.kept,
        "downloaded": plan.files.downloaded,
        "guard": plan.files.guard,
    }


def search_json(search: Search) -> Json:
    efforts = ranking.efforts(search)
    by_row = {id(each.row): each for each in efforts}
    numbers = {id(row): number for number, row in enumerate(search.rows)}
    fastest, cheapest = ranking.fastest(efforts), ranking.cheapest(efforts)
    return {
        "rows": [_row(row, by_row.get(id(row))) for row in search.rows],
        "fastest": numbers[id(fastest.row)] if fastest else None,
        "cheapest": numbers[id(cheapest.row)] if cheapest else None,
        "interrupted": search.was_interrupted,
    }


def _row(row: Row, effort: ranking.Effort | None) -> Json:
    return {
        "card": row.plan.card.name,
        "values": row.values,
        "largest": row.largest,
        "largest_is_confirmed": None if row.largest is None else row.is_settled,
        "trials": [
            {"value": trial.value, "result": trial.fit.value, "needed_bytes": trial.needed_bytes}
            for trial in row.trials
        ],
        "same_work": effort and {"seconds": effort.seconds, "cost": effort.cost},
        "command": row.command,
        "plan": {"schema_version": SCHEMA_VERSION, **plan_json(row.plan)},
    }


def _shortfall(shortfall: Shortfall) -> Json:
    return {
        "asked_by": shortfall.asked_by and shortfall.asked_by._asdict(),
        "parts": {part.name.lower(): size for part, size in shortfall.parts.items()},
        "promising": [code.value for code in shortfall.promising],
        "expandable_bytes": shortfall.expandable_bytes,
    }


def _remedy(remedy: Remedy) -> Json:
    return {
        "changes": [code.value for code in remedy.changes],
        "how": remedy.how,
        "effect": remedy.effect.value,
        "verdict": remedy.verdict.value,
        "reason": remedy.failure or remedy.doubt,
        "needed_bytes": remedy.needed_bytes,
        "step_seconds": remedy.step_seconds,
    }


def _device(device: PlannedDevice) -> Json:
    analysis = device.analysis
    return {
        "device": device.device,
        "pid": device.pid,
        "rank": device.rank,
        "program": device.program,
        "verdict": device.verdict.value,
        "peak_allocated_bytes": device.peak_allocated_bytes,
        "peak_reserved_bytes": device.peak_reserved_bytes,
        "allowances": [
            {"name": a.name, "low_bytes": a.low, "typical_bytes": a.typical, "high_bytes": a.high}
            for a in device.allowances
        ],
        "nccl_groups": device.nccl_groups,
        "needed_bytes": device.needed_bytes,
        "headroom_bytes": device.headroom_bytes,
        "steps": device.steps,
        "growth_bytes_per_step": device.growth_bytes_per_step,
        "step_seconds": device.step_seconds,
        "time": _time(device.timing) if device.timing else None,
        "history": "none" if not analysis else "partial" if device.history_is_cut else "whole",
        "peak": analysis and moment_json(analysis, analysis.peak),
        "at_failure": moment_json(analysis, analysis.out_of_memory[-1].moment)
        if analysis and analysis.out_of_memory
        else None,
        "out_of_memory": [
            {
                "site": _site(overflow.line),
                "requested_bytes": overflow.shortage.requested,
                "allocated_bytes": overflow.shortage.allocated,
                "reserved_bytes": overflow.shortage.reserved,
                "raised": overflow.raised,
            }
            for overflow in device.out_of_memory
        ],
    }


def _server(plan: Plan, server: Server) -> Json:
    fields = dataclasses.asdict(server)
    if load := server.load:
        gaps = load.between_tokens_seconds
        fields["load"] |= {
            "first_token_seconds": load.first_token_seconds._asdict(),
            "between_tokens_seconds": gaps and gaps._asdict(),
            "cost_per_million_tokens": plan.cost_of(load.seconds_per_million),
        }
    return fields


def _coverage(coverage: Coverage) -> Json:
    return {
        "look_ahead_seconds": coverage.look_ahead_seconds,
        "skipped_steps": coverage.skipped_steps,
        "training": list(map(_loader, coverage.training)),
        "evaluations": list(map(_loader, coverage.evaluations)),
        "unread_loaders": list(map(_site, coverage.unread_loaders)),
        "checkpoint": coverage.has_saved_a_checkpoint,
        "next_epoch": coverage.has_begun_another_epoch,
        "ran_out_in": coverage.stage_at_overflow,
    }


def _loader(loader: LoaderCoverage) -> Json:
    return {
        "site": _site(loader.line),
        "batches": loader.batches,
        "measured": loader.measured,
        "run": loader.served,
        "shapes": loader.shapes,
        "largest_shape": loader.largest_shape,
        "error": loader.error,
    }


def _time(timing: Timing) -> Json:
    return {
        "seconds": timing.seconds,
        "low_seconds": timing.low_seconds,
        "high_seconds": timing.high_seconds,
        "split_seconds": timing.split._asdict(),
        "forward_flops": timing.forward_flops,
        "rough_because": [doubt.code for doubt in timing.doubts],
        "borrowed": timing.is_borrowed,
        "generation": timing.generation and _generation(timing.generation),
    }


def _generation(call: Generation) -> Json:
    return call._asdict() | {"tokens_per_second": call.tokens_per_second}


def _site(frame: Frame | None) -> Json | None:
    return frame._asdict() if frame and frame.line else None
