import importlib
import importlib.util
import sys
from importlib.machinery import SourceFileLoader

import pytest

from torchkeel.base.import_hook import before_import, when_imported


@pytest.fixture
def source(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    path = tmp_path / "watched.py"
    path.write_text("value = 1")
    yield path
    sys.modules.pop("watched", None)


def test_callbacks_surround_the_import_and_leave_no_trace(source):
    finders, calls = list(sys.meta_path), []
    when_imported("watched", lambda: calls.append(sys.modules["watched"].value))
    before_import("watched", lambda: calls.append("watched" in sys.modules))
    assert importlib.util.find_spec("watched").origin == str(source)
    assert calls == []
    module = importlib.import_module("watched")
    assert calls == [False, 1]
    assert type(module.__loader__) is type(module.__spec__.loader) is SourceFileLoader
    assert sys.meta_path == finders


def test_a_module_that_is_already_imported_is_served_at_once():
    calls = []
    when_imported("sys", lambda: calls.append(True))
    assert calls == [True]


def test_the_hook_outlasts_a_failed_import(source):
    calls = []
    when_imported("watched", lambda: calls.append(True))
    source.write_text("raise KeyError")
    with pytest.raises(KeyError):
        importlib.import_module("watched")
    source.write_text("")
    importlib.import_module("watched")
    assert calls == [True]
