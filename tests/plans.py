"""Runs `torchkeel plan` as a user would, and reads its JSON."""

import atexit
import contextlib
import dataclasses
import io
import json
import os
import subprocess
import sys
import tempfile
import textwrap
from pathlib import Path
from unittest import mock

from processes import TORCHKEEL, execute
from torchkeel import cli
from torchkeel.plan import answer, planner
from torchkeel.plan.templates import template_key

# The command, with a supervisor that first runs some code of ours.
_WITH_SETUP = """
import sys
from torchkeel.cli import main
from torchkeel.plan import planner
planner._SUPERVISOR = {!r} + planner._SUPERVISOR
sys.exit(main())
"""

# Stands in for `python program.py`. Since it imports first, its plans are forked after that.
_IMPORTING_FIRST = """
import importlib, os, runpy, sys
for name in {!r}:
    importlib.import_module(name)
folder, *sys.argv = sys.argv[1:]
os.chdir(folder)
sys.path[0] = folder
runpy.run_path(os.path.abspath(sys.argv[0]), run_name="__main__")
"""
_SLOW_IMPORTS = {
    "torch": "torch",
    "transformers": "transformers.trainer",
    "lightning": "lightning",
    "from trl": "trl.trainer.sft_trainer",
    "diffusers": "diffusers.pipelines.stable_diffusion.pipeline_stable_diffusion",
}
_MAX_PLANNERS = 3  # each holds the RAM of its imports
_planners = {}  # the one that was used last comes last


def plan(
    folder,
    source,
    *options,
    program=("program.py",),
    device="t4",
    setup="",
    prefix=(),
    fresh=False,
    verbose=True,
    **settings,
):
    """Plan `source` as program.py in `folder`. The result has the JSON as `.json`.

    Unless it is to be `fresh` or needs a process of its own, it shares its imports with others.
    """
    (folder / "program.py").write_text(textwrap.dedent(source).lstrip("\n"))
    command = [sys.executable, "-c", _WITH_SETUP.format(setup)] if setup else [TORCHKEEL]
    output = folder.with_name(f"{folder.name}.json")
    arguments = [
        "plan",
        "--device",
        device,
        "--json",
        output,
        *["--verbose"] * verbose,
        *options,
        *program,
    ]
    is_special = fresh or setup or prefix or settings or program[0] != "program.py"
    keeps_files = any("--allow-writes" in str(option) for option in options)
    if is_special or keeps_files or "torch" not in source or "os.environ" in source:
        result = execute(*prefix, *command, *arguments, cwd=folder, **settings)
    else:
        imports = [module for name, module in _SLOW_IMPORTS.items() if name in source]
        result = _run_forked(folder, list(map(str, arguments)), imports)
    assert output.exists(), result.stderr
    result.json = json.loads(output.read_text())
    result.codes = [reason["code"] for reason in result.json["reasons"]]
    result.text = " ".join(result.stderr.split())
    return result


def _run_forked(folder, arguments, imports):
    """The command runs in this process, with a planner that outlives it."""

    def plan_once(request, interrupt):
        runner = _IMPORTING_FIRST.format(imports)
        command = [sys.executable, "-c", runner, str(folder), *request.command[1:]]
        streams = {"stdout": stdout.fileno(), "stderr": stderr.fileno()}
        streams = {} if request.stdout == request.stderr is not None else streams  # a quiet trial
        request = dataclasses.replace(request, command=command, **streams)
        return _planner_for(request).plan(request, interrupt)

    with (
        tempfile.TemporaryFile("w+") as stdout,
        tempfile.TemporaryFile("w+") as stderr,
        mock.patch.object(answer, "Planner", return_value=mock.Mock(plan=plan_once)),
        contextlib.redirect_stderr(verdict := io.StringIO()),
        _working_in(folder),
    ):
        status = cli.main(arguments)
        stdout.seek(0)
        stderr.seek(0)
        outputs = stdout.read(), stderr.read() + verdict.getvalue()
    return subprocess.CompletedProcess(arguments, status, *outputs)


def _planner_for(request):
    environment = {**os.environ, "PYTEST_CURRENT_TEST": ""}
    key = repr((template_key(request), environment))
    if key not in _planners and len(_planners) == _MAX_PLANNERS:
        _planners.pop(next(iter(_planners))).close()
    with _working_in("/"):  # the test's own folder may soon be gone
        _planners[key] = _planners.pop(key, None) or planner.Planner()
    return _planners[key]


@atexit.register
def _close_planners():
    while _planners:
        _planners.popitem()[1].close()


@contextlib.contextmanager
def _working_in(folder):
    before = os.getcwd()
    os.chdir(folder)
    try:
        yield
    finally:
        os.chdir(before)


def line_of(folder, text):
    """The number of the line of program.py that holds `text`."""
    lines = (folder / "program.py").read_text().splitlines()
    [number] = [number for number, line in enumerate(lines, 1) if text in line]
    return number


def contents(folder):
    """Every file but the program, with its bytes, and every folder, with None."""
    return {
        str(path.relative_to(folder)): path.read_bytes() if path.is_file() else None
        for root, folders, files in os.walk(folder)
        for path in (Path(root, name) for name in (*folders, *files))
        if path.name != "program.py" and "__pycache__" not in path.parts
    }
