"""The ways to run a PyTorch program that the benchmarks compare."""

import os
import shutil
import subprocess
import sys
from ctypes.util import find_library
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).parent
RUN = (str(Path(sys.executable).with_name("torchkeel")), "run", "--quiet")
# Otherwise the heap would release its cache while the process waits for its turn.
PATIENT_RUN = (*RUN, "--idle-seconds", "never")
TUNED_JEMALLOC = (
    "oversize_threshold:1,background_thread:true,metadata_thp:auto,"
    "dirty_decay_ms:-1,muzzy_decay_ms:-1"
)
# Huge pages, and nothing is returned to the kernel. Versions 2.0 and 2.1 name these differently.
TUNED_MIMALLOC = (
    ("MIMALLOC_LARGE_OS_PAGES", "1"),
    ("MIMALLOC_ALLOW_DECOMMIT", "0"),
    ("MIMALLOC_RESERVE_OS_MEMORY", "4GiB"),
    ("MIMALLOC_ALLOW_LARGE_OS_PAGES", "1"),
    ("MIMALLOC_PURGE_DELAY", "-1"),
)


class Contestant(NamedTuple):
    command: tuple[str, ...] = (sys.executable,)
    settings: tuple[tuple[str, str], ...] = ()
    preload: str | None = None
    options: tuple[str, ...] = ()  # of workloads.py
    serves: str = ""  # a part of the names of the workloads that it can run
    packages: tuple[str, ...] = ()
    program: str | None = None

    def is_installed(self) -> bool:
        return (
            (not self.preload or bool(self.library()))
            and (not self.program or bool(shutil.which(self.program)))
            and all(map(find_spec, self.packages))
        )

    def library(self) -> str | None:
        return built_floor() if self.preload == "floor" else find_library(str(self.preload))

    def environment(self) -> dict[str, str]:
        preloaded = {"LD_PRELOAD": str(self.library())} if self.preload else {}
        return os.environ | dict(self.settings) | preloaded


PEERS = {
    "stock": Contestant(),
    "stock+THP": Contestant(settings=(("THP_MEM_ALLOC_ENABLE", "1"),)),
    "tcmalloc": Contestant(preload="tcmalloc_minimal"),
    "mimalloc": Contestant(settings=TUNED_MIMALLOC, preload="mimalloc"),
    "jemalloc": Contestant(settings=(("MALLOC_CONF", TUNED_JEMALLOC),), preload="jemalloc"),
}
RUNTIMES = {
    name: Contestant(options=(f"--{name}",), serves="inference", packages=(name, "onnxscript"))
    for name in ("onnxruntime", "openvino")
}
CONTESTANTS = {
    **PEERS,
    **RUNTIMES,
    "llama.cpp": Contestant(
        options=("--llama.cpp",),
        serves="float16",
        packages=("gguf",),
        program="llama-batched-bench",
    ),
    "torchkeel": Contestant(PATIENT_RUN),
    "fast": Contestant((*PATIENT_RUN, "--fast")),
    "compile": Contestant(options=("--compile",)),
    "floor": Contestant(preload="floor"),
    "limited": Contestant((*PATIENT_RUN, "--memory-fraction", "0.9")),
    "recorded": Contestant((*PATIENT_RUN, "--record", os.devnull)),
}


def built_floor() -> str:
    source, library = HERE / "floor.cpp", HERE.parent / "build" / "floor.so"
    if not library.exists() or library.stat().st_mtime < source.stat().st_mtime:
        library.parent.mkdir(exist_ok=True)
        options = ["-std=c++20", "-O2", "-shared", "-fPIC"]
        subprocess.run(["c++", *options, source, "-o", library], check=True)
    return str(library.resolve())


def installed(names: list[str]) -> list[str]:
    missing = [n for n in names if not CONTESTANTS[n].is_installed()]
    for name in missing:
        print(f"Leaving out {name}, which is not installed.", file=sys.stderr)
    return [name for name in names if name not in missing]
