"""Reads a snapshot file: a pickle or JSON, gzipped or not. Nothing in it is ever run."""

import contextlib
import gc
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Callable, Iterator

from torchkeel.base.errors import InputError
from torchkeel.base.sizes import format_size
from torchkeel.snapshots.model import Snapshot
from torchkeel.snapshots.parsing import Parser
from torchkeel.snapshots.unpickling import unpickle

MAX_BYTES = 4 << 30  # after decompression
MAX_JSON_BYTES = 1 << 30  # which is read whole
MAX_COMPRESSION_RATIO = 500
_RATIO_APPLIES_FROM = 16 << 20
_HEAD_BYTES = 512

Progress = Callable[[int, int], object]  # bytes read, and the file's size (0 for a pipe)

_GZIP = b"\x1f\x8b"
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
_JSON = re.compile(rb"(\xef\xbb\xbf|\xff\xfe|\xfe\xff)?[\s\0]*[\[{]")
_CHECKPOINT = "a model checkpoint ({}), not a memory snapshot"
_MISTAKES = {
    rb"PK\x03\x04.*data\.pkl": _CHECKPOINT.format("from torch.save"),
    rb"\x80.{,16}\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19": _CHECKPOINT.format("from torch.save"),
    rb".{4}\0{4}\{": _CHECKPOINT.format("safetensors"),
    rb"GGUF": _CHECKPOINT.format("GGUF"),
    rb"PK\x03\x04|.{257}ustar": "an archive; unpack it and give the snapshot inside",
    rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh|\x1f\x8b": "compressed in a way we don't read; decompress it",
    rb"version https://git-lfs": "a Git LFS pointer; fetch the snapshot with `git lfs pull`",
    rb"\s*<(?i:!doctype|html)": "an HTML page; give the snapshot that it was made from",
    rb"\(dp\d|\}q[\0\1]": "a pickle of protocol 0 or 1; save it with protocol 2 or newer",
}


def load(path: str | os.PathLike[str], progress: Progress | None = None) -> Snapshot:
    """Read a snapshot, or raise an InputError whose one line names the file and the cause."""
    source = os.fspath(path)
    try:
        with open(source, "rb") as file, collector_paused():
            snapshot = _read(_Content(file, progress))
    except InputError as error:
        raise InputError(f"{source}: {error}") from None
    except EOFError:
        reason = "the file is truncated; was its writer or its copy interrupted?"
        raise InputError(f"{source}: {reason}") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise InputError(f"{source}: the gzip data is damaged ({error})") from None
    except OSError as error:
        raise InputError(f"can't read {source}: {error.strerror or error}") from None
    snapshot.source = source
    return snapshot


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Keep the cycle collector from walking millions of new objects again and again."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Content:
    """A file's decompressed bytes, within our limits."""

    def __init__(self, file: io.BufferedReader, progress: Progress | None) -> None:
        self._file, self._progress = file, progress
        self._file_size = os.fstat(file.fileno()).st_size
        self.is_gzip = file.peek(2).startswith(_GZIP)
        self._stream = gzip.GzipFile(fileobj=file) if self.is_gzip else file
        self.head = self._unread = self._stream.read(_HEAD_BYTES)
        self.bytes_read = 0

    def read(self, size: int) -> bytes:
        data, self._unread = self._unread[:size], self._unread[size:]
        data += self._stream.read(size - len(data))
        self.bytes_read += len(data)
        if max(self.bytes_read, self._file_size) > MAX_BYTES:
            raise InputError(f"a snapshot can be at most {format_size(MAX_BYTES)}")
        position = self._file.tell() if self._file_size else self.bytes_read
        if self.bytes_read > max(_RATIO_APPLIES_FROM, MAX_COMPRESSION_RATIO * position):
            raise InputError(
                f"it expands more than {MAX_COMPRESSION_RATIO} times, which snapshots don't; "
                "if you trust it, decompress it first"
            )
        if self._progress:
            self._progress(position, self._file_size)
        return data

    def chunks(self) -> Iterator[bytes]:
        return iter(lambda: self.read(1 << 22), b"")


def _read(content: _Content) -> Snapshot:
    if not content.head:
        raise InputError("the file is empty")
    for pattern, what in _MISTAKES.items():
        if re.match(pattern, content.head, re.DOTALL):
            raise InputError(f"this is {what}")
    parser = Parser()
    if _PICKLE.match(content.head):
        data = unpickle(content.read, parser.compact)
        if content.is_gzip:
            all(content.chunks())  # the checksum comes last
    elif _JSON.match(content.head):
        data = _read_json(content, parser)
    elif content.head == b"\x80":
        raise EOFError
    else:
        raise InputError("this is not a memory snapshot: it is neither a pickle nor JSON")
    return parser.snapshot(data, content.bytes_read)


def _read_json(content: _Content, parser: Parser) -> object:
    raw = bytearray()
    for chunk in content.chunks():
        raw += chunk
        if len(raw) > MAX_JSON_BYTES:
            raise InputError(f"a JSON snapshot can be at most {format_size(MAX_JSON_BYTES)}")
    text = raw.decode(json.detect_encoding(raw), errors="replace")
    del raw
    try:
        return json.loads(text, object_hook=parser.compact)
    except InputError:
        raise
    except RecursionError:
        raise InputError("the JSON is nested too deeply to be a snapshot") from None
    except json.JSONDecodeError as error:
        # The parser stops at the start of the token that was cut short.
        if error.msg.startswith("Unterminated") or re.fullmatch(
            r"[\w.+\ufffd-]*\s*", text[error.pos :]
        ):
            raise EOFError from None
        raise InputError(f"the JSON is damaged at line {error.lineno}: {error.msg}") from None
    except ValueError:
        raise InputError("the JSON holds a number with thousands of digits") from None
