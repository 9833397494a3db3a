"""Later plans of a program are forked after its imports, and give what a fresh process gives."""

import contextlib
import dataclasses
import importlib.util
import os
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

from plans import contents
from torchkeel import find_profile
from torchkeel.plan.planner import Planner
from torchkeel.plan.request import Request
from torchkeel.plan.templates import split_command

# Only the first of these lines runs once for all the plans that are forked.
PROGRAM = """
import os; at_start = os.getpid()
import random, sys
import torch
{before}
import json
print(json.dumps([at_start != os.getpid(), sys.argv[1:]]))
{after}
"""


@pytest.fixture
def planner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with contextlib.closing(Planner()) as planner:
        yield planner


def write(before="", after=""):
    with open("program.py", "w") as file:
        file.write(PROGRAM.format(before=before, after=textwrap.dedent(after)))


def run(make, *arguments, card="t4", **options):
    """The plan, whether it was forked, and the further lines that it printed."""
    command, (reader, writer) = [sys.executable, "program.py", *arguments], os.pipe()
    plan = make(Request(command, find_profile(card), steps=2, stdout=writer, **options))
    os.close(writer)
    with open(reader) as pipe:  # which ends only if the copy has let go of it
        first, *rest = pipe.read().splitlines()
    assert first.endswith(f"{list(arguments)}]".replace("'", '"'))
    return plan, first.startswith("[true"), rest


def test_a_fork_takes_its_own_arguments_card_settings_and_files(planner, tmp_path):
    before = "random.seed(1); os.mkdir('out'); open('out/log', 'w').write('shared')"
    after = """
        open("out/log", "a").write(sys.argv[1]), os.mkdir("out/run")
        print(open("out/log").read(), random.random(), torch.cuda.get_device_name())
        model = torch.nn.Linear(1024, 1024, device="cuda")
        optimizer = torch.optim.AdamW(model.parameters())
        for batch in torch.utils.data.DataLoader(range(9), num_workers=1):
            model(torch.ones(int(sys.argv[1]), 1024, device="cuda")).sum().backward()
            optimizer.step()
        """
    write(before, after)
    assert not run(planner.plan, "8")[1]
    settings = {"card": "l4", "conf": "expandable_segments:True", "keep_going": True}
    with ThreadPoolExecutor(2) as threads:
        too_large = threads.submit(run, planner.plan, "4000000", "more")
        forked, was_forked, lines = run(planner.plan, "4000000", **settings)
    with contextlib.closing(Planner(forks=False)) as other:
        fresh, _, fresh_lines = run(other.plan, "4000000", **settings)

    assert (was_forked, lines) == (True, fresh_lines)
    assert lines[0].startswith("shared4000000 ")
    assert (forked.steps, forked.files) == (2, fresh.files)
    assert forked.devices[0] == dataclasses.replace(fresh.devices[0], pid=forked.devices[0].pid)
    plan, was_forked, _ = too_large.result()
    assert (was_forked, plan.verdict, plan.exit_status, plan.steps) == (True, "does_not_fit", 1, 0)
    assert planner.most_memory > 50 << 20  # though each program was killed, or not our child
    assert contents(tmp_path) == {}


@pytest.mark.parametrize(
    ("before", "is_forked"),
    [
        ("size = sys.argv[1]", True),  # just before this line
        ("size = torch.ones(1, device='cuda')", False),
        ("import threading; threading.Thread(target=threading.Event().wait, daemon=1).start()", 0),
        ("file = open('program.py')", False),
    ],
)
@pytest.mark.slow
def test_a_program_is_forked_only_where_that_is_safe(planner, before, is_forked):
    write(before, "print(globals().get('size'))")
    run(planner.plan, "1")
    _, was_forked, lines = run(planner.plan, "2")
    assert was_forked == is_forked
    assert lines == ["2"] or not is_forked


def test_later_plans_start_with_the_caches_that_were_prepared_for_all(planner):
    source = """
        import os, sys
        from torchkeel.base import guard
        was_prepared = os.path.exists("cache/deep/a") and open("cache/deep/a").read() == "a"
        assert not os.path.exists("cache/deep/b")
        os.makedirs("cache/deep", exist_ok=True)
        open("cache/deep/a", "a").write("a"), guard.share(["cache/deep/a"])
        guard.note_invention()
        open("cache/deep/b", "w").write("0.5"), guard.share(["cache/deep/b"])
        sys.exit(10 + was_prepared)
        """
    request = Request([sys.executable, "-c", textwrap.dedent(source)], find_profile("t4"))
    assert [planner.plan(request).exit_status for _ in range(3)] == [10, 11, 11]
    assert os.listdir() == []


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
def test_a_data_set_is_mapped_once_for_each_setting_unless_on_the_gpu(planner, tmp_path):
    (tmp_path / "data.csv").write_text("n\n1\n2\n")
    after = """
        def mapped(size, device):
            def scale(batch):
                print(device)
                return {"n": (torch.tensor(batch["n"], device=device) * size).tolist()}
            return list(data.map(scale, batched=True)["n"])
        data = datasets.load_dataset("csv", data_files="data.csv", cache_dir="cache")["train"]
        print(mapped(int(sys.argv[1]), "cpu"), mapped(1, "cuda"))
        """
    write("import datasets; datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False", after)
    assert [run(planner.plan, size)[2] for size in "223"] == [
        ["cpu", "cuda", "[2, 4] [1, 2]"],
        ["cuda", "[2, 4] [1, 2]"],
        ["cpu", "cuda", "[3, 6] [1, 2]"],
    ]
    assert list(contents(tmp_path)) == ["data.csv"]


@pytest.mark.parametrize(
    "program", ["python a.py", "python3 -u -X dev -m a", "python -ma", "python -c pass", "trl"]
)
def test_a_command_splits_into_program_and_arguments(program):
    assert split_command([*program.split(), "-m", "8"]) == (program.split(), ["-m", "8"])
