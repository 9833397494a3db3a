"""What the page is given. It has every allocation's lifetime, so it can show any moment.

The long columns are packed as compressed arrays, which page/trace.js unpacks.
"""

import base64
import copy
import sys
import zlib
from array import array
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter, sub
from typing import Any

from torchkeel.analysis.devices import DeviceAnalysis
from torchkeel.analysis.growth import StepSource
from torchkeel.analysis.lifetimes import Allocation
from torchkeel.analysis.modules import module_shares
from torchkeel.analysis.origins import Kind, Origin, owner_of
from torchkeel.base.text import printable
from torchkeel.report import wording
from torchkeel.snapshots.model import Frame, ModuleName

_INTEGER_TYPES = {"B": 2**8, "H": 2**16, "I": 2**32}
_KIND_NUMBERS = {kind: number for number, kind in enumerate(Kind)}
_origin_and_module = attrgetter("origin", "module")


def ran_out_at_peak(device: DeviceAnalysis) -> bool:
    """Whether a plan's peak and its failure are one moment, which its page then shows once."""
    held = [each.moment.allocated_bytes for each in device.out_of_memory[-1:]]
    return device.is_plan and held == [device.peak_allocated_bytes]


def device_data(device: DeviceAnalysis, findings: list[wording.Finding]) -> dict[str, Any]:
    lifetimes = device.lifetimes
    # A peak that has left the trace is given a tick of its own, after all the others.
    peak_tick = lifetimes.never if device.peak.tick is None else device.peak.tick
    allocations = lifetimes.allocations
    if device.peak.tick is None:
        allocations = allocations + [_living_at(peak_tick, a) for a in device.peak.allocations]
    origins = _numbered(map(_origin_and_module, allocations))
    frames = _numbered(frame for origin, _ in origins for frame in origin.path)
    streams = _numbered(map(attrgetter("stream"), [*allocations, *lifetimes.reservations]))
    addresses = list(map(attrgetter("address"), allocations))
    # Offsets, because JavaScript's numbers have only 53 bits.
    base = min([*addresses, *(each.address for each in lifetimes.reservations)], default=0)
    has_problem = any(finding.level == "problem" for finding in findings)
    return {
        "source": printable(device.source),
        "events": device.event_count,
        "isPlan": device.is_plan,
        "hasModules": bool(module_shares(device.peak.allocations)),
        "limit": device.limit_bytes,
        "peakReserved": device.peak_reserved_bytes,
        "peak": {
            "tick": peak_tick,
            "title": "When it ran out" if ran_out_at_peak(device) else wording.peak_title(device),
            "when": wording.when(device, device.peak),
            "kinds": list(device.peak.kinds.values()),
            "reserved": device.peak.reserved_bytes,
        },
        "findings": [_finding(finding, frames) for finding in findings],
        "failures": [tick for tick, _ in device.failures],
        "failure": _last_failure(device, frames) if has_problem else None,
        "stepName": wording.step_name(device),
        "stepsAreRecorded": device.step_source is StepSource.RECORDED,
        "stepEnds": device.step_ends,
        "runs": list(
            zip(device.phases.starts, device.phases.ends, device.phases.phases, strict=True)
        ),
        "pages": [device.sizes.page_size(small) for small in (True, False)],
        "base": str(base),
        "frames": [_frame(frame) for frame in frames],
        "origins": [_origin(origin, module, frames) for origin, module in origins],
        "streams": [wording.stream_name(stream) for stream in streams],
        "reservations": [
            (r.address - base, r.size, r.born, r.died, streams[r.stream], r.is_expandable)
            for r in lifetimes.reservations
        ],
        "columns": {
            # A plan's times are not the card's.
            "gaps": _pack([] if device.is_plan else _gaps_between(device.times_us)),
            "offset": _pack([address - base for address in addresses]),
            "stream": _pack([streams[each.stream] for each in allocations]),
            **_allocation_columns(allocations, origins),
        },
    }


def _finding(finding: wording.Finding, frames: dict[Frame | None, int]) -> dict[str, Any]:
    return {
        **{name: getattr(finding, name) for name in ("level", "title", "text", "tick", "view")},
        "links": [(wording.place(site), frames.get(site)) for site in finding.growing_lines],
    }


def _last_failure(device: DeviceAnalysis, frames: dict[Frame | None, int]) -> dict[str, Any]:
    """The page shows it first, even while another device is chosen."""
    moment = device.out_of_memory[-1].moment
    return {
        "tick": moment.tick,
        "lines": [
            {
                "site": frames.get(holder.site),
                "bytes": holder.bytes,
                "kinds": [holder.kinds.get(kind, 0) for kind in Kind],
            }
            for holder in moment.holders
        ],
    }


def _allocation_columns(
    allocations: list[Allocation], origins: dict[tuple[Origin, ModuleName | None], int]
) -> dict[str, Any]:
    def column(name: str) -> list[Any]:
        return list(map(attrgetter(name), allocations))

    # Differences repeat from step to step, so they compress far better than ticks.
    born, died = column("born"), column("died")
    return {
        "wait": _pack(list(map(sub, born, [0, *born]))),
        "life": _pack(list(map(sub, died, born))),
        "linger": _pack(list(map(sub, column("released"), died))),
        "size": _pack(column("size")),
        "kind": _pack(list(map(_KIND_NUMBERS.__getitem__, column("kind")))),
        "origin": _pack(list(map(origins.__getitem__, map(_origin_and_module, allocations)))),
    }


def _living_at(tick: int, held: Allocation) -> Allocation:
    moved = copy.copy(held)
    moved.born, moved.died, moved.released = tick, tick + 1, tick + 1
    return moved


def _gaps_between(times: list[Any]) -> list[int]:
    if None in times:
        return []
    if times != sorted(times):  # threads read the clock before they take the allocator's lock
        times = list(accumulate(times, max))
    return list(map(sub, times, times[:1] + times))


def _numbered(items: Iterable[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}


def _frame(frame: Frame) -> dict[str, Any]:
    return {
        "file": printable(frame.filename),
        "short": printable(wording.short_path(frame.filename)),
        "line": frame.line,
        "name": printable(frame.name),
        "owner": owner_of(frame).value,
    }


def _origin(
    origin: Origin, module: ModuleName | None, frames: dict[Frame | None, int]
) -> dict[str, Any]:
    return {
        "site": frames.get(origin.site),
        "through": frames.get(origin.through),
        "module": wording.module_name(module),
        "path": [frames[frame] for frame in origin.path],
    }


def _pack(values: list[int]) -> tuple[str, str]:
    largest = max(values, default=0)
    code = next((code for code, limit in _INTEGER_TYPES.items() if largest < limit), "d")
    packed = array(code, values)
    if sys.byteorder == "big":
        packed.byteswap()
    return code, base64.b64encode(zlib.compress(packed, 3)).decode()
