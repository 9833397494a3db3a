"""Which changes are harmless, and which of a program's new files are removed."""

import os
import pickle
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plans import contents
from torchkeel.plan.guard.caches import Caches
from torchkeel.plan.guard.changes import Change, opening
from torchkeel.plan.guard.ledger import Ledger
from torchkeel.plan.guard.leftovers import remove_checkpoints

BINARY = b"\x93NUMPY\x01\x00"


@pytest.fixture
def ledger(tmp_path):
    return Ledger(Caches({"HF_HOME": str(tmp_path / "hf")}, str(tmp_path)))


def write(ledger, path, data=BINARY, holds=None):
    for folder in reversed(path.parents):
        assert ledger.admit(Change("create", str(folder))) is None
        folder.mkdir(exist_ok=True)
    assert ledger.admit(Change("overwrite", str(path)), holds) is None
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("path", "is_cache"),
    [
        ("/home/me/.cache/huggingface/hub/x", True),
        ("/workspace/hub/version.txt", True),
        ("/workspace/project/model.pt", False),
        ("/workspace/project/__pycache__/a.pyc", True),
        ("/data/models--gpt2/refs/main", True),
        ("/workspace-2/model.pt", False),
        ("/home/me/cache/model.pt", False),
    ],
)
def test_a_project_is_no_cache_for_lying_in_one(path, is_cache):
    caches = Caches({"HOME": "/home/me", "HF_HOME": "/workspace"}, "/workspace/project")
    assert (path in caches) == is_cache


def test_weights_replace_nothing_even_in_a_cache_or_where_writes_are_allowed(tmp_path):
    (tmp_path / "hf").mkdir()
    ledger = Ledger(Caches({"HF_HOME": str(tmp_path / "hf")}, "/"), [str(tmp_path / "allowed")])
    for path in (tmp_path / "hf/model", tmp_path / "allowed"):
        path.write_text("real")
        change = Change("overwrite", str(path))
        assert ledger.admit(change) is None
        assert ledger.admit(change, "weights") == change


def test_opening_that_changes_nothing_is_harmless(ledger, tmp_path):
    (tmp_path / "old").write_text("precious")
    (tmp_path / "old.lock").touch()
    path = str(tmp_path / "old")
    assert opening(path, os.O_RDONLY) is None
    assert ledger.admit(opening(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL)) is None
    assert ledger.admit(opening(f"{path}.lock", os.O_RDWR | os.O_CREAT | os.O_TRUNC)) is None
    assert not ledger.created


NAMES = st.sampled_from(["old", "old/a", "old/b", "a", "b", "new", "new/a", "new/../old/a", "b/a"])
ACTIONS = {
    "overwrite": lambda path, _: path.write_bytes(BINARY),
    "delete": lambda path, _: path.rmdir() if path.is_dir() else path.unlink(),
    "rename": os.replace,
    "link": os.link,
    "create": lambda path, other: path.mkdir() if other.name == "a" else path.symlink_to(other),
}


@given(st.lists(st.tuples(st.sampled_from(list(ACTIONS)), NAMES, NAMES), max_size=25))
def test_no_admitted_changes_harm_an_old_file(tmp_path_factory, changes):
    folder = tmp_path_factory.mktemp("files")
    (folder / "old").mkdir()
    (folder / "old/a").write_bytes(b"\0precious")
    before, ledger = contents(folder), Ledger(Caches({}, str(folder)))
    for action, *names in changes:
        first, second = (folder / name for name in names)
        if ledger.admit(Change(action, str(first), str(second))) is None:
            try:
                ACTIONS[action](first, second)
            except OSError:
                continue
    remove_checkpoints(ledger, 0, any_format=True)
    assert contents(folder).items() >= before.items()


def test_whatever_may_hold_weights_is_removed_and_the_rest_is_kept(ledger, tmp_path):
    kept = {
        "log.out": "loss 0.5 \N{GREEK SMALL LETTER SIGMA}\n".encode(),
        "plot.png": BINARY,
        "memory.pickle": pickle.dumps({"segments": [], "device_traces": []}),
        "hf/hub/blob": BINARY,
        "out/metrics.csv": b"",
    }
    removed = {
        "out/weights.npy": BINARY,
        "out/checkpoint-2/optimizer.bin": BINARY,
        "out/checkpoint-2/state.json": b"{}",
        "out/events.out.tfevents.1": b"",
        "hf/datasets/cache-1f.arrow": BINARY,
        "raw": b"\x3f\xf0\x9a\x99" * 10,
    }
    for name, data in (kept | removed).items():
        write(ledger, tmp_path / name, data)
    write(ledger, tmp_path / "tokens.pt", holds="genuine")
    ledger.admit(Change("create", str(tmp_path / "latest")))
    (tmp_path / "latest").symlink_to("out/checkpoint-2")

    reported = remove_checkpoints(ledger, 0, any_format=True)
    files = {name for name, data in contents(tmp_path).items() if data is not None}
    assert files == {*kept, "tokens.pt"}
    assert str(tmp_path / "out/checkpoint-2") in reported
    assert not os.path.lexists(tmp_path / "latest")


def test_what_came_before_any_weights_is_kept(ledger, tmp_path):
    write(ledger, tmp_path / "train.bin")
    write(ledger, tmp_path / "data.pt")
    assert remove_checkpoints(ledger, None, any_format=True) == []
    assert remove_checkpoints(ledger, time.time() + 1, any_format=True) == []
    assert remove_checkpoints(ledger, 0, any_format=False) == [str(tmp_path / "data.pt")]


def test_a_checkpoint_folder_goes_even_if_its_weights_were_never_written(ledger, tmp_path):
    write(ledger, tmp_path / "checkpoint-9/config.json", b"{}")
    ledger.admit(Change("overwrite", str(tmp_path / "checkpoint-9/model.bin")), "weights")
    remove_checkpoints(ledger, 0, any_format=False)
    assert contents(tmp_path) == {}


def test_a_file_that_someone_else_made_meanwhile_is_safe(ledger, tmp_path):
    write(ledger, tmp_path / "checkpoint-9/model.pt")
    theirs = tmp_path / "checkpoint-9/theirs.pt"
    theirs.write_bytes(BINARY)
    assert ledger.admit(Change("delete", str(theirs)))
    remove_checkpoints(ledger, 0, any_format=True)
    assert os.listdir(theirs.parent) == ["theirs.pt"]
