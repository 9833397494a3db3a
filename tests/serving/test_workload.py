"""What `--requests` reads."""

import itertools
import json

import pytest

from torchkeel.base.errors import InputError, UsageError
from torchkeel.serving.workload import MAX_REQUESTS, Arrival, parse_workload

BURST = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type"


def line(timestamp, prompt=100, output=10, **more):
    fields = {"timestamp": timestamp, "input_length": prompt, "output_length": output}
    return json.dumps(fields | more) + "\n"


def read(tmp_path, text, suffix="", name="trace.jsonl", encoding="utf-8"):
    (tmp_path / name).write_bytes(text.encode(encoding))
    return parse_workload(f"{tmp_path / name}{suffix}")


@pytest.mark.parametrize("text", ["2000:300@4", " 2000 : 300 @ 4.0 ", "2000:300@4/s"])
def test_a_shape_arrives_at_random_times_and_at_its_rate(text):
    arrivals = list(itertools.islice(parse_workload(text).arrivals(), 201))
    assert {each[1:] for each in arrivals} == {(2000, 300, ())}
    assert arrivals[200].seconds == pytest.approx(200 / 4)
    gaps = [b.seconds - a.seconds for a, b in itertools.pairwise(arrivals)]
    assert min(gaps) < 0.02 < 0.75 < max(gaps)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("2000:300", "lacks the requests a second"),
        ("2000:0@5", "'0' is not a number of tokens"),
        ("2.000:300@5", "'2.000' is not a number of tokens"),
        ("2k:300@5", "'2k' is not a number of tokens"),
        ("2000:300@0", "not a number of requests a second"),
        ("2000:300@nan", "not a number of requests a second"),
        ("2000:300@0,5", "such as 5 or 0.5"),
        ("absent.jsonl@5", "there is no file 'absent.jsonl'"),
        ("", "there is no file ''"),
    ],
)
def test_a_bad_shape_names_its_cause(text, cause):
    with pytest.raises(UsageError, match=cause):
        parse_workload(text)


def test_a_trace_is_sorted_and_starts_at_zero(tmp_path):
    text = line(14, 7, 8) + "\n" + line(10.5, 32, 2, hash_ids=[4, 5])
    workload = read(tmp_path, text.replace("\n", "\r\n"), name="a@b.jsonl", encoding="utf-8-sig")
    assert list(workload.arrivals()) == [Arrival(0, 32, 2, (4, 5)), Arrival(3.5, 7, 8)]
    assert workload.rate == 1 / 3.5


def test_burstgpt_is_read_without_its_failed_requests(tmp_path):
    rows = [
        "5,ChatGPT,472,18,490,Conversation log",
        "6,GPT-4,9,0,9,API log",
        "4.5E+01,GPT-4,8.0,2,10,",
    ]
    workload = read(tmp_path, "\n".join([BURST, *rows, ",,,,,"]))
    assert workload.requests == (Arrival(0, 472, 18), Arrival(40, 8, 2))


def test_a_rate_changes_a_traces_pace_and_keeps_its_bursts(tmp_path):
    workload = read(tmp_path, line(0) + line(1000) + line(4000), "@2")
    assert [each.seconds for each in workload.requests] == [0, 0.25, 1]
    assert read(tmp_path, line(0) * 51).rate is None
    assert read(tmp_path, line(0) * 51, "@2").rate == pytest.approx(2)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "holds no request"),
        (line(0) + '{"timestamp": 1', "line 2: write one JSON object a line"),
        ("[" * 100_000, "line 1: write one JSON object a line"),
        ('{"prompt": "Hello"}', "needs timestamp, input_length and output_length"),
        ("# my trace\n" + line(0), "line 1: a request needs timestamp"),
        (line("noon"), "'noon' is not a number of seconds"),
        (line(float("inf")), "not a number of seconds"),
        (line(0, prompt=-1), "-1 is not a number of tokens"),
        (line(0, hash_ids="abc"), "hash_ids must be a list"),
        (f"{BURST}\n5,GPT-4,1,472,18,490,API log", "line 2: it has 7 cells"),
        (line(0) * (MAX_REQUESTS + 1), "is too long"),
    ],
    ids=itertools.count(),
)
def test_a_bad_file_names_its_cause(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        read(tmp_path, text)


def test_what_is_not_text_is_refused(tmp_path):
    with pytest.raises(InputError, match="save it as UTF-8"):
        read(tmp_path, line(0), encoding="utf-16")
    with pytest.raises(InputError, match="Is a directory"):
        parse_workload(str(tmp_path))
