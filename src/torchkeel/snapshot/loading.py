"""Reads a snapshot file."""

import os
import pickle
from typing import Any

from torchkeel.base.errors import InputError
from torchkeel.snapshot.model import Snapshot
from torchkeel.snapshot.parsing import from_dict


class _NoClasses(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        raise InputError(f"this is not a memory snapshot: it holds a {module}.{name}")


def load(path: str | os.PathLike[str]) -> Snapshot:
    with open(path, "rb") as file:
        snapshot = from_dict(_NoClasses(file).load())
    snapshot.source = os.fspath(path)
    return snapshot
