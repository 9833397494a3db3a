import json
import sys

import pytest

from gpu_allocator.programs import FRAGMENTING, Machine, malloc
from processes import execute, torchkeel
from torchkeel.cli import main
from torchkeel.gpu_allocator.settings import MIB
from torchkeel.gpu_allocator.snapshots import segments_of, snapshot
from torchkeel.hardware.catalog import device_profiles
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.writing import save

EXPANDABLE = "expandable_segments:True"


@pytest.fixture(autouse=True)
def snapshots(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(Machine(1 << 40).run(FRAGMENTING).snapshot(), "run.pickle")
    save(Machine(100 * MIB).run(FRAGMENTING).snapshot(), "oom.pickle")
    save(Machine(1000 * MIB).run([("percent", 10), *FRAGMENTING]).snapshot(), "capped.pickle")
    save(Machine(1 << 40).run(FRAGMENTING).snapshot(skip=5), "late.pickle")


@pytest.fixture
def replay(capfd):
    def run(*arguments):
        code = main(["replay", *arguments])
        return code, " ".join("".join(capfd.readouterr()).split())

    return run


@pytest.mark.parametrize(
    ("arguments", "code", "answer"),
    [
        ("run.pickle", 0, "cuda:0: reserves 130 MiB at its peak."),
        ("run.pickle", 0, "7 of 7 addresses match, and the peak reserved"),
        (f"run.pickle --conf {EXPANDABLE}", 0, "100 MiB at its peak, 30.0 MiB (23.1%) less than"),
        ("run.pickle --conf max_split_size_mb:512", 0, "the same as recorded"),
        ("run.pickle --capacity 150MiB", 0, "fits in 150 MiB, with 20.0 MiB to spare"),
        (
            "run.pickle --capacity 100MiB",
            3,
            "from train.py:6 in malloc. The cause is fragmentation",
        ),
        ("run.pickle --capacity 50MiB", 3, "after 1 of 7 allocations. It comes from train.py:1"),
        ("run.pickle --capacity 50MiB", 3, "Too much is live"),
        (
            "run.pickle --capacity 1g --conf per_process_memory_fraction:0.1",
            3,
            "102 MiB, the fraction",
        ),
        ("run.pickle --device t4", 0, "GiB of t4"),
        ("run.pickle --tune", 0, f"PYTORCH_ALLOC_CONF={EXPANDABLE}"),
        ("run.pickle --tune --capacity 10MiB", 3, "out of memory with every setting"),
        ("oom.pickle", 3, "runs out of memory, as it did when it was recorded"),
        (f"oom.pickle --conf {EXPANDABLE}", 4, "can't tell: the request that ran out of memory"),
        ("oom.pickle --conf max_split_size_mb:512", 3, "the 100 MiB that the program had"),
        ("oom.pickle", 3, "The cause is fragmentation"),
        ("capped.pickle", 3, "probably a memory fraction"),
        ("oom.pickle --tune", 4, "This setting gets past the out-of-memory error"),
        (f"late.pickle --conf {EXPANDABLE}", 0, "Repacked only"),
        ("late.pickle --capacity 1MiB", 3, "fails before the trace starts"),
    ],
)
def test_answers_and_exit_codes(replay, arguments, code, answer):
    result = replay(*arguments.split())
    assert result[0] == code
    assert answer in result[1]


@pytest.mark.parametrize("options", [(), ("--tune",), ("--conf", EXPANDABLE), ("--capacity", "1m")])
def test_json_has_the_promised_keys(replay, options):
    result = json.loads(replay("run.pickle", *options, "--json", "-")[1])
    [device] = result["devices"]
    assert result["schema_version"] == 1
    assert device["as_recorded"]["peak_reserved_bytes"] == 130 * MIB
    assert device["peak_allocated_bytes"] <= device["peak_reserved_bytes"] <= 130 * MIB
    for counts in (result, device):
        assert (counts["addresses_matched"], counts["addresses_total"]) == (7, 7)


def test_each_device_has_its_answer_and_the_worst_is_the_exit_code(replay):
    small = Machine(1 << 40).run([malloc(0, 10)])
    large = Machine(1 << 40, device=2).run([malloc(0, 10), malloc(1, 200)])
    save(snapshot(small.allocator, large.allocator), "two.pickle")
    code, output = replay("two.pickle", "--capacity=100MiB", "--record=new.pickle", "--json=-")
    result = json.loads(output)
    verdicts = {device["index"]: device["verdict"] for device in result["devices"]}
    assert (code, verdicts) == (3, {0: "fits", 2: "does_not_fit"})
    assert result["addresses_total"] == 3
    assert load("new.pickle").devices() == [0, 2]


def test_an_intel_card_brings_its_allocator(replay):
    name = next(profile.name for profile in device_profiles() if profile.backend == "xpu")
    assert replay("run.pickle", "--device", name)[1].startswith("xpu:0: ")


def test_the_written_snapshot_is_that_of_the_replay(replay, tmp_path):
    replay("run.pickle", "--conf", EXPANDABLE, "--record", "new.pickle", "--html", "new.html")
    assert "7 of 7 addresses match" in replay("new.pickle")[1]
    assert sum(segment.total_size for segment in load("new.pickle").segments) == 100 * MIB
    assert "train.py" in (tmp_path / "new.html").read_text(encoding="utf-8")


def test_a_frames_name_stays_text(replay):
    hostile = Machine(1 << 40)
    frame = {"filename": "[red]a.py", "line": 1, "name": "\x1b[2J[/b]"}
    hostile.allocator.malloc(30 * MIB, frames=[frame])
    save(hostile.snapshot(), "hostile.pickle")
    assert r"[red]a.py:1 in \x1b[2J[/b]" in replay("hostile.pickle", "--capacity", "1m")[1]


@pytest.mark.parametrize(
    ("arguments", "code", "cause"),
    [
        ("run.pickle --conf expandable_segment:True", 2, "did you mean expandable_segments?"),
        ("run.pickle --conf max_split_size_mb:1", 2, "must be at least 20"),
        ("run.pickle --device a1000000", 2, "a1000000"),
        ("run.pickle --record run.pickle", 2, "would overwrite the input"),
        ("missing.pickle", 1, "missing.pickle"),
        ("bare.pickle", 1, "has no trace of allocations"),
    ],
)
def test_bad_input_gets_one_line(arguments, code, cause):
    save({"segments": segments_of(Machine(1 << 30).run([malloc(0, 1)]).allocator)}, "bare.pickle")
    result = torchkeel("replay", *arguments.split())
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (code, "")
    assert cause in line


def test_a_pure_python_installation_reports_and_says_why_it_cannot_replay():
    program = """
import sys
sys.modules["torchkeel.gpu_core._native"] = None
from torchkeel.cli import main
sys.exit(main(["report", "run.pickle"]) or 10 + main(["replay", "run.pickle"]))
"""
    result = execute(sys.executable, "-c", program)
    assert result.returncode == 11
    assert "install a C++20 compiler" in result.stderr


def test_pytorch_is_not_imported():
    command = ("-m", "torchkeel", "replay", "run.pickle", "--device", "t4", "--html", "a.html")
    result = execute(sys.executable, "-X", "importtime", *command)
    modules = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert result.returncode == 0
    assert "torchkeel.gpu_allocator.allocator" in modules
    assert "torch" not in modules
