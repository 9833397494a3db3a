"""Searches, notebooks and the Python function."""

import json
import shlex
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st

import torchkeel
from plans import contents
from processes import TORCHKEEL, execute
from torchkeel.plan.search.largest import MAX_TRIALS, LargestValue
from torchkeel.plan.search.question import Range
from torchkeel.plan.search.result import Fit

PROGRAM = """
    import sys, torch
    batch, dtype = int(sys.argv[1]), getattr(torch, sys.argv[2])
    assert batch % {multiple} == 0, "the batch must be a multiple of {multiple}"
    open("log.txt", "a").write("started")
    model = torch.nn.Linear(1024, 1024).to("cuda", dtype)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(100):
        model(torch.ones(batch, 16384, 1024, device="cuda", dtype=dtype)).relu().sum().backward()
        optimizer.step()
    """


def searched(folder, *options, arguments=("{batch}", "float32"), multiple=1):
    (folder / "program.py").write_text(textwrap.dedent(PROGRAM.format(multiple=multiple)))
    result = execute(
        TORCHKEEL, "plan", "--json", "-", *options, "program.py", *arguments, cwd=folder
    )
    assert "Traceback" not in result.stderr or multiple > 1, result.stderr
    result.json = json.loads(result.stdout)
    result.rows, result.text = result.json["rows"], " ".join(result.stderr.split())
    return result


def run_to_the_end(search, fit_of, predict=None):
    while values := search.next_values(predict):
        assert values[0] not in search.fits
        search.fits[values[0]] = fit_of(values[0])


@given(st.integers(0, 5000), st.sampled_from([1, 2, 4, 8]), st.none() | st.floats(0.3, 3))
def test_the_largest_value_is_found_however_wrong_the_forecast(limit, multiple, bias):
    def fit_of(value):
        return Fit.REJECTED if value % multiple else Fit.FITS if value <= limit else Fit.TOO_LARGE

    def predict(candidates, _):
        return max((each for each in candidates[:20_000] if each <= limit * bias), default=None)

    search = LargestValue(Range("batch"))
    run_to_the_end(search, fit_of, bias and predict)
    assert search.best == (limit // multiple * multiple or None) or len(search.fits) == MAX_TRIALS
    assert search.is_settled or len(search.fits) == MAX_TRIALS


def test_the_answer_and_the_next_value_are_confirmed_in_few_plans(tmp_path):
    result = searched(tmp_path, "--device", "t4", "--largest", "batch")
    [row] = result.rows
    trials = {trial["value"]: trial["result"] for trial in row["trials"]}
    assert (result.returncode, row["plan"]["verdict"]) == (0, "fits")
    # Three tensors of 64 MiB a sample are live, and a small one pins a fourth's segment.
    assert row["largest"] == (14.6 - 1) * 1024 // (4 * 64)
    assert trials[row["largest"]] == "fits" != trials[row["largest"] + 1]
    assert len(trials) <= 5
    assert contents(tmp_path) == {}
    assert shlex.join(row["command"]) in result.stderr
    assert execute(TORCHKEEL, *row["command"][1:], cwd=tmp_path).returncode == 0


@pytest.mark.slow
def test_a_program_may_reject_values(tmp_path):
    [row] = searched(tmp_path, "--device", "t4", "--largest", "batch", multiple=8).rows
    assert row["largest"] == 48


def test_nothing_may_fit(tmp_path):
    result = searched(tmp_path, "--device", "t4", "--largest", "batch=500..600")
    assert (result.returncode, result.rows[0]["largest"]) == (3, None)
    assert "No batch fits on t4" in result.text


def test_cards_and_values_combine_and_are_compared_on_the_same_work(tmp_path):
    prices = ("--price", "t4=0.1", "--price", "H100=9")
    options = ("--device", "t4,h100", "--vary", "batch=40,160", *prices)
    result = searched(tmp_path, *options, arguments=("{batch}", "float16"))
    rows = [(row["card"], row["values"]["batch"], row["plan"]["verdict"]) for row in result.rows]
    assert rows == [
        ("t4", "40", "fits"),
        ("t4", "160", "does_not_fit"),
        ("h100-80gb", "40", "fits"),
        ("h100-80gb", "160", "fits"),
    ]
    slow, _, small, large = (row["same_work"] for row in result.rows)
    step_seconds = result.rows[0]["plan"]["devices"][0]["step_seconds"]
    assert slow["seconds"] == pytest.approx(100 * step_seconds, rel=0.01)  # the program's steps
    assert slow["cost"] == pytest.approx(0.1 * slow["seconds"] / 3600)
    assert large["seconds"] == pytest.approx(small["seconds"], rel=0.1)  # in a quarter of the steps
    assert result.rows[result.json["fastest"]]["card"] == "h100-80gb"
    assert "The cheapest is t4, batch=40." in result.text


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--largest", "size"], "{size}"),
        (["--largest", "batch=9..2"], "lower end first"),
        (["--vary", "batch"], "batch=A,B"),
        (["--vary", "batch=1", "--price", "l4=1"], "doesn't name that card"),
        (["--vary", "batch=1", "--price", "t4=cheap"], "price for an hour"),
        (["--vary", "batch=1,2", "--trace", "trace.json"], "needs a single plan"),
    ],
)
def test_mistakes_are_refused_before_any_plan(tmp_path, options, complaint):
    (tmp_path / "program.py").write_text("print('ran')")
    command = ["plan", "--device", "t4", *options, "program.py", "{batch}"]
    result = execute(TORCHKEEL, *command, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (2, "")
    assert complaint in result.stderr


def test_the_function_plans_a_notebook(tmp_path):
    cells = [
        ("markdown", "# Not code"),
        ("code", "%pip install torch\n%matplotlib inline\nimport torch"),
        ("code", "%%time\nweights = torch.empty(10 << 30, dtype=torch.uint8, device='cuda')"),
        ("code", "again = weights.clone()"),
    ]
    notebook = tmp_path / "my notebook.ipynb"
    listed = [{"cell_type": kind, "source": text.splitlines(True)} for kind, text in cells]
    notebook.write_text(json.dumps({"nbformat": 4, "cells": listed}))

    plan = torchkeel.make_plan(notebook, "l4")
    assert plan.fits
    assert plan.devices[0].peak_allocated_bytes == 20 << 30
    plan = torchkeel.make_plan(notebook, "t4")
    assert plan.verdict is torchkeel.Verdict.DOES_NOT_FIT
    assert "my notebook.ipynb" in plan.reasons[0].text
    with pytest.raises(torchkeel.TorchkeelError, match="steps must be"):
        torchkeel.make_plan(notebook, "l4", steps=0)
