"""The first code to run in each Python process of a plan.

Bytecode that Python would cache is dropped like any other file. So that an environment without any,
as uv installs them, isn't compiled anew for each plan, that of libraries goes to our own cache.
"""

import sys
from typing import Any

import torchkeel
from torchkeel.base import patching
from torchkeel.base.cache import cache_folder

_LOADER = "importlib.machinery:SourceFileLoader"


def start() -> None:
    _cache_bytecode()
    from torchkeel.plan.inside import runtime

    runtime.start()


def _cache_bytecode() -> None:
    cache, folders = f"{cache_folder()}/bytecode", (f"{sys.base_prefix}/lib", *torchkeel.__path__)

    def is_of_a_library(path: object) -> bool:
        is_bytecode = isinstance(path, str) and path.endswith(".pyc")
        return is_bytecode and ("-packages/" in str(path) or str(path).startswith(folders))

    @patching.wrap(f"{_LOADER}.get_data")
    def get_data(original: Any, loader: object, path: str) -> Any:
        try:
            return original(loader, path)
        except FileNotFoundError:
            if not is_of_a_library(path):
                raise
            return original(loader, cache + path)

    @patching.wrap(f"{_LOADER}.set_data")
    def set_data(original: Any, loader: object, path: str, data: bytes, **options: Any) -> None:
        if is_of_a_library(path):
            original(loader, cache + path, data, **options)
        elif not path.endswith(".pyc"):
            original(loader, path, data, **options)
