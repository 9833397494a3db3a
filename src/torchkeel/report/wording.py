"""The sentences that the terminal and the page share. They are plain text, never markup."""

import os
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.analysis.growth import Leak, StepSource
from torchkeel.analysis.moments import Moment
from torchkeel.analysis.origins import Kind, Phase
from torchkeel.analysis.out_of_memory import Cause, OutOfMemory
from torchkeel.base.sizes import format_size as size
from torchkeel.base.text import printable
from torchkeel.snapshots.model import Frame, ModuleName

_NO_STACK = "(no stack recorded)"

_KIND_NAMES = {Kind.KV_CACHE: "KV cache", Kind.CUBLAS_WORKSPACE: "cuBLAS workspace"}
_PHASES = {
    Phase.SETUP: "while the model was set up",
    Phase.FORWARD: "in forward",
    Phase.BACKWARD: "in backward",
    Phase.OPTIMIZER: "in the optimizer",
}
_REMEDIES = {
    Kind.PARAMETERS: "load the weights in a narrower dtype, or shard them",
    Kind.GRADIENTS: "freeze some parameters, or shard them",
    Kind.OPTIMIZER_STATE: "use an optimizer with less state, or shard it",
    Kind.ACTIVATIONS: "use a smaller batch or activation checkpointing, or no_grad for inference",
    Kind.TEMPORARIES: "use a smaller batch, or do the largest operation in chunks",
    Kind.KV_CACHE: "use a smaller batch or shorter sequences, or use_cache=False in training",
}
_INFERRED_STEPS = {
    StepSource.OPTIMIZER: " Steps were inferred from the optimizer's stacks.",
    StepSource.BACKWARD: " Steps were inferred from the backward passes.",
}
_NAMED_STREAMS = 4
_NAMED_LEAKS = 3
_NOTABLE_FRAGMENTATION = 0.2  # of the reserved memory
_LONG_RUN_STEPS = 10_000  # growth that wouldn't double the peak in this many is only noted


class Finding(NamedTuple):
    level: str  # "problem", "warning", "fine" or "note"
    title: str
    text: str
    tick: int | None = None  # the moment that it is about
    growing_lines: tuple[Frame | None, ...] = ()  # the text names each of them
    view: str = "timeline"  # the part of the page that shows it

    @property
    def is_urgent(self) -> bool:
        return self.level in ("problem", "warning")


def short_path(filename: str) -> str:
    """A library's file from its package on, and any other by its last two parts."""
    path = filename.replace("\\", "/")
    _, found, inside = path.rpartition("-packages/")
    parts = inside.split("/")
    if not found:
        return "/".join(parts[-2:])
    return inside if len(parts) <= 3 else f"{parts[0]}/.../{parts[-1]}"


def place(frame: Frame | None) -> str:
    """'model.py:12 in forward'"""
    if frame is None:
        return _NO_STACK
    where = f"{short_path(frame.filename)}:{frame.line} in " if frame.filename else ""
    return printable(where + frame.name)


def kind_name(kind: Kind) -> str:
    return _KIND_NAMES.get(kind) or kind.value.replace("_", " ")


def module_name(module: ModuleName | None) -> str:
    """'model.layers.*.mlp (LlamaMLP)'"""
    if module is None:
        return "outside any module"
    path, class_name = module
    return printable(f"{path} ({class_name})" if path and class_name else path or class_name)


def stream_name(stream: int) -> str:
    """The CPU's streams are numbered from 1, and a GPU's are pointers."""
    if not stream:
        return "the default stream"
    return f"stream {stream}" if stream < 1 << 20 else f"stream {stream:#x}"


def remedy(kind: Kind) -> str | None:
    """How to hold less of a kind."""
    return _REMEDIES.get(kind)


def count(number: int, noun: str, plural: str = "") -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def listing(items: Sequence[str], last: str = "and") -> str:
    """'a, b and c'"""
    return f" {last} ".join(filter(None, (", ".join(items[:-1]), *items[-1:])))


def labels(devices: Sequence[DeviceAnalysis]) -> list[str]:
    """Names that tell the devices apart: by rank where recorded, else by file."""
    sources = {device.source for device in devices}
    basenames = Counter(os.path.basename(source) for source in sources)
    ranks = {device.recording.rank if device.recording else None for device in devices}
    names = []
    for device in devices:
        recording, name = device.recording, os.path.basename(device.source)
        parts = []
        if len(sources) > 1 and (len(ranks) < len(sources) or None in ranks):
            parts.append(name if basenames[name] == 1 else device.source)
        if recording and recording.rank is not None:
            of_all = f" of {recording.world_size}" if recording.world_size else ""
            parts.append(f"rank {recording.rank}{of_all}")
        names.append(printable(", ".join([*parts, _device_name(device)])))
    return names


def _device_name(device: DeviceAnalysis) -> str:
    recording = device.recording
    if recording is None:
        return f"GPU {device.device}"
    name = recording.device_type + ("" if recording.device_type == "cpu" else f":{device.device}")
    return f"{name} ({recording.device_name})" if recording.device_name else name


def peak_title(device: DeviceAnalysis) -> str:
    return "Peak allocated" if device.knows_peak else "Allocated at the snapshot"


def step_name(device: DeviceAnalysis) -> str:
    return "iteration" if device.step_source is StepSource.LOOP else "step"


def when(device: DeviceAnalysis, moment: Moment) -> str:
    """'in backward of step 3, 1.20 s into the trace'"""
    if not device.knows_peak:
        return "the snapshot has no trace, so the peak is unknown"
    parts, step = [_PHASES[moment.phase]] if moment.phase else [], step_name(device)
    if moment.step:
        parts = [" ".join([*parts, "of" if parts else "in", f"{step} {moment.step:,}"])]
    elif device.step_ends and moment.tick:
        parts = [" ".join([*parts, f"after {step} {len(device.step_ends):,}"])]
    if device.is_plan and parts:
        return parts[0]
    seconds = None if device.is_plan else device.seconds_at(moment)  # a plan's are not the GPU's
    if moment.tick is None:
        earlier = f"{_duration(-seconds)} " if seconds and seconds < 0 else ""
        parts.append(f"{earlier}before the oldest event that was kept")
    elif moment.tick == 0:
        parts.append("when the trace began")
    elif seconds is None:
        parts.append(f"at event {moment.tick:,} of {device.event_count:,}")
    else:
        parts.append(f"{_duration(seconds)} into the trace")
    return ", ".join(parts)


def _duration(seconds: float) -> str:
    if abs(seconds) < 1:
        return f"{seconds * 1000:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 120 else f"{seconds / 60:,.1f} min"


def findings(device: DeviceAnalysis) -> list[Finding]:
    """Out-of-memory errors, leaks, fragmentation and gaps, the most urgent first."""
    found = [_failure(device, failure) for failure in device.out_of_memory[-1:]]
    found += [growth_finding(device)] if device.event_count else []
    found += [_fragmentation(device), *_streams(device), *_gaps(device)]
    return sorted(found, key=lambda f: ["problem", "warning", "fine", "note"].index(f.level))


def refused_request(device: DeviceAnalysis, failure: OutOfMemory) -> str:
    """'train.py:7 in main asked for 2 GiB in forward, with 20 GiB'"""
    return (
        f"{place(failure.site) if failure.site else 'The program'} asked for "
        f"{size(failure.requested_bytes)} {when(device, failure.moment)}, with "
        f"{size(failure.moment.allocated_bytes)}"
    )


def _failure(device: DeviceAnalysis, failure: OutOfMemory) -> Finding:
    moment = failure.moment
    text = f"{refused_request(device, failure)} of {size(failure.capacity_bytes)} in use. "
    title, why = _explain(device, failure)
    if len(device.failures) > 1:
        why += f" This is the last of {len(device.failures):,} failures."
    view = "segments" if failure.cause is Cause.FRAGMENTATION else "timeline"
    return Finding("problem", f"Out of memory: {title}", text + why, moment.tick, view=view)


def _explain(device: DeviceAnalysis, failure: OutOfMemory) -> tuple[str, str]:
    moment = failure.moment
    if failure.cause is Cause.OTHER_LIMIT:
        suspect = "the host or the container" if device.is_cpu else "a memory fraction"
        return "another limit", f"There was room, so another limit refused it, probably {suspect}."
    if failure.cause is Cause.FRAGMENTATION:
        largest = moment.spare.largest_free_block_bytes if moment.spare else 0
        free = size(failure.capacity_bytes - moment.allocated_bytes)
        why = f"{free} was free, but the largest free block had only {size(largest)}."
        advice = " `torchkeel replay --tune` shows whether another allocator setting would help."
        return "fragmentation", why + ("" if device.is_cpu else advice)
    shortfall = failure.shortfall_bytes
    why = f"That is {size(shortfall)} too much for any allocator setting."
    if failure.needed_bytes > moment.allocated_bytes + failure.requested_bytes:
        why = f"The plan went on, and its peak was {size(shortfall)} more than the card has."
    leaks = device.growth.leaks if device.growth and device.step_source != StepSource.LOOP else []
    kind, held = max(moment.kinds.items(), key=lambda item: item[1])
    if failure.requested_bytes > failure.capacity_bytes:
        why += " The request alone doesn't fit: check the shapes on that line."
    elif sum(leak.total_bytes for leak in leaks) >= shortfall:
        why += " Without the growth from step to step, it would have fit."
    elif held and remedy(kind):
        why += f" The largest share is {kind_name(kind)}, {size(held)}: {remedy(kind)}."
    return "too much is allocated", why


def growth_finding(device: DeviceAnalysis) -> Finding:
    growth, step = device.growth, step_name(device)
    if growth is None:
        text = "It takes three steps to tell a leak from warm-up, and this trace shows fewer."
        return Finding("note", "Too few steps to check for a leak", text)
    is_guess = device.step_source is StepSource.LOOP
    basis = _INFERRED_STEPS.get(device.step_source, "")
    if is_guess:
        basis = " The trace shows no training steps, so the iterations of a loop were compared."
    levels, leaks = growth.allocated_bytes, growth.leaks
    if not leaks:
        low, high = size(min(levels[1:])), size(max(levels[1:]))  # the first step is warm-up
        level = f"at {low}" if low == high else f"between {low} and {high}"
        text = (
            f"No line keeps growing. From {step} 2 to {step} {len(levels):,}, the memory held "
            f"between {step}s stayed {level}.{basis}"
        )
        return Finding("note", "No growth", text) if is_guess else Finding("fine", "No leak", text)
    named, rest = leaks[:_NAMED_LEAKS], leaks[_NAMED_LEAKS:]
    others = f"; and {count(len(rest), 'other line')}" if rest else ""
    first, last = size(levels[1]), size(levels[-1])
    change = f"stayed at about {last}" if first == last else f"went from {first} to {last}"
    text = (
        f"{'; '.join(_leak(leak, step) for leak in named)}{others}. From {step} 2 to {step} "
        f"{len(levels):,}, the memory held between {step}s {change}.{basis}"
    )
    rate = size(growth.bytes_per_step)
    title = "Memory rises in a loop" if is_guess else f"Memory grows by {rate} a step"
    if first == last or levels[-1] < levels[1]:
        title = f"{'Some lines grow' if leaks[1:] else 'One line grows'} by {rate} each {step}"
    if is_guess:
        text += (
            " That is normal for a loop inside one forward pass. If the loop is over batches or "
            "requests, look for outputs that are stored."
        )
    elif any(leak.kind is Kind.ACTIVATIONS and leak.adds_blocks for leak in leaks):
        text += " Look for outputs that are stored, or a loss that is kept without .item()."
    is_slight = growth.bytes_per_step * _LONG_RUN_STEPS < device.peak_allocated_bytes
    severity = "note" if is_slight or is_guess else "warning"
    return Finding(severity, title, text, device.step_ends[-1], tuple(leak.site for leak in named))


def _leak(leak: Leak, step: str) -> str:
    through = f" (through {place(leak.through)})" if leak.through else ""
    how = "" if leak.adds_blocks else ", as its blocks get larger"
    return f"{place(leak.site)}{through} holds {size(leak.bytes_per_step)} more each {step}{how}"


def _fragmentation(device: DeviceAnalysis) -> Finding:
    moment = device.peak if device.peak.spare else device.end
    assert moment.spare
    cached, fragmented, awaiting, _ = moment.spare
    at = "At the peak" if moment is device.peak and device.knows_peak else "At the snapshot"
    text = (
        f"{at}, {size(moment.reserved_bytes)} was reserved and {size(moment.allocated_bytes)} "
        f"allocated. Of the rest, {size(cached)} was cached (empty_cache() can release it) and "
        f"{size(fragmented)} fragmented (free, but between blocks in use)."
    )
    if awaiting:
        text += f" {size(awaiting)} was waiting for another stream."
    share = fragmented / max(moment.reserved_bytes, 1)
    level = "warning" if share >= _NOTABLE_FRAGMENTATION else "fine"
    title = (
        f"{share:.0%} of reserved memory is fragmented" if share >= 0.01 else "Little fragmentation"
    )
    return Finding(level, title, text, moment.tick, view="segments")


def _streams(device: DeviceAnalysis) -> list[Finding]:
    held = device.peak.streams
    if len(held) < 2:
        return []
    shares = [f"{size(amount)} on {stream_name(stream)}" for stream, amount in held.items()]
    if rest := list(held.values())[_NAMED_STREAMS:]:
        shares[_NAMED_STREAMS:] = [f"{size(sum(rest))} on {count(len(rest), 'other stream')}"]
    text = f"{peak_title(device)}: {', '.join(shares)}."
    title = f"{len(held):,} streams hold memory"
    return [Finding("note", title, text, device.peak.tick, view="segments")]


def _gaps(device: DeviceAnalysis) -> list[Finding]:
    """What the snapshot lacks, and how to get it."""
    gaps = []
    if device.is_plan:
        text = "A plan made this snapshot on a virtual GPU. No real GPU was measured."
        gaps.append(Finding("note", "This is a prediction", text))
    if device.recording and device.recording.dropped_events:
        dropped = count(device.recording.dropped_events, "older event")
        text = f"The recording dropped {dropped}. The peak is still that of the whole run."
        gaps.append(Finding("note", "The trace holds only the end of the run", text))
    elif device.event_count and not device.starts_empty:
        text = "Memory was in use before the trace began, and an earlier peak can't be seen."
        gaps.append(Finding("note", "The trace starts mid-run", text))
    unexplained = sum(each.size for each in device.peak.allocations if not each.origin.site)
    if unexplained * 10 > device.peak_allocated_bytes or not device.knows_peak:
        call = "torchkeel" if device.is_cpu else "torch.cuda.memory"
        text = f"Call {call}._record_memory_history() before the model is built."
        title = f"{size(unexplained)} has no stack" if device.knows_peak else "There is no trace"
        gaps.append(Finding("note", title, text))
    return gaps
