"""Turns the dictionaries of any PyTorch version into a Snapshot, trusting none of them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any

from torchkeel.base.errors import InputError
from torchkeel.snapshots.fields import (
    WORD,
    address_in,
    as_ascending_counts,
    as_dict,
    as_list,
    as_pool,
    count_in,
    count_or,
    describe,
    text_in,
)
from torchkeel.snapshots.model import (
    DEFAULT_POOL,
    FORMAT_VERSION,
    Annotation,
    Block,
    Event,
    Frame,
    ModuleName,
    PeakBlock,
    RecordedPeak,
    Recording,
    Segment,
    Snapshot,
    Stack,
)
from torchkeel.snapshots.packed import PackedTrace

# A pickle can refer to one list many times, so these count what it expands to.
MAX_RECORDS = 20_000_000  # events, segments, blocks, annotations and the frames of distinct stacks
MAX_DEVICES = 1024
# Past these, the rest is dropped.
MAX_STACK_DEPTH = 1024
_MAX_SETTINGS = 256

_USUAL_ACTIONS = frozenset({"alloc", "free_requested", "free_completed"})


def from_dict(data: object) -> Snapshot:
    """Check and convert what `_snapshot()` or `memory_snapshot()` returns."""
    return Parser().snapshot(data)


class Parser:
    """Converts one snapshot, and makes its equal frames and stacks one object."""

    def __init__(self) -> None:
        self._frames: dict[tuple[object, ...], Frame] = {}
        self._stacks: dict[Stack, Stack] = {}
        # By identity. Holding the list keeps its id from being reused.
        self._converted: dict[int, tuple[object, Stack]] = {}
        self._records = 0
        self._file_bytes: int | None = None

    def compact(self, record: dict[str, Any]) -> object:
        """Shrink an event or a frame as soon as it is read. Most of a file is those."""
        if "action" in record and "size" in record:
            return self._event(record)
        if "filename" in record and "line" in record:
            return self._frame(record)
        return record

    def snapshot(self, data: object, file_bytes: int | None = None) -> Snapshot:
        self._file_bytes = file_bytes
        if isinstance(data, list) and all(_is_segment(item) for item in data[:1]):
            data = {"segments": data}  # from memory_snapshot(), or PyTorch before 2.0
        if not isinstance(data, dict) or not {"segments", "device_traces"} & data.keys():
            raise InputError(f"this is not a memory snapshot: it holds {describe(data)}")
        traces = self._list(data.get("device_traces"), "device_traces")
        if len(traces) > MAX_DEVICES:
            raise InputError(f"a snapshot can have at most {MAX_DEVICES} devices")
        traces = [t if type(t) is PackedTrace else self._list(t, "a trace") for t in traces]
        segments = list(self._dicts(data, "segments"))
        blocks = [self._list(segment.get("blocks"), "blocks") for segment in segments]
        return Snapshot(
            segments=[self._segment(*pair) for pair in zip(segments, blocks, strict=True)],
            traces=[self._trace(trace) for trace in traces],
            settings=_settings(data.get("allocator_settings")),
            annotations=[_annotation(item) for item in self._dicts(data, "external_annotations")],
            recording=self._recording(data.get("torchkeel")),
        )

    def _trace(self, entries: Sequence[Any] | PackedTrace) -> list[Event]:
        if isinstance(entries, PackedTrace):  # from our own allocator, and never from a file
            return entries.as_events(self._stack)
        return [e if type(e) is Event else self._event(as_dict(e, "an event")) for e in entries]

    def _event(self, entry: dict[str, Any]) -> Event:
        get = entry.get
        action, address, size = get("action"), get("addr"), get("size")
        stream, time_us = get("stream", 0), get("time_us")
        frames, pool = self._stack(get("frames")), as_pool(get("pool_id"))
        if (  # the usual event, checked inline because there are millions
            type(action) is str
            and action in _USUAL_ACTIONS
            and type(address) is type(size) is type(stream) is type(time_us) is int
            and 0 <= address | size | stream | time_us < WORD
        ):
            fields = action, address, size, stream, time_us, frames, pool, None, None
            return tuple.__new__(Event, fields)
        action = text_in(entry, "action")
        return Event(
            action=action,
            address=address_in(entry, "addr", None if action in _USUAL_ACTIONS else 0),
            size=count_in(entry, "size"),
            stream=address_in(entry, "stream", 0),
            time_us=count_or(entry, "time_us", None),
            frames=frames,
            pool_id=pool,
            device_free=count_or(entry, "device_free", None),
            limit_bytes=count_or(entry, "limit_bytes", None),
        )

    def _segment(self, entry: dict[str, Any], block_entries: Sequence[Any]) -> Segment:
        start = address = address_in(entry, "address")
        blocks = []
        for block_entry in block_entries:
            blocks.append(self._block(as_dict(block_entry, "a block"), address))
            address = blocks[-1].address + blocks[-1].size
        return Segment(
            device=_device(entry),
            address=start,
            total_size=count_in(entry, "total_size"),
            blocks=tuple(blocks),
            stream=address_in(entry, "stream", 0),
            segment_type=text_in(entry, "segment_type", "large"),
            pool_id=as_pool(entry.get("segment_pool_id")) or DEFAULT_POOL,
            is_expandable=entry.get("is_expandable") is True,
            frames=self._stack(entry.get("frames")),
        )

    def _block(self, entry: dict[str, Any], address: int) -> Block:
        size, state = count_in(entry, "size"), text_in(entry, "state")
        # Before 2.1 a block had no address, and its stack and request lay in "history".
        history = entry.get("history")
        past = as_dict(history[0], "a block's history") if type(history) is list and history else {}
        return Block(
            address=address_in(entry, "address", address),
            size=size,
            requested_size=count_or(entry, "requested_size", count_or(past, "real_size", size)),
            state="active_pending_free" if state == "active_awaiting_free" else state,
            frames=self._stack(entry.get("frames") or past.get("frames")),
            stream=address_in(entry, "stream", 0),
        )

    def _recording(self, value: object) -> Recording | None:
        if value is None:
            return None
        entry = as_dict(value, "'torchkeel'")
        if (version := count_in(entry, "version")) > FORMAT_VERSION:
            raise InputError(f"a newer torchkeel wrote this (format {version}); upgrade to read it")
        steps = entry.get("step_ends")
        return Recording(
            device_type=text_in(entry, "device_type"),
            device_name=text_in(entry, "device_name", "") or None,
            rank=count_or(entry, "rank", None),
            limit_bytes=count_or(entry, "limit_bytes", None),
            dropped_events=count_or(entry, "dropped_events", 0),
            peaks=tuple(self._peak(peak) for peak in self._dicts(entry, "peaks")),
            world_size=count_or(entry, "world_size", None),
            step_ends=None if steps is None else as_ascending_counts(steps, "'step_ends'"),
            ordinary_steps=count_or(entry, "ordinary_steps", None),
            modules=dict(map(self._module, self._dicts(entry, "modules"))) or None,
        )

    def _module(self, entry: dict[str, Any]) -> tuple[ModuleName, tuple[int, ...]]:
        what = "a module's allocations"
        events = as_ascending_counts(self._list(entry.get("allocations"), what), what)
        return ModuleName(text_in(entry, "path"), text_in(entry, "class_name")), events

    def _peak(self, entry: dict[str, Any]) -> RecordedPeak:
        blocks = tuple(
            PeakBlock(
                address=address_in(block, "address"),
                size=count_in(block, "size"),
                requested_size=count_in(block, "requested_size"),
                time_us=count_or(block, "time_us", None),
                frames=self._stack(block.get("frames")),
                freed_us=count_or(block, "freed_us", None),
                free_frames=self._stack(block.get("free_frames")),
                stream=address_in(block, "stream", 0),
            )
            for block in self._dicts(entry, "blocks")
        )
        return RecordedPeak(
            device=_device(entry),
            time_us=count_or(entry, "time_us", None),
            allocated_bytes=count_in(entry, "allocated_bytes"),
            reserved_bytes=count_in(entry, "reserved_bytes"),
            max_reserved_bytes=count_in(entry, "max_reserved_bytes"),
            blocks=blocks,
        )

    def _stack(self, frames: object) -> Stack:
        if not frames:
            return ()
        if known := self._converted.get(id(frames)):
            return known[1]
        items = as_list(frames, "frames")[:MAX_STACK_DEPTH]
        stack = tuple(
            [f if type(f) is Frame else self._frame(as_dict(f, "a frame")) for f in items]
        )
        if (known_stack := self._stacks.get(stack)) is None:
            self._spend(len(stack))
            self._stacks[stack] = stack
        stack = known_stack or stack
        self._converted[id(frames)] = frames, stack
        return stack

    def _frame(self, entry: dict[str, Any]) -> Frame:
        # The line is None or -1 where Python doesn't know it.
        filename, line, name = entry.get("filename"), entry.get("line"), entry.get("name")
        is_plain = type(filename) is type(name) is str and type(line) is int
        if is_plain and (known := self._frames.get((filename, line, name))):
            return known  # JSON spells out each frame every time
        frame = Frame(
            text_in(entry, "filename", ""),
            line if type(line) is int and 0 <= line < 2**32 else 0,
            text_in(entry, "name", ""),
        )
        return self._frames.setdefault(frame, frame)

    def _dicts(self, entry: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
        return (as_dict(item, f"an item of {key}") for item in self._list(entry.get(key), key))

    def _list(self, value: object, what: str) -> Sequence[Any]:
        items = () if value is None else as_list(value, what)
        self._spend(len(items))
        return items

    def _spend(self, records: int) -> None:
        self._records += records
        if self._records > MAX_RECORDS:
            raise InputError(
                f"a snapshot can have at most {MAX_RECORDS:,} events, blocks and frames; "
                "record it with a lower max_entries"
            )
        # Each takes two bytes or more, unless it comes from using one list again and again.
        if self._file_bytes is not None and self._records > self._file_bytes:
            raise InputError(
                "it repeats its lists to hold more events and blocks than it has bytes"
            )


def _annotation(entry: dict[str, Any]) -> Annotation:
    return Annotation(
        text_in(entry, "name", ""),
        text_in(entry, "stage", ""),
        address_in(entry, "device", 0),
        count_or(entry, "time_us", 0),
    )


def _settings(value: object, nested: bool = False) -> dict[str, Any]:
    """Keep the plain values, and one level of tables such as roundup_power2_divisions."""
    settings: dict[str, Any] = {}
    for key, item in islice(as_dict(value or {}, "allocator_settings").items(), _MAX_SETTINGS):
        if type(key) is not str:
            continue
        if type(item) is dict and not nested:
            settings[key] = _settings(item, nested=True)
        elif type(item) in (bool, int, float, str):
            settings[key] = item
    return settings


def _is_segment(value: object) -> bool:
    return isinstance(value, dict) and "total_size" in value


def _device(entry: dict[str, Any]) -> int:
    device = count_or(entry, "device", 0)
    if device >= MAX_DEVICES:
        raise InputError(f"a snapshot can have at most {MAX_DEVICES} devices")
    return device
