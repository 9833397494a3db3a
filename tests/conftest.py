import functools
import gc
import subprocess
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture
def heap():
    """The heap, installed in this process and empty. Afterwards it must be sound and unlimited."""
    import torchkeel
    from torchkeel.cpu.native import native

    torchkeel.install()
    gc.collect()
    gc.disable()  # or other tests' garbage would move the counters
    torchkeel.empty_cache("cpu")
    torchkeel.reset_peak_memory_stats("cpu")
    yield
    gc.enable()
    torchkeel.set_memory_limit(None, "cpu")
    torchkeel.record_memory_history(None, device="cpu")
    native.check_invariants()


@pytest.fixture(scope="session")
def compile_c(tmp_path_factory):
    """Builds a shared library from a C file, which is named from the project's root."""

    @functools.cache
    def build(source, *flags):
        library = tmp_path_factory.mktemp("library") / f"{Path(source).stem}.so"
        source = Path(__file__).parents[1] / source
        subprocess.run(["cc", "-shared", "-fPIC", *flags, source, "-o", library], check=True)
        return library

    return build
