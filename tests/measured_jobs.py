"""Plans a small job that measures its own memory, and reports figures to the test."""

import json
from importlib.util import find_spec

import pytest

from plans import plan

MIB = 1 << 20

MEASURE = """
import json, torch

def peak(function):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    function()
    return torch.cuda.memory_stats()["requested_bytes.all.peak"] - before

def seconds(function):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    torch.cuda.synchronize()
    start.record()
    function()
    end.record()
    torch.cuda.synchronize()
    return start.elapsed_time(end) / 1000

def report(**figures):
    print("FIGURES", json.dumps(figures), flush=True)
"""


def needs(package):
    return pytest.mark.skipif(find_spec(package) is None, reason=f"needs {package}")


def measure(folder, source, *options, **settings):
    """Plan a program that fits. The result has what the program reported as `.figures`."""
    (folder / "measuring.py").write_text(MEASURE)
    result = plan(folder, source, "--steps", "all", *options, **settings)
    assert result.json["verdict"] == "fits", result.stderr
    assert result.json["ended"]["by"] == "exit"
    result.figures = {}
    for line in result.stdout.splitlines():
        if line.startswith("FIGURES"):
            result.figures |= json.loads(line.removeprefix("FIGURES"))
    result.notes = {note["code"]: note["text"] for note in result.json["notes"]}
    return result
