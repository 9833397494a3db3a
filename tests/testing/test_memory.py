"""These run in processes of their own, since measuring the CPU installs the heap for good."""

import re
import sys
import xml.etree.ElementTree as ElementTree

import pytest
import torch

from processes import execute

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the CPU's heap needs Linux")

SUITE = """\
import unittest, pytest, torch

kept = []

def mib(count):
    return torch.empty(count << 20, dtype=torch.uint8)

@pytest.fixture
def big():
    return mib(64)

@pytest.mark.max_tensor_memory("10MiB")
def test_within_budget(big):
    for _ in range(5):
        mib(10)

@pytest.mark.max_tensor_memory("10MiB")
def test_over_budget(big):
    first = torch.empty(8 << 20, dtype=torch.uint8)  # first
    second = torch.empty(4 << 20, dtype=torch.uint8)  # second
    del first, second
    torch.empty(1 << 20)  # later

@pytest.mark.max_tensor_memory("1MiB")
@pytest.mark.no_tensor_leaks
def test_fails_by_itself():
    held = mib(32)
    assert held is None

@pytest.mark.max_tensor_memory("1MiB")
def test_after_a_failure():
    mib(2)

@pytest.mark.no_tensor_leaks
def test_leaks(big):
    kept.append(torch.empty(3 << 20, dtype=torch.uint8))  # leak

@pytest.mark.no_tensor_leaks
def test_leaks_less_than_it_frees():
    kept.clear()
    kept.append(torch.empty(3 << 20, dtype=torch.uint8))

@pytest.mark.no_tensor_leaks
def test_trains_and_leaves_only_a_cycle():
    model = torch.nn.Linear(8, 8)
    model(torch.ones(8)).sum().backward()
    model.cycle = [model]

@pytest.mark.no_tensor_leaks(allow="1MiB")
def test_allowed_leak():
    kept.append(mib(1))

@pytest.mark.xfail(strict=True)
@pytest.mark.max_tensor_memory(1)
def test_expected_excess():
    mib(1)

@pytest.mark.max_tensor_memory("lots")
def test_bad_size(): pass

@pytest.mark.max_tensor_memory
def test_no_size(): pass

@pytest.mark.no_tensor_leaks(device="cuda")
def test_absent_device(): pass

@pytest.mark.requires("cuda")
@pytest.mark.no_tensor_leaks(device="cuda")
def test_gated_device(): pass

@pytest.mark.limit_memory("100 MB")
@pytest.mark.max_tensor_memory("1MiB")
def test_beside_memray(device):
    torch.empty(2 << 20, dtype=torch.uint8, device=device)  # memray

@pytest.mark.no_tensor_leaks
class Case(unittest.TestCase):
    def setUp(self):
        self.weights = mib(1)

    def test_state_on_self(self): pass

    def test_case_leaks(self):
        kept.append(self.weights)

def test_unmarked():
    mib(100)
"""
OUTCOMES = {
    "within_budget": "passed",
    "over_budget": "failure",
    "fails_by_itself": "failure",
    "after_a_failure": "failure",
    "leaks": "failure",
    "leaks_less_than_it_frees": "failure",
    "trains_and_leaves_only_a_cycle": "passed",
    "allowed_leak": "passed",
    "expected_excess": "skipped",
    "bad_size": "error",
    "no_size": "error",
    "absent_device": "error",
    "gated_device": "skipped",
    "beside_memray[cpu]": "failure",
    "state_on_self": "passed",
    "case_leaks": "failure",
    "unmarked": "passed",
}
SETUPS = {
    "alone": ("", []),
    "xdist-and-memray": ("", ["-n1", "--memray"]),
    # A peak from before the test, in a recording that must outlive ours.
    "while-recording": (
        "import atexit, torch, torchkeel\n"
        "torchkeel.record_memory_history()\n"
        "torch.empty(1 << 28, dtype=torch.uint8)\n"
        "atexit.register(lambda: torchkeel._snapshot()['device_traces'][0] and print('kept'))",
        [],
    ),
}


class Session:
    def __init__(self, folder, conftest, options):
        (folder / "test_it.py").write_text(SUITE)
        (folder / "conftest.py").write_text(conftest)
        command = [sys.executable, "-m", "pytest", "--junitxml=out.xml", "--hungriest=2", *options]
        self.conftest = conftest
        self.output = execute(*command, cwd=folder, env={"CUDA_VISIBLE_DEVICES": ""}).stdout
        self.outcomes, self.messages = {}, {}
        for case in ElementTree.parse(folder / "out.xml").iter("testcase"):
            name = case.get("name").removeprefix("test_")
            verdict = next((part for part in case if part.tag != "properties"), None)
            self.outcomes[name] = "passed" if verdict is None else verdict.tag
            self.messages[name] = "" if verdict is None else verdict.text


@pytest.fixture(scope="module", params=SETUPS)
def session(request, tmp_path_factory):
    return Session(tmp_path_factory.mktemp("suite"), *SETUPS[request.param])


def lines_named_in(message):
    numbers = re.findall(r"test_it\.py:(\d+)", message)
    return [SUITE.splitlines()[int(number) - 1].rpartition("# ")[2] for number in numbers]


def test_outcomes(session):
    assert session.outcomes == OUTCOMES, session.output
    assert ("kept" in session.output.splitlines()) == bool(session.conftest)


def test_an_excess_shows_the_lines_that_held_the_peak_and_no_others(session):
    message = session.messages["over_budget"]
    assert "needed 12.0 MiB on cpu, 2.00 MiB over its 10.0 MiB" in message
    assert lines_named_in(message) == ["first", "second"]
    assert "64.0 MiB" not in message
    assert lines_named_in(session.messages["beside_memray[cpu]"]) == ["memray"]


def test_a_leak_shows_its_line(session):
    assert "3.00 MiB that the test allocated on cpu" in session.messages["leaks"]
    assert lines_named_in(session.messages["leaks"]) == ["leak"]


def test_a_test_that_fails_by_itself_keeps_its_own_failure(session):
    assert "is None" in session.messages["fails_by_itself"]
    assert "outlived" not in session.messages["fails_by_itself"]


def test_a_wrong_marker_says_what_is_wrong(session):
    assert "'lots' is not a size" in session.messages["bad_size"]
    assert "max_tensor_memory: missing 1 required" in session.messages["no_size"]
    assert "there is no cuda to measure" in session.messages["absent_device"]


def test_the_hungriest_tests_are_listed(session):
    listed = re.findall(r"^ *([\d.]+ MiB) +cpu +test_it.py::(\w+)$", session.output, re.MULTILINE)
    assert listed == [("100 MiB", "test_unmarked"), ("32.0 MiB", "test_fails_by_itself")]


@pytest.mark.skipif(not torch.version.cuda, reason="only CUDA builds have these")
def test_pytorchs_private_cuda_switches_exist():
    assert callable(torch._C._cuda_isHistoryEnabled)
    assert callable(torch._C._cuda_clearCublasWorkspaces)
