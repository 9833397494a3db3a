"""Compiles the bridge on first use. It uses private C++ interfaces, so each torch gets its own."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from torchkeel.base.cache import cache_folder
from torchkeel.base.errors import UnsupportedError

_SOURCES = Path(__file__).parent
# NDEBUG changes the layout of some classes, so it must be as in PyTorch's own build.
_FLAGS = ["-std=c++20", "-DNDEBUG", "-O1", "-shared", "-fPIC", "-fvisibility=hidden", "-w"]
_LIBRARIES = ["-lc10", "-ltorch_cpu"]


def bridge_library(torch_folder: Path) -> Path:
    """The bridge for the torch in `torch_folder`, built now unless it is in the cache."""
    library = cache_folder() / f"bridge-{_fingerprint(torch_folder)}.so"
    if library.exists():
        return library
    from filelock import FileLock

    compiler = find_compiler()
    try:
        library.parent.mkdir(parents=True, exist_ok=True)
        _announce()
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():  # or else another process built it while we waited
                _compile(compiler, torch_folder, library)
    except OSError as error:
        raise UnsupportedError(
            f"can't build the virtual GPU in {library.parent}: {error.strerror or error}; "
            "set TORCHKEEL_CACHE to a folder that you can write to"
        ) from error
    return library


def _fingerprint(torch_folder: Path) -> str:
    digest = hashlib.sha256(repr([_FLAGS, platform.machine(), platform.libc_ver()]).encode())
    sources = sorted(each for each in _SOURCES.iterdir() if each.suffix in (".cpp", ".h"))
    for file in [torch_folder / "version.py", *sources]:
        digest.update(file.read_bytes())
    return digest.hexdigest()[:16]


def find_compiler() -> list[str]:
    chosen = shlex.split(os.environ.get("CXX", ""))
    for command in [chosen] if chosen else [["c++"], ["g++"], ["clang++"]]:
        if shutil.which(command[0]):
            return command
    cause = f"CXX names {chosen[0]!r}, which was not found" if chosen else "none was found"
    raise UnsupportedError(
        f"the virtual GPU needs a C++ compiler on first use, and {cause}. Install one "
        "(apt install g++, dnf install gcc-c++, or conda install cxx-compiler), or set CXX"
    )


def _announce() -> None:
    print(
        "torchkeel: building the virtual GPU for this PyTorch (once; about 20 s)",
        file=sys.stderr,
        flush=True,
    )


def _compile(compiler: list[str], torch_folder: Path, library: Path) -> None:
    draft = library.with_suffix(".tmp")
    # One translation unit, since reading PyTorch's headers takes most of the time.
    unit = "".join(f'#include "{source.name}"\n' for source in sorted(_SOURCES.glob("*.cpp")))
    # In conda, the libraries in torch's folder are links, and the headers lie near their targets.
    prefix = (torch_folder / "lib" / "libc10.so").resolve().parents[1]
    includes = [_SOURCES, torch_folder / "include", prefix / "include"]
    folders = [*(f"-I{folder}" for folder in includes), f"-L{torch_folder / 'lib'}"]
    command = [*compiler, *_FLAGS, *folders, "-x", "c++", "-", "-o", str(draft), *_LIBRARIES]
    try:
        result = subprocess.run(command, input=unit.encode(), capture_output=True)
        if result.returncode != 0:
            log = library.with_suffix(".log")
            log.write_bytes(shlex.join(command).encode() + b"\n" + result.stderr)
            raise UnsupportedError(
                f"{compiler[0]} could not build the virtual GPU, which needs C++20 and "
                f"PyTorch 2.9 or newer; its output is in {log}"
            )
        os.replace(draft, library)
    finally:
        draft.unlink(missing_ok=True)
