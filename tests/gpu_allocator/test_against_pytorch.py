"""The model against the compiled allocator of a CUDA wheel, on a stand-in for the driver.

The wheel is the installed PyTorch, or the `torch` folder that TORCHKEEL_CUDA_TORCH names.
"""

import os
import re
import shutil
from pathlib import Path

import pytest
import torch

from gpu_allocator.programs import SETTINGS, Machine, random_program
from processes import execute
from torchkeel.gpu_allocator.allocator import GAUGES, TieBreak
from torchkeel.gpu_allocator.settings import MIB, VARIABLES

TALLIES = (
    "alloc_retries",
    "ooms",
    "oom_rejections",
    "sync_all_streams",
    "device_alloc",
    "device_free",
)
SEEDS = int(os.environ.get("TORCHKEEL_ALLOCATOR_SEEDS", "1"))


@pytest.fixture(scope="module")
def pytorch_allocator(tmp_path_factory):
    wheel = Path(os.environ.get("TORCHKEEL_CUDA_TORCH") or Path(torch.__file__).parent)
    headers = [
        *wheel.parent.glob("nvidia/cu13/include"),
        *wheel.parent.glob("triton/backends/nvidia/include"),
    ]
    if not (wheel / "lib/libc10_cuda.so").exists() or len(headers) < 2 or not shutil.which("c++"):
        pytest.skip("needs a compiler, and a CUDA 13 wheel of PyTorch (set TORCHKEEL_CUDA_TORCH)")
    version = re.search(r"__version__ = '(\d+)\.(\d+)", (wheel / "version.py").read_text())
    if tuple(map(int, version.groups())) < (2, 14):
        pytest.skip("the stand-in for the driver was written for PyTorch 2.14")
    program = tmp_path_factory.mktemp("build") / "pytorch_allocator"
    built = execute(
        *("c++", "-std=c++20", "-rdynamic", Path(__file__).with_name("pytorch_allocator.cpp")),
        *(f"-I{folder}" for folder in [wheel / "include", *headers]),
        *(f"-L{wheel}/lib", f"-Wl,-rpath,{wheel}/lib", "-lc10", "-lc10_cuda", "-o", program),
    )
    assert built.returncode == 0, built.stderr
    return program


def model_output(program, total, settings):
    machine = Machine(total, settings, tie_break=TieBreak.SEGMENT_AGE)
    for command in program:
        earlier = machine.allocator.native.trace_length
        error = machine.execute(*command)
        lines = [
            f"event {e['action']} {e.get('addr', e.get('device_free'))} {e['size']} "
            f"{e['stream']} {e['pool_id'][1]}"
            for e in machine.allocator.trace(earlier).as_dicts()
        ]
        stats = machine.allocator.stats()
        gauges = [stat for name in GAUGES for stat in stats[name].values()]
        gauges += [stats["oversize_allocations"], stats["oversize_segments"]]
        counts = [count for stat in gauges for count in stat.values()]
        counts += [stats[f"num_{name}"] for name in TALLIES]
        yield [
            *lines,
            *([f"error {error}"] if error else []),
            f"stats {' '.join(map(str, counts))}",
        ]


def by_pool(lines):
    """PyTorch visits private pools in the order of a hash table."""
    return sorted(lines, key=lambda line: line.split()[-1] if line.startswith("event") else "")


def assert_same(binary, program, total, settings):
    text = "".join(" ".join(map(str, command)) + "\n" for command in program)
    result = execute(binary, total, input=text, env=dict.fromkeys(VARIABLES, settings))
    assert result.returncode == 0, result.stderr[:600]
    expected = re.findall(r"(?s).*?stats[^\n]*\n", result.stdout)
    actual = model_output(program, total, settings)
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert by_pool(ours) == by_pool(theirs.splitlines()), f"step {step}: {program[step]}"


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("settings", SETTINGS)
@pytest.mark.parametrize(
    "extras",
    [("flushes",), ("streams", "flushes"), ("pools", "flushes"), ("switches", "flushes")],
    ids="+".join,
)
def test_events_statistics_and_messages_are_pytorchs(pytorch_allocator, settings, extras, seed):
    program = random_program(f"{settings}{extras}{seed}", extras=extras)
    assert_same(pytorch_allocator, program, 701 * MIB, settings)


def test_a_full_device_borrows_from_pools_that_allow_it(pytorch_allocator):
    program = [("acquire", 1, 1, 0), ("begin", 1), ("malloc", 0, 60 * MIB, 0), ("free", 0)]
    program += [("end", 1), ("malloc", 1, 30 * MIB, 0), ("malloc", 2, 30 * MIB, 0)]
    program += [("malloc", 3, 40 * MIB, 0)]
    for settings in SETTINGS:
        assert_same(pytorch_allocator, program, 101 * MIB, settings)


def test_a_pool_that_forbids_splitting(pytorch_allocator):
    program = [("acquire", 1, 0, 1), ("begin", 1), *random_program(0, 100)]
    for settings in SETTINGS[:2]:
        assert_same(pytorch_allocator, program, 701 * MIB, settings)


@pytest.mark.parametrize("fraction", ["1.0", "0.7"])
def test_rejection_before_the_driver_is_asked(pytorch_allocator, fraction):
    settings = f"throw_on_cudamalloc_oom:True,per_process_memory_fraction:{fraction}"
    assert_same(pytorch_allocator, random_program(0, 300), 301 * MIB, settings)
