"""What the adapters of one program know together."""

import importlib.util
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torchkeel.adapters.remedies.changes import PER_SAMPLE, Change, Code, Effect
from torchkeel.adapters.remedies.edits import Edit, Statement
from torchkeel.adapters.remedies.source import Call, imports
from torchkeel.hardware.capabilities import Capabilities
from torchkeel.virtual_gpu import VirtualGpu

Scaling = Callable[[int], Iterable[Edit]]  # gets the number of parts that a batch is split into

# The methods by which the models of transformers, diffusers and timm checkpoint themselves.
_OWN_CHECKPOINTING = (
    *("activation_checkpointing_enable", "gradient_checkpointing_enable"),
    *("enable_gradient_checkpointing", "set_grad_checkpointing"),
)
_SUPPORTS_CHECKPOINTING = ("supports_gradient_checkpointing", "_supports_gradient_checkpointing")
_RECOMPUTE = (
    "layer.forward = "
    "functools.partial(torch.utils.checkpoint.checkpoint, layer.forward, use_reentrant=False)"
)


class Batch(NamedTuple):
    size: int
    divide: Scaling


@dataclass
class Program:
    """An adapter sets `batch` and `accumulate` in `offers`, so that a later one's replace them."""

    gpu: VirtualGpu
    trains: bool = False
    has_batch_norm: bool = False  # whose statistics depend on the batch, and on being run twice
    moves: dict[int, Call] = field(default_factory=dict)  # to the card, by the model's id
    batch: Batch | None = None
    accumulate: Scaling | None = None

    @property
    def has_bfloat16(self) -> bool:
        return bool(Capabilities.from_profile(self.gpu.profile).check("bf16"))

    @property
    def half(self) -> str | None:
        """The type for 16-bit weights. Training in float16 underflows."""
        return "bfloat16" if self.has_bfloat16 else None if self.trains else "float16"

    def half_weights(self, *edits: Edit) -> Change:
        effect = Effect.RESULTS if self.trains else Effect.ROUNDING
        return Change(Code.HALF_WEIGHTS, f"{self.half} weights", effect, edits)

    def checkpointing(self, *edits: Edit) -> Change:
        for edit in edits:
            if isinstance(edit, Statement) and _RECOMPUTE in edit.source:
                edits = (*imports(edit.site.line, "functools", "torch.utils.checkpoint"), *edits)
        effect = Effect.RESULTS if self.has_batch_norm else Effect.NONE
        return Change(Code.CHECKPOINTING, "checkpointing", effect, edits)

    def smaller_batches(self) -> Iterator[Change]:
        if not self.batch:
            return
        size, accumulate = self.batch.size, self.accumulate if self.trains else None
        is_same = not self.trains or (accumulate and not self.has_batch_norm)
        for parts in (n for n in range(2, size + 1) if size % n == 0):
            yield Change(
                Code.SMALLER_BATCH,
                f"batch {size // parts}" + f" x {parts} accumulated" * bool(accumulate),
                Effect.ROUNDING if is_same else Effect.RESULTS,
                (*self.batch.divide(parts), *(accumulate(parts) if accumulate else ())),
                dict.fromkeys(PER_SAMPLE, 1 / parts),
            )


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def is_float32(model: Any) -> bool:
    sizes = [(each.numel(), str(each.dtype)) for each in model.parameters()]
    return 2 * sum(n for n, dtype in sizes if dtype == "torch.float32") > sum(n for n, _ in sizes)


def checkpointing_line(model: Any) -> str | None:
    """The line that makes a model recompute each of its layers in backward."""
    for path, module in model.named_modules():
        method = next((name for name in _OWN_CHECKPOINTING if hasattr(type(module), name)), None)
        if method and all(getattr(module, name, True) for name in _SUPPORTS_CHECKPOINTING):
            return f"{_reference(path)}.{method}()"
    stacks = [f"*{_reference(path)}" for path in _stacks_of_layers(model, "")]
    layers = f"[{', '.join(stacks)}]" if stacks[1:] else "".join(stacks)[1:]
    return f"for layer in {layers}: {_RECOMPUTE}" if stacks else None


def _stacks_of_layers(module: Any, path: str) -> Iterator[str]:
    """The outermost lists whose items are mostly made of other modules."""
    from torch import nn

    if isinstance(module, nn.ModuleList | nn.Sequential):
        layers = [each for each in module if each is not None and any(each.children())]
        can_be_called = not any(isinstance(each, nn.ModuleList | nn.ModuleDict) for each in layers)
        is_in_place = any(getattr(each, "inplace", False) for each in module)
        if 2 * len(layers) > len(module) > 1 and can_be_called and not is_in_place:
            yield path
            return
    for name, child in module.named_children():
        yield from _stacks_of_layers(child, f"{path}.{name}".lstrip("."))


def _reference(path: str) -> str:
    if not re.fullmatch(r"([^\W\d]\w*\.)*[^\W\d]\w*|", path):
        return f"$it.get_submodule({path!r})"
    return f"$it.{path}".rstrip(".")
