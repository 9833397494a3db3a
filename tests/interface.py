"""The names that users rely on: JSON keys, options, and the Python API with its parameters.

At a release, `python tests/interface.py` adds the new ones to data/released/interface.json.
"""

import contextlib
import inspect
import io
import json
import os
import re
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from unittest import mock

import torchkeel
from processes import execute
from torchkeel.cli import main

RELEASED = Path(__file__).parent / "data" / "released"
STORED = RELEASED / "interface.json"
COMMANDS = ("run", "plan", "report", "replay", "devices")

# Between them, these fill each part of each command's result.
_RUNS = (
    "run --virtual-gpu t4 program.py",
    "plan --device t4 program.py",
    "report plan.pickle b203b2b/plan.pickle b203b2b/replay.pickle ../training.pickle",
    "replay plan.pickle --tune",
    "replay plan.pickle --capacity 30MiB",
    "devices",
)


def released():
    return {owner: set(names.split()) for owner, names in json.loads(STORED.read_text()).items()}


def current():
    """Sets of names, by what has them: "report .devices[].peak", "run --help", a function."""
    found = defaultdict(set)
    for owner, name in (*_json_keys(), *_options(), *_python_names()):
        found[owner].add(name)
    return found


def _json_keys():
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, TORCHKEEL_DEVICES=""):
        for number, line in enumerate(_RUNS):
            command, *words = line.split()
            output = Path(folder, f"{number}.json")
            words = [str(RELEASED / word) if "." in word else word for word in words]
            argv = [command, "--json", str(output), *words]
            if command in ("run", "plan"):
                stderr = execute(sys.executable, "-m", "torchkeel", *argv, cwd=folder).stderr
                assert output.exists(), stderr
            else:
                _printed_by(argv)
            yield from keys_in(json.loads(output.read_text()), f"{command} ")


def keys_in(value, path):
    if isinstance(value, list):
        for item in value:
            yield from keys_in(item, f"{path}[]")
    elif isinstance(value, dict):
        for key, item in value.items():
            # A holder lists only the kinds that it has.
            if not path.endswith("holders[].kinds"):
                yield path.strip(), key
            yield from keys_in(item, f"{path}.{key}")


def _options():
    for command in COMMANDS:
        text = _printed_by([command, "--help"])
        for option in re.findall(r"^  (--[\w-]+)", text, re.MULTILINE):
            yield f"{command} --help", option


def _printed_by(argv):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main(argv)
    return output.getvalue()


def _python_names():
    for module in (torchkeel, torchkeel.ops, torchkeel.testing):
        for name in module.__all__:
            yield module.__name__, name
            value, owner = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                ours = [vars(c) for c in value.__mro__ if c.__module__.startswith("torchkeel")]
                members = [m for own in ours for m in (*own, *own.get("__annotations__", ()))]
                yield from ((owner, member) for member in members if member[0] != "_")
            elif inspect.isfunction(value):
                yield from ((owner, parameter) for parameter in inspect.signature(value).parameters)


if __name__ == "__main__":
    names = current()
    for owner, old in (released() if STORED.exists() else {}).items():
        names[owner] |= old
    lines = {owner: " ".join(sorted(names[owner])) for owner in sorted(names)}
    STORED.write_text(json.dumps(lines, indent=0) + "\n")
