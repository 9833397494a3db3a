import gzip
import io
import json
import pickle
import random
import struct
import zipfile

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mock_snapshot import RECORDED, Gpu
from processes import python
from torchkeel.base.errors import InputError
from torchkeel.snapshots import loading, parsing, unpickling
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.parsing import Parser, from_dict
from torchkeel.snapshots.unpickling import unpickle

DATA = Gpu().build_model().train(3).data()
ENCODINGS = {
    **{f"protocol {n}": pickle.dumps(DATA, n) for n in (2, 3, 4, 5)},
    "gzip": gzip.compress(pickle.dumps(DATA)),
    "json": json.dumps(DATA).encode(),
    "json with a BOM": json.dumps(DATA, indent=1).encode("utf-8-sig"),
    "json in UTF-16": json.dumps(DATA).encode("utf-16"),
    "gzipped json": gzip.compress(json.dumps(DATA).encode()),
}


@pytest.fixture
def load_bytes(tmp_path):
    def load_bytes(content):
        (tmp_path / "file").write_bytes(content)
        return load(tmp_path / "file")

    return load_bytes


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_every_encoding_gives_the_same_snapshot(load_bytes, encoding):
    assert load_bytes(ENCODINGS[encoding]) == from_dict(DATA)


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_file_cut_anywhere_is_called_truncated(load_bytes, encoding):
    content = ENCODINGS[encoding]
    for length in [len(content) - 1, *random.Random(0).sample(range(8, len(content)), 25)]:
        with pytest.raises(InputError, match="file: the file is truncated"):
            load_bytes(content[:length])


@pytest.mark.parametrize("encoding", ["protocol 4", "gzip", "json"])
def test_damage_never_escapes_as_another_error(load_bytes, encoding):
    rng, refused = random.Random(0), 0
    for _ in range(150):
        content = bytearray(ENCODINGS[encoding])
        content[rng.randrange(len(content))] = rng.randrange(256)
        try:
            load_bytes(content)
        except InputError:
            refused += 1
    assert refused > 50


PLAIN = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=20,
)


@given(PLAIN, st.integers(2, 5))
def test_plain_data_is_read_as_pickle_reads_it(value, protocol):
    stream = io.BytesIO(pickle.dumps([value, value], protocol))
    assert unpickle(stream.read, lambda record: record) == [value, value]


@pytest.mark.parametrize("seed", range(12))
def test_the_short_cut_through_a_trace_changes_nothing(seed):
    """Events in any order of keys, with numbers of every width, repeated or not."""
    rng = random.Random(seed)
    keys = ["action", "addr", "size", "stream", *["time_us"] * (seed % 4 > 0)]
    keys += [*["pool_id", "note"] * (seed % 3 == 0), "frames"]
    if seed > 5:
        rng.shuffle(keys)
    frames = [{"filename": "u}.py", "line": line, "name": "f"} for line in range(300)]
    stacks = [[], *(rng.sample(frames, 5) for _ in range(4))]

    def number():
        return rng.getrandbits(rng.choice([4, 8, 16, 31, 32, 40, 47, 48, 55, 63, 64]))

    def event():
        values = {key: number() for key in ("size", "stream", "time_us")}
        values["addr"] = rng.choice([number(), -(number() >> 1)])
        values["action"] = rng.choice(["alloc", "free_requested", "oom"])
        values["frames"] = rng.choice([list, lambda same: same])(rng.choice(stacks))
        values |= {"pool_id": (0, rng.randrange(2)), "note": rng.choice([7, b"N/A".decode()])}
        if rng.random() < 0.3:
            values["frames"] = lists[-1]  # as a completed free shares its request's
        lists.append(values["frames"])
        return {key: values[key] for key in keys}

    lists = [[]]
    trace = [event() for _ in range(2500)]
    data = {"device_traces": [trace, rng.sample(trace, 50)]}
    parser = Parser()
    read = unpickle(io.BytesIO(pickle.dumps(data, 4)).read, parser.compact)
    assert parser.snapshot(read) == from_dict(data)


def test_most_of_a_long_trace_takes_the_short_cut():
    data, interpreted, parser = Gpu().build_model().train(200).data(), [], Parser()
    content = pickle.dumps(data, 4)
    unpickle(io.BytesIO(content).read, lambda d: interpreted.append(d) or parser.compact(d))
    assert len(interpreted) < len(data["device_traces"][0]) / 20


def test_a_pickle_longer_than_the_buffer(load_bytes):
    data = {**DATA, "notes": [f"{n:0{size}}" for n in range(40) for size in (9000, 200_000)]}
    content = pickle.dumps(
        {**data, "device_traces": Gpu().build_model().train(9).data()["device_traces"]}
    )
    assert len(content) > 3 * unpickling._LOOKAHEAD
    assert load_bytes(content) == from_dict(pickle.loads(content))


def saved_by_torch(**options):
    torch.save(torch.nn.Linear(2, 2).state_dict(), file := io.BytesIO(), **options)
    return file.getvalue()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("snapshot.pickle", ENCODINGS["protocol 4"])
    return file.getvalue()


MISTAKES = {
    "checkpoint": (saved_by_torch(), "model checkpoint"),
    "old checkpoint": (saved_by_torch(_use_new_zipfile_serialization=False), "model checkpoint"),
    "gzipped checkpoint": (gzip.compress(saved_by_torch()), "model checkpoint"),
    "pickled tensor": (pickle.dumps({"weight": torch.ones(2)}), "model checkpoint"),
    "safetensors": (struct.pack("<Q", 640) + b'{"weight": {"dtype": "F32"', "safetensors"),
    "zip": (zipped(), "unpack it"),
    "empty": (b"", "is empty"),
    "text": (b"Traceback (most recent call last)", "neither a pickle nor JSON"),
    "pointer": (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    "our page": (b"<!doctype html>\n", "HTML page"),
    "our result": (b'{"schema_version": 1, "devices": []}', "keys 'schema_version', 'devices'"),
    "other data": (pickle.dumps([1, 2, 3]), "holds a list"),
    "protocol 0": (pickle.dumps(DATA, 0), "protocol 2 or newer"),
    "broken json": (b'{"segments": [}, 1]', "damaged at line 1"),
    "bad checksum": (ENCODINGS["gzip"][:-8] + bytes(8), "gzip data is damaged"),
}


@pytest.mark.parametrize("name", MISTAKES)
def test_a_wrong_file_is_named_for_what_it_is(load_bytes, name):
    content, cause = MISTAKES[name]
    with pytest.raises(InputError, match=cause):
        load_bytes(content)


def test_a_missing_file_and_a_folder(tmp_path):
    with pytest.raises(InputError, match=r"can't read .*absent: No such file"):
        load(tmp_path / "absent")
    with pytest.raises(InputError, match="Is a directory"):
        load(tmp_path)


@pytest.mark.parametrize("protocol", [2, 4])
def test_nothing_in_a_pickle_is_run(load_bytes, tmp_path, protocol):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    with pytest.raises(InputError, match="open, which we never load"):
        load_bytes(pickle.dumps({"segments": [Trap()]}, protocol))
    assert not (tmp_path / "touched").exists()


def multiplied(key, count):
    inner = [DATA["device_traces"][0][0]] * count
    return pickle.dumps({key: [inner if key == "device_traces" else {"blocks": inner}] * 1000})


BOMBS = {
    "huge memo index": (b"\x80\x02]r\xff\xff\xff\x7f.", "damaged"),
    "huge string": (b"\x80\x02X\xff\xff\xff\x7fabc", "bytes in a string"),
    "huge frame": (b"\x80\x04\x95" + b"\xff" * 8 + b"]", "truncated"),
    "deep key": (b"\x80\x02})" + b"\x85" * 200_000 + b"Ns.", "unusual keys"),
    "doubling key": (b"\x80\x02})" + b"2\x86" * 80 + b"Ns.", "damaged"),
    "deep lists": (b"\x80\x02" + b"]" * 100_000 + b"a" * 99_999 + b".", "holds a list"),
    "deep marks": (b"\x80\x02" + b"](" * 1000, "levels of nesting"),
    "shared trace": (multiplied("device_traces", 30_000), "repeats its lists"),
    "shared blocks": (multiplied("segments", 30_000), "repeats its lists"),
    "a trace shared within the limit": (multiplied("device_traces", 15_000), "repeats its lists"),
    "many devices": (pickle.dumps({"device_traces": [[]] * 5000}), "at most 1024 devices"),
    "deep json": (b"[" * 200_000, "nested too deeply"),
    "long number": (b'{"segments": ' + b"9" * 10_000 + b"}", "thousands of digits"),
    "gzip": (gzip.compress(b"[" + b" " * (40 << 20)), "expands more than 500 times"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_file_cannot_cause_much_work(load_bytes, name):
    content, cause = BOMBS[name]
    with pytest.raises(InputError, match=cause):
        load_bytes(content)


@pytest.mark.parametrize(
    ("module", "limit", "encoding"),
    [
        (loading, "MAX_BYTES", "protocol 4"),
        (loading, "MAX_JSON_BYTES", "json"),
        (unpickling, "MAX_INSTRUCTIONS", "protocol 4"),
        (parsing, "MAX_RECORDS", "protocol 4"),
    ],
)
def test_limits_of_size(load_bytes, monkeypatch, module, limit, encoding):
    monkeypatch.setattr(module, limit, 50)
    with pytest.raises(InputError, match="at most 50 "):
        load_bytes(ENCODINGS[encoding])


def test_a_list_that_holds_itself(load_bytes):
    frames = []
    frames.append(frames)
    event = {"action": "alloc", "addr": 0, "size": 1, "frames": frames}
    with pytest.raises(InputError, match="a frame should be a dictionary"):
        load_bytes(pickle.dumps({"device_traces": [[event]]}))


def test_progress_reaches_the_size_of_the_file():
    calls = []
    load(RECORDED, lambda *done_and_total: calls.append(done_and_total))
    assert calls == sorted(calls)
    assert calls[-1] == (RECORDED.stat().st_size,) * 2


def test_a_pipe_can_be_read():
    source = (
        "from torchkeel.snapshots.loading import load; print(len(load('/dev/stdin').traces[0]))"
    )
    result = python(source, input=ENCODINGS["json"].decode())
    assert int(result.stdout) == len(DATA["device_traces"][0])


def test_a_pickle_that_leaves_values_behind_is_damaged(load_bytes):
    """Python's own reader returns the last value, and says nothing of the others."""
    content = pickle.dumps(DATA, 2)[:-1] + pickle.dumps([], 2)[2:].replace(b"q\0", b"")
    assert pickle.loads(content) == []
    with pytest.raises(InputError, match="damaged"):
        load_bytes(content)
