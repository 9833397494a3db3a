import pytest
from _pytest.pytester import SysModulesSnapshot

from mock_gpu import hide_gpus, pretend
from torchkeel.testing import devices


@pytest.fixture
def machine(monkeypatch):
    """Without a call this machine has no GPU; `machine("t4")` gives it one."""
    monkeypatch.setenv("TORCHKEEL_DEVICES", "")
    hide_gpus(monkeypatch)
    devices._detect.cache_clear()

    def insert(profile, count=1):
        pretend(monkeypatch, profile, count)
        devices._detect.cache_clear()

    yield insert
    devices._detect.cache_clear()


@pytest.fixture
def run(pytester, machine):
    """Runs a test module in this process, where the pretended GPU is."""

    def run_module(source, *options):
        pytester.makepyfile(test_it=source)
        return pytester.runpytest_inprocess("-rA", "--strict-markers", "-p", "no:memray", *options)

    return run_module


@pytest.fixture(autouse=True)
def keep_libraries_imported(monkeypatch):
    """pytester unloads what a session imported, but PyTorch's modules can be loaded only once."""
    remember = SysModulesSnapshot.__init__

    def is_library(name):
        return name.partition(".")[0] in {"torch", "torchkeel", "numpy", "sympy", "mpmath"}

    monkeypatch.setattr(
        SysModulesSnapshot, "__init__", lambda self, **_: remember(self, is_library)
    )
