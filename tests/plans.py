"""Runs `torchkeel plan` as a user would, and reads its JSON."""

import json
import os
import sys
import textwrap
from pathlib import Path

from processes import TORCHKEEL, execute

# The command, with a supervisor that first runs some code of ours.
_WITH_SETUP = """
import sys
from torchkeel.cli import main
from torchkeel.plan import planner
planner._SUPERVISOR = {!r} + planner._SUPERVISOR
sys.exit(main())
"""


def plan(
    folder,
    source,
    *options,
    program=("program.py",),
    device="t4",
    setup="",
    prefix=(),
    **settings,
):
    """Plan `source` as program.py in `folder`. The result has the JSON as `.json`."""
    (folder / "program.py").write_text(textwrap.dedent(source).lstrip("\n"))
    command = [sys.executable, "-c", _WITH_SETUP.format(setup)] if setup else [TORCHKEEL]
    output = folder.with_name(f"{folder.name}.json")
    arguments = ["plan", "--device", device, "--json", output, *options, *program]
    result = execute(*prefix, *command, *arguments, cwd=folder, **settings)
    assert output.exists(), result.stderr
    result.json = json.loads(output.read_text())
    result.codes = [reason["code"] for reason in result.json["reasons"]]
    result.text = " ".join(result.stderr.split())
    return result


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
