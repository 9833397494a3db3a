"""The libraries that save tensors without `torch.save`: so far, safetensors.

In a plan each save is reported, and a large one is written without its data.
"""

import functools
import json
import sys
from collections.abc import Callable, Collection
from typing import Any

from torchkeel.base import patching

Write = Callable[[], object]


def route_saves(save: Callable[[Collection[Any], Write, Write], object]) -> None:
    """`save` gets the tensors, and two ways to write them: whole, and hollow."""

    @patching.wrap("safetensors.torch:save_file")
    def save_file(original: Any, tensors: Any, filename: Any, metadata: Any = None) -> None:
        whole = functools.partial(original, tensors, filename, metadata)
        hollow = functools.partial(_write_hollow, tensors, filename, metadata)
        save(tensors.values() if isinstance(tensors, dict) else (), whole, hollow)


def _write_hollow(tensors: Any, filename: Any, metadata: Any) -> None:
    """The format is the header's length, the header, and the data. The library names the dtypes."""
    empty = {name: tensor.new_empty(0, device="cpu") for name, tensor in tensors.items()}
    header, end = json.loads(sys.modules["safetensors.torch"].save(empty, metadata)[8:]), 0
    for name, tensor in tensors.items():
        header[name] |= {"shape": list(tensor.shape), "data_offsets": [end, end + tensor.nbytes]}
        end += tensor.nbytes
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with open(filename, "wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)
