"""A plan's predicted timeline in the Chrome trace format, as `torch.profiler` exports it."""

from collections.abc import Iterator
from typing import Any

from torchkeel.plan.result import Plan
from torchkeel.timing.card import Card
from torchkeel.timing.estimate import Record
from torchkeel.timing.timeline import Prices, Span, Timeline

Json = dict[str, Any]

_HOST = 1000  # the process of the host's calls. Each card's is its number.
_STEPS_THREAD, _CALLS_THREAD = 0, 1


def trace_json(plan: Plan) -> Json | None:
    """Of the slowest process. None if the plan has no time."""
    if plan.timing is None:
        return None
    events = list(_events(plan.timing.record, Card(plan.card)))
    tracks = {(event["pid"], event["tid"]) for event in events if event["pid"] != _HOST}
    names = [
        _name("process_name", _HOST, 0, "Host (predicted)"),
        _name("thread_name", _HOST, _STEPS_THREAD, "steps"),
        _name("thread_name", _HOST, _CALLS_THREAD, "calls"),
    ]
    for device, stream in sorted(tracks):
        names.append(
            _name(
                "process_name",
                device,
                0,
                f"{plan.card.device_type}:{device} {plan.card.name} (predicted)",
            )
        )
        names.append(_name("thread_name", device, stream, f"stream {stream}"))
    return {"displayTimeUnit": "ms", "traceEvents": names + events}


def _events(record: Record, card: Card) -> Iterator[Json]:
    timeline, first = Timeline(Prices(card)), 0
    timeline.spans = []
    for number, last in enumerate(record.step_ends, 1):
        start = timeline.host
        timeline.extend(record.entries[first:last])
        name, first = f"ProfilerStep#{number}", last
        yield _slice(name, "user_annotation", _HOST, _STEPS_THREAD, start, timeline.host)
    timeline.extend(record.entries[first:])
    for correlation, span in enumerate(timeline.spans):
        yield from _call_and_kernel(span, correlation)


def _call_and_kernel(span: Span, correlation: int) -> Iterator[Json]:
    task = span.task
    if span.launched > span.called:  # a graph's kernels have no call of their own
        call = _slice(task.name, "cpu_op", _HOST, _CALLS_THREAD, span.called, span.launched)
        yield call | {"args": {"correlation": correlation}}
    if task.work:
        category = "gpu_memcpy" if span.kind == "copies" else "kernel"
        kernel = _slice(task.name, category, task.device, task.stream, span.start, span.end)
        work = "; ".join(map(repr, task.work))
        yield kernel | {"args": {"correlation": correlation, "kind": span.kind, "work": work}}


def _slice(name: str, category: str, pid: int, tid: int, start: float, end: float) -> Json:
    begin, until = round(1e9 * start), round(1e9 * end)  # so that neighbours never overlap
    times = {"ts": begin / 1000, "dur": (until - begin) / 1000}
    return {"ph": "X", "cat": category, "name": name, "pid": pid, "tid": tid, **times}


def _name(what: str, pid: int, tid: int, name: str) -> Json:
    return {"ph": "M", "name": what, "pid": pid, "tid": tid, "args": {"name": name}}
