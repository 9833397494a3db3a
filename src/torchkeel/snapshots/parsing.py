"""Turns the dictionaries of any PyTorch version into a Snapshot, trusting none of them."""

from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

from torchkeel.base.errors import InputError
from torchkeel.snapshots.model import (
    DEFAULT_POOL,
    FORMAT_VERSION,
    Annotation,
    Block,
    Event,
    Frame,
    PeakBlock,
    PoolId,
    RecordedPeak,
    Recording,
    Segment,
    Snapshot,
    Stack,
)

# A pickle can refer to one list many times, so these count what it expands to.
MAX_RECORDS = 20_000_000  # events, segments, blocks, annotations and the frames of distinct stacks
MAX_DEVICES = 1024
# Past these, the rest is dropped.
MAX_STACK_DEPTH = 1024
MAX_TEXT_LENGTH = 1024
_MAX_SETTINGS = 256

_WORD = 2**64
_USUAL_ACTIONS = frozenset({"alloc", "free_requested", "free_completed"})
_Default = TypeVar("_Default")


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

    def compact(self, record: dict[str, Any]) -> object:
        """Shrink an event or a frame as soon as it is read. Most of a file is those."""
        if "action" in record and "size" in record:
            return self._event(record)
        if "filename" in record and "line" in record:
            return self._frame(record)
        return record

    def snapshot(self, data: object) -> Snapshot:
        if isinstance(data, list) and all(_is_segment(item) for item in data[:1]):
            data = {"segments": data}  # from memory_snapshot(), or PyTorch before 2.0
        if not isinstance(data, dict) or not {"segments", "device_traces"} & data.keys():
            raise InputError(f"this is not a memory snapshot: it holds {_describe(data)}")
        traces = self._list(data.get("device_traces"), "device_traces")
        if len(traces) > MAX_DEVICES:
            raise InputError(f"a snapshot can have at most {MAX_DEVICES} devices")
        traces = [self._list(trace, "a trace") for trace in traces]
        segments = list(self._dicts(data, "segments"))
        blocks = [self._list(segment.get("blocks"), "blocks") for segment in segments]
        return Snapshot(
            segments=[self._segment(*pair) for pair in zip(segments, blocks, strict=True)],
            traces=[self._trace(trace) for trace in traces],
            settings=_settings(data.get("allocator_settings")),
            annotations=[_annotation(item) for item in self._dicts(data, "external_annotations")],
            recording=self._recording(data.get("torchkeel")),
        )

    def _trace(self, entries: Sequence[Any]) -> list[Event]:
        return [e if type(e) is Event else self._event(_dict(e, "an event")) for e in entries]

    def _event(self, entry: dict[str, Any]) -> Event:
        get = entry.get
        action, address, size = get("action"), get("addr"), get("size")
        stream, time_us = get("stream", 0), get("time_us")
        frames, pool = self._stack(get("frames")), _pool(get("pool_id"))
        if (  # the usual event, checked inline because there are millions
            type(action) is str
            and action in _USUAL_ACTIONS
            and type(address) is type(size) is type(stream) is type(time_us) is int
            and 0 <= address | size | stream | time_us < _WORD
        ):
            fields = action, address, size, stream, time_us, frames, pool, None, None
            return tuple.__new__(Event, fields)
        action = _text(entry, "action")
        return Event(
            action=action,
            address=_address(entry, "addr", None if action in _USUAL_ACTIONS else 0),
            size=_count(entry, "size"),
            stream=_address(entry, "stream", 0),
            time_us=_count_or(entry, "time_us", None),
            frames=frames,
            pool_id=pool,
            device_free=_count_or(entry, "device_free", None),
            limit_bytes=_count_or(entry, "limit_bytes", None),
        )

    def _segment(self, entry: dict[str, Any], block_entries: Sequence[Any]) -> Segment:
        start = address = _address(entry, "address")
        blocks = []
        for block_entry in block_entries:
            blocks.append(self._block(_dict(block_entry, "a block"), address))
            address = blocks[-1].address + blocks[-1].size
        return Segment(
            device=_device(entry),
            address=start,
            total_size=_count(entry, "total_size"),
            blocks=tuple(blocks),
            stream=_address(entry, "stream", 0),
            segment_type=_text(entry, "segment_type", "large"),
            pool_id=_pool(entry.get("segment_pool_id")) or DEFAULT_POOL,
            is_expandable=entry.get("is_expandable") is True,
            frames=self._stack(entry.get("frames")),
        )

    def _block(self, entry: dict[str, Any], address: int) -> Block:
        size, state = _count(entry, "size"), _text(entry, "state")
        # Before 2.1 a block had no address, and its stack and request lay in "history".
        history = entry.get("history")
        past = _dict(history[0], "a block's history") if type(history) is list and history else {}
        return Block(
            address=_address(entry, "address", address),
            size=size,
            requested_size=_count_or(entry, "requested_size", _count_or(past, "real_size", size)),
            state="active_pending_free" if state == "active_awaiting_free" else state,
            frames=self._stack(entry.get("frames") or past.get("frames")),
            stream=_address(entry, "stream", 0),
        )

    def _recording(self, value: object) -> Recording | None:
        if value is None:
            return None
        entry = _dict(value, "'torchkeel'")
        if (version := _count(entry, "version")) > FORMAT_VERSION:
            raise InputError(f"a newer torchkeel wrote this (format {version}); upgrade to read it")
        return Recording(
            device_type=_text(entry, "device_type"),
            device_name=_text(entry, "device_name", "") or None,
            rank=_count_or(entry, "rank", None),
            limit_bytes=_count_or(entry, "limit_bytes", None),
            dropped_events=_count_or(entry, "dropped_events", 0),
            peaks=tuple(self._peak(peak) for peak in self._dicts(entry, "peaks")),
            world_size=_count_or(entry, "world_size", None),
        )

    def _peak(self, entry: dict[str, Any]) -> RecordedPeak:
        blocks = tuple(
            PeakBlock(
                address=_address(block, "address"),
                size=_count(block, "size"),
                requested_size=_count(block, "requested_size"),
                time_us=_count_or(block, "time_us", None),
                frames=self._stack(block.get("frames")),
                freed_us=_count_or(block, "freed_us", None),
                free_frames=self._stack(block.get("free_frames")),
                stream=_address(block, "stream", 0),
            )
            for block in self._dicts(entry, "blocks")
        )
        return RecordedPeak(
            device=_device(entry),
            time_us=_count_or(entry, "time_us", None),
            allocated_bytes=_count(entry, "allocated_bytes"),
            reserved_bytes=_count(entry, "reserved_bytes"),
            max_reserved_bytes=_count(entry, "max_reserved_bytes"),
            blocks=blocks,
        )

    def _stack(self, frames: object) -> Stack:
        if not frames:
            return ()
        if known := self._converted.get(id(frames)):
            return known[1]
        items = _sequence(frames, "frames")[:MAX_STACK_DEPTH]
        stack = tuple([f if type(f) is Frame else self._frame(_dict(f, "a frame")) for f in items])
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
            _text(entry, "filename", ""),
            line if type(line) is int and 0 <= line < 2**32 else 0,
            _text(entry, "name", ""),
        )
        return self._frames.setdefault(frame, frame)

    def _dicts(self, entry: dict[str, Any], key: str) -> Iterator[dict[str, Any]]:
        return (_dict(item, f"an item of {key}") for item in self._list(entry.get(key), key))

    def _list(self, value: object, what: str) -> Sequence[Any]:
        items = () if value is None else _sequence(value, what)
        self._spend(len(items))
        return items

    def _spend(self, records: int) -> None:
        self._records += records
        if self._records > MAX_RECORDS:
            raise InputError(
                f"a snapshot can have at most {MAX_RECORDS:,} events, blocks and frames; "
                "record it with a lower max_entries"
            )


def _annotation(entry: dict[str, Any]) -> Annotation:
    return Annotation(
        _text(entry, "name", ""),
        _text(entry, "stage", ""),
        _address(entry, "device", 0),
        _count_or(entry, "time_us", 0),
    )


def _settings(value: object, nested: bool = False) -> dict[str, Any]:
    """Keep the plain values, and one level of tables such as roundup_power2_divisions."""
    settings: dict[str, Any] = {}
    for key, item in islice(_dict(value or {}, "allocator_settings").items(), _MAX_SETTINGS):
        if type(key) is not str:
            continue
        if type(item) is dict and not nested:
            settings[key] = _settings(item, nested=True)
        elif type(item) in (bool, int, float, str):
            settings[key] = item
    return settings


def _is_segment(value: object) -> bool:
    return isinstance(value, dict) and "total_size" in value


def _sequence(value: object, what: str) -> Sequence[Any]:
    if type(value) is list or type(value) is tuple:
        return value
    raise _malformed(what, "a list", value)


def _dict(value: object, what: str) -> dict[str, Any]:
    if isinstance(value, dict):
        return value
    raise _malformed(what, "a dictionary", value)


def _text(entry: dict[str, Any], key: str, default: str | None = None) -> str:
    value = entry.get(key)
    if isinstance(value, str):
        return value[:MAX_TEXT_LENGTH]
    if value is None and default is not None:
        return default
    raise _malformed(repr(key), "text", value)


def _count(entry: dict[str, Any], key: str) -> int:
    value = entry.get(key)
    if type(value) is int and 0 <= value < _WORD:
        return value
    raise _malformed(repr(key), "a whole number from 0 to 2**64", value)


def _count_or(entry: dict[str, Any], key: str, default: _Default) -> int | _Default:
    return default if entry.get(key) is None else _count(entry, key)


def _address(entry: dict[str, Any], key: str, default: int | None = None) -> int:
    """Read a pointer, which some versions of PyTorch store as a signed number."""
    value = entry.get(key, default)
    if type(value) is int and -_WORD < value < _WORD:
        return value if value >= 0 else value + _WORD
    raise _malformed(repr(key), "a 64-bit number", value)


def _device(entry: dict[str, Any]) -> int:
    device = _count_or(entry, "device", 0)
    if device >= MAX_DEVICES:
        raise InputError(f"a snapshot can have at most {MAX_DEVICES} devices")
    return device


def _pool(value: Any) -> PoolId | None:
    if value is None:
        return None
    if type(value) in (tuple, list) and len(value) == 2 and type(value[0]) is type(value[1]) is int:
        return tuple(value)
    raise _malformed("a pool's id", "a pair of numbers", value)


def _malformed(what: str, expected: str, value: object) -> InputError:
    found = "missing" if value is None else _describe(value)
    return InputError(f"the snapshot is malformed: {what} should be {expected}, but is {found}")


def _describe(value: object) -> str:
    """Name a value without printing it, which could take for ever."""
    if isinstance(value, dict) and value:
        keys = ", ".join(repr(key[:40]) for key in islice(value, 4) if isinstance(key, str))
        return f"a dictionary with the keys {keys}{', ...' if len(value) > 4 else ''}"
    if isinstance(value, float) or (isinstance(value, int) and abs(value) < _WORD):
        return repr(value)
    names = {dict: "an empty dictionary", str: "text", int: "a huge number", type(None): "nothing"}
    return names.get(type(value), f"a {type(value).__name__.lower()}")
