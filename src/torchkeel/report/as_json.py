"""The JSON result of `torchkeel report`. Its keys are a promise: see docs/formats.md."""

from typing import Any

from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.analysis.growth import Growth, StepSource
from torchkeel.analysis.modules import ModuleShare, module_shares
from torchkeel.analysis.moments import Holder, Moment, Spare
from torchkeel.analysis.out_of_memory import OutOfMemory
from torchkeel.snapshots.model import Frame

Json = dict[str, Any]


def device_json(device: DeviceAnalysis) -> Json:
    recording = device.recording
    return {
        "source": device.source or None,
        "device": device.device,
        "device_type": recording.device_type if recording else None,
        "device_name": recording.device_name if recording else None,
        "rank": recording.rank if recording else None,
        "world_size": recording.world_size if recording else None,
        "peak_allocated_bytes": device.peak_allocated_bytes,
        "peak_reserved_bytes": device.peak_reserved_bytes,
        "limit_bytes": device.limit_bytes,
        "history": _history(device),
        "events": device.event_count,
        "dropped_events": recording.dropped_events if recording else None,
        "peak": moment_json(device, device.peak),
        "end": moment_json(device, device.end),
        "growth": _growth(device.growth, device.step_source) if device.growth else None,
        "out_of_memory_count": len(device.failures),
        "out_of_memory": [_failure(device, failure) for failure in device.out_of_memory],
    }


def moment_json(device: DeviceAnalysis, moment: Moment) -> Json:
    return {
        "event": moment.tick,
        "time_us": moment.time_us,
        "seconds": device.seconds_at(moment),
        "step": moment.step,
        "phase": moment.phase and moment.phase.value,
        "allocated_bytes": moment.allocated_bytes,
        "requested_bytes": sum(each.requested for each in moment.allocations),
        "reserved_bytes": moment.reserved_bytes,
        **(moment.spare._asdict() if moment.spare else dict.fromkeys(Spare._fields)),
        "kinds": {kind.value: size for kind, size in moment.kinds.items()},
        "modules": [_module(share) for share in module_shares(moment.allocations)],
        "streams": [{"stream": key, "bytes": size} for key, size in moment.streams.items()],
        "holders": [_holder(holder) for holder in moment.holders],
    }


def _history(device: DeviceAnalysis) -> str:
    if not device.event_count:
        return "none"
    return "whole" if device.starts_empty else "partial"


def _holder(holder: Holder) -> Json:
    return {
        "site": _frame(holder.site),
        "bytes": holder.bytes,
        "blocks": holder.blocks,
        "kinds": {kind.value: size for kind, size in holder.kinds.items()},
        "through": [{"site": _frame(f), "bytes": size} for f, size in holder.through.items()],
    }


def _module(share: ModuleShare) -> Json:
    return {
        "path": share.module.path if share.module else None,
        "class_name": (share.module and share.module.class_name) or None,
        "bytes": share.bytes,
        "kinds": {kind.value: size for kind, size in share.kinds.items()},
    }


def _growth(growth: Growth, source: StepSource) -> Json:
    return {
        "steps": len(growth.allocated_bytes),
        "steps_from": source.value,
        "allocated_bytes_by_step": growth.allocated_bytes,
        "bytes_per_step": growth.bytes_per_step,
        "leaks": [
            leak._asdict()
            | {"site": _frame(leak.site), "through": _frame(leak.through), "kind": leak.kind.value}
            for leak in growth.leaks
        ],
    }


def _failure(device: DeviceAnalysis, failure: OutOfMemory) -> Json:
    return {
        "cause": failure.cause.value,
        "site": _frame(failure.site),
        "requested_bytes": failure.requested_bytes,
        "capacity_bytes": failure.capacity_bytes,
        "shortfall_bytes": failure.shortfall_bytes,
        "moment": moment_json(device, failure.moment),
    }


def _frame(frame: Frame | None) -> Json | None:
    return frame._asdict() if frame else None
