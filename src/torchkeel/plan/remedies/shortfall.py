"""Reads from a plan's trace how much the job needs, what for, and which changes could matter."""

import dataclasses
import functools
import linecache
import re
from collections import Counter
from collections.abc import Iterator

from torchkeel.adapters.remedies import signs
from torchkeel.adapters.remedies.changes import USUALLY_LEAVES, Code, Part
from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.analysis.lifetimes import Allocation
from torchkeel.analysis.origins import Kind, Origin, Phase
from torchkeel.gpu_allocator.replay.room import Demand
from torchkeel.plan.result import Plan, PlannedDevice, Shortfall
from torchkeel.snapshots.model import LOSS, ModuleName

_LACKS_ROOM = {"out_of_memory", "guessed_size", "overestimate", "margin", "server_refused"}
_EXPANDABLE = "expandable_segments:True"
_THIN_HEADROOM = 0.05  # of the card
_LEAST_SAVING = 0.04  # of the peak, for a change to matter

_BY_KIND = {
    Kind.PARAMETERS: Part.PARAMETERS,
    Kind.GRADIENTS: Part.GRADIENTS,
    Kind.OPTIMIZER_STATE: Part.OPTIMIZER_STATE,
    Kind.KV_CACHE: Part.KV_CACHE,
}
_COMPUTES_SCORES = re.compile(r"softmax|\.mT\b|transpose\(-[12], *-[12]\)|masked_fill")


def lacks_room(plan: Plan) -> bool:
    return any(reason.code in _LACKS_ROOM for reason in plan.reasons)


def is_tight(plan: Plan) -> bool:
    """Whether it doesn't fit, or only just."""
    headroom = min(device.headroom_bytes or 0 for device in plan.devices)
    return lacks_room(plan) or (plan.fits and headroom < _THIN_HEADROOM * plan.card.total_memory)


def with_shortfall(plan: Plan) -> Plan:
    """For a plan in which no out-of-memory error was raised."""
    device, analysis = plan.devices[0], plan.devices[0].analysis
    if plan.lone_server or not (is_tight(plan) and analysis and device.snapshot):
        return plan
    total, uncounted = plan.card.total_memory, device.needed_bytes - device.peak_reserved_bytes
    room = total - max(sum(each.high for each in device.allowances), int(_THIN_HEADROOM * total))
    reserved, expanded, settings = device.peak_reserved_bytes, None, None
    if not device.history_is_cut:
        demand = Demand(device.snapshot, device.device)
        if not demand.script.settings.expandable_segments:
            settings = ",".join(filter(None, (demand.script.settings.text, _EXPANDABLE)))
        if device.out_of_memory and device.headroom_bytes is not None:
            # Past the card's memory, nothing made the allocator give up its cache.
            least = demand.least_room()
            reserved = least if least + uncounted > total else reserved
            needed = reserved + uncounted
            device = dataclasses.replace(device, needed_bytes=needed, headroom_bytes=total - needed)
        limit = plan.card.max_allocation
        if any(0 < limit < each.shortage.segment_size for each in device.out_of_memory):
            settings = None  # it is one tensor that is too large
        if settings and lacks_room(plan) and _fits_when_expandable(demand, device, total):
            expanded = demand.least_room(expandable=True) + uncounted
    parts = _parts(plan, analysis)
    parts[Part.FRAGMENTS] = max(reserved - device.peak_allocated_bytes, 0)
    files = _files(analysis)
    ruled_out = {*_ruled_out(plan, files), *[Code.EXPANDABLE_SEGMENTS] * (settings is None)}
    shortfall = Shortfall(
        asked_by=_asker(analysis),
        parts=dict(parts.most_common()),
        room_bytes=room,
        promising=tuple(code for code in Code if code not in ruled_out and _matters(code, parts)),
        ruled_out=frozenset(ruled_out),
        expandable_settings=settings,
        expandable_bytes=expanded,
        is_sharded=bool(plan.world_size and signs.SHARDS.search(files)),
    )
    return dataclasses.replace(plan, devices=(device, *plan.devices[1:]), shortfall=shortfall)


def _fits_when_expandable(demand: Demand, device: PlannedDevice, total: int) -> bool:
    room = total - sum(each.high for each in device.allowances)
    is_possible = device.headroom_bytes is not None and device.peak_allocated_bytes <= room
    return is_possible and demand.fits(room, expandable=True)


def _asker(analysis: DeviceAnalysis) -> ModuleName | None:
    """In a plan that keeps going, the request that didn't fit is the next to be served."""
    if not analysis.failures:
        return None
    tick = analysis.failures[0][0]
    return next((each.module for each in analysis.lifetimes.allocations if each.born > tick), None)


def _parts(plan: Plan, analysis: DeviceAnalysis) -> Counter[Part]:
    gathers = any(each.gathered_bytes for each in plan.coverage.evaluations) or (
        plan.coverage.stage_at_overflow == "evaluation"
    )
    by_origin, blocks = functools.cache(_part_by_origin), analysis.peak.allocations
    # The gradients of attention scores show by their size.
    scores = [each.requested for each in blocks if by_origin(each.origin) is Part.ATTENTION]
    score_sizes = {size for size in scores if 2 * size >= max(scores)}

    def part_of(block: Allocation) -> Part:
        if part := _BY_KIND.get(block.kind) or by_origin(block.origin):
            return part
        if block.module == LOSS:
            return Part.LOSS
        if block.kind is Kind.ACTIVATIONS:
            return Part.ACTIVATIONS
        if block.origin.phase is Phase.BACKWARD and block.requested in score_sizes:
            return Part.ATTENTION
        if block.origin.phase:
            return Part.TEMPORARIES
        return Part.GATHERED if gathers else Part.OTHER

    parts: Counter[Part] = Counter()
    for block in blocks:
        parts[part_of(block)] += block.size
    return parts


def _part_by_origin(origin: Origin) -> Part | None:
    if origin.phase is Phase.OPTIMIZER:
        return Part.OPTIMIZER_SCRATCH
    stack = "\n".join(f"{frame.filename}:{frame.name}" for frame in origin.path)
    if signs.DECODES.search(stack):
        return Part.DECODING
    line = linecache.getline(*origin.site[:2]) if origin.site else ""
    is_by_hand = _COMPUTES_SCORES.search(line) and not re.search("log_softmax|logits", line)
    return Part.ATTENTION if is_by_hand or signs.MAKES_SCORES.search(stack) else None


def _files(analysis: DeviceAnalysis) -> str:
    stacks = {id(each.frames): each.frames for each in analysis.lifetimes.allocations}
    return "\n".join({f"{f.filename}:{f.name}" for stack in stacks.values() for f in stack})


def _ruled_out(plan: Plan, files: str) -> Iterator[Code]:
    """What the job does already, or has no use for."""
    setup, trains = plan.setup, bool(plan.setup.optimizers or plan.steps)
    yield from (code for code, pattern in signs.ALREADY_MADE.items() if re.search(pattern, files))
    if setup.weight_dtype not in (None, "float32"):
        yield from (Code.AUTOCAST, Code.HALF_WEIGHTS)
    if setup.is_under_autocast:
        yield Code.AUTOCAST
    if not setup.records_graph or (trains and not setup.is_evaluating):
        yield Code.NO_GRAD
    if signs.SMALL_STATE.search(str(setup.optimizers)):
        yield Code.OPTIMIZER_8BIT
    if not trains:
        yield from (Code.CHECKPOINTING, Code.SHARD)
    elif setup.trainable_share > 0.5:
        yield Code.QUANTIZE


def _matters(code: Code, parts: Counter[Part]) -> bool:
    saving = sum(parts[part] * (1 - share) for part, share in USUALLY_LEAVES[code].items())
    return saving >= _LEAST_SAVING * parts.total()
