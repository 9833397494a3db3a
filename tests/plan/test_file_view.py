"""Random file operations give the same results under the guard as on a real copy of the files."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from file_operations import PLACES, WEIGHTS
from plans import plan
from torchkeel.base.cache import cache_folder

PROGRAM = Path(__file__).parents[1] / "file_operations.py"
SEEDS = int(os.environ.get("TORCHKEEL_TEST_SEEDS", "15"))


def populate(root, seeds):
    for folder in (root / PLACES[seed % len(PLACES)] / str(seed) for seed in seeds):
        (folder / "old/sub").mkdir(parents=True)
        for name in "a", "b", "old/a", "old/sub/a":
            (folder / name).write_text(f"precious {name}\n")
        (folder / "old/b").write_bytes(b"\0real weights")
        (folder / "link").symlink_to("old")
        (folder / "alias").symlink_to("old/sub/a")
        os.link(folder / "a", f"{folder}.backup")


def state(root):
    """Everything about each entry that a change could affect."""
    found = {}
    for folder, folders, files in os.walk(root):
        for path in (Path(folder, name) for name in folders + files):
            status = path.lstat()
            if path.is_symlink():
                found[path.relative_to(root)] = os.readlink(path), status.st_mtime_ns
            elif path.is_dir():
                found[path.relative_to(root)] = None, status.st_mode
            else:
                found[path.relative_to(root)] = (
                    path.read_bytes(),
                    status.st_mtime_ns,
                    status.st_mode,
                )
    return found


@pytest.mark.parametrize(("first", "is_allowed"), [(0, False), (10_000, True)])
def test_the_program_sees_its_changes_and_the_originals_do_not(tmp_path, first, is_allowed):
    seeds, model, root = range(first, first + SEEDS), tmp_path / "model", tmp_path / "guard"
    populate(model, seeds)
    populate(root, seeds)
    before, program = state(root), [str(PROGRAM), str(first), str(SEEDS)]
    expected = subprocess.check_output([sys.executable, *program], cwd=model / "project")

    # Each of these is judged alone, so that some can stay.
    allowed = [f"--allow-writes={root / path}" for path in before if path.parent.name.isdigit()]
    caches = {"HF_HOME": root, "TORCH_HOME": root / "volume", "TORCHKEEL_CACHE": cache_folder()}
    settings = {name: str(path) for name, path in {"HOME": root / "home", **caches}.items()}
    result = plan(root / "project", "", *allowed * is_allowed, program=program, env=settings)
    for ours in "project/program.py", "project.json":
        (root / ours).unlink()
    after = state(root)

    assert result.json["ended"]["exit_status"] == 0, result.stderr
    lines = zip(seeds, result.stdout.splitlines(), expected.splitlines(), strict=True)
    for seed, seen, wanted in lines:
        for step, pair in enumerate(zip(json.loads(seen), json.loads(wanted), strict=True)):
            assert pair[0] == pair[1], f"seed {seed}, step {step}"

    assert (after == before) == (not is_allowed)
    in_the_model = state(model)
    written = {path: found[0] for path, found in after.items() if found != before.get(path)}
    assert all(in_the_model[path][0] == data for path, data in written.items())
    assert not any(WEIGHTS in data for data in written.values() if isinstance(data, bytes))
    precious = [p for p in before if p.suffix == ".backup" or before[p][0] == b"\0real weights"]
    assert all(after[path] == before[path] for path in precious)
    kept = [Path(path).relative_to(root) for path in result.json["kept"]]
    for path in written.keys() | (before.keys() - after.keys()):
        assert any(path.is_relative_to(each) for each in kept)
