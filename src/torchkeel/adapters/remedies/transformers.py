"""Transformers: the arguments with which a model is loaded."""

import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from torchkeel.adapters.remedies import hooks
from torchkeel.adapters.remedies.changes import Change, Code, Effect, Part
from torchkeel.adapters.remedies.edits import Arguments, Edit, Removal, Statement
from torchkeel.adapters.remedies.program import (
    Program,
    checkpointing_line,
    is_float32,
    is_installed,
)
from torchkeel.adapters.remedies.source import Call, imports, written_call
from torchkeel.virtual_gpu.state.stacks import current_stack

_LOAD = "transformers.modeling_utils:PreTrainedModel.from_pretrained"
_GIB = 1 << 30


class _Model(NamedTuple):
    load: Call
    identity: int
    bytes: int
    is_float32: bool
    is_quantized: bool
    could_fuse_attention: bool
    checkpointing: str | None

    def with_arguments(self, **values: str) -> Arguments:
        return Arguments(self.load.site, self.load.callee, tuple(values.items()))


class _LetMove(Statement):
    """Accelerate makes an offloaded model refuse a move before a `Removal` can leave it out."""

    def how(self) -> Iterator[str]:
        return iter(())


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._models: dict[Call, _Model] = {}
        hooks.after(_LOAD, self._note)

    def offers(self) -> Iterator[Change]:
        program, models = self._program, list(self._models.values())
        if not models:
            return
        eager = [each for each in models if each.could_fuse_attention]
        if edits := tuple(each.with_arguments(attn_implementation='"sdpa"') for each in eager):
            yield Change(Code.ATTENTION, "fused attention", Effect.ROUNDING, edits)
        largest = max(models, key=lambda model: model.bytes)
        if program.trains and (lines := largest.load.then(largest.checkpointing)):
            yield program.checkpointing(*lines)
        if program.half and (wide := [each for each in models if each.is_float32]):
            yield program.half_weights(*(edit for each in wide for edit in self._halve(each)))
        if not largest.is_quantized:
            yield from self._quantize(largest)
            yield from () if program.trains else self._offload(largest)

    def _note(self, model: Any, *_: object, **__: object) -> None:
        # A pipeline of diffusers loads its text encoders in a call of the same name.
        is_a_part = any("/diffusers/" in frame.filename for frame in current_stack())
        if not is_a_part and (load := written_call(_LOAD, "from_pretrained")):
            is_quantized = getattr(model, "is_quantized", False)
            self._models[load] = _Model(
                load,
                id(model),
                sum(each.numel() * each.element_size() for each in model.parameters()),
                is_float32(model) and not is_quantized,
                is_quantized,
                model.config._attn_implementation == "eager" and model._supports_sdpa,
                checkpointing_line(model),
            )

    def _halve(self, model: _Model) -> Iterator[Edit]:
        version = tuple(map(int, sys.modules["transformers"].__version__.split(".")[:2]))
        is_old = version < (4, 56) or "torch_dtype" in model.load.keywords
        yield from imports(model.load.site.line, "torch")
        yield model.with_arguments(**{"torch_" * is_old + "dtype": f"torch.{self._program.half}"})

    def _quantize(self, model: _Model) -> Iterator[Change]:
        if is_installed("bitsandbytes"):
            half = "bfloat16" if self._program.has_bfloat16 else "float16"
            settings = (
                'transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", '
                f"bnb_4bit_compute_dtype=torch.{half})"
            )
            edits = imports(model.load.site.line, "torch", "transformers")
            load = model.with_arguments(quantization_config=settings)
            yield Change(Code.QUANTIZE, "4-bit weights", Effect.RESULTS, (*edits, load))

    def _offload(self, model: _Model) -> Iterator[Change]:
        move = self._program.moves.get(model.identity)
        unguard = f"vars($it).pop({move and move.site.target.rpartition('.')[2]!r}, None)"
        unmoved = (
            (Removal(move.site, move.text), _LetMove(model.load.site, "", unguard, 0))
            if move
            else ()
        )
        card = self._program.gpu.profile.total_memory
        for share in (0.75, 0.5, 0.25) if self._program.gpu.device_count == 1 else ():
            kept = max(int(card * share / _GIB), 1)
            budgets = f'{{0: "{kept}GiB", "cpu": "{math.ceil(2 * model.bytes / _GIB)}GiB"}}'
            load = model.with_arguments(device_map='"auto"', max_memory=budgets)
            leaves = {Part.PARAMETERS: min(kept * _GIB / model.bytes, 1)}
            summary = f"weights past {kept} GiB on the host"
            yield Change(Code.OFFLOAD, summary, Effect.NONE, (load, *unmoved), leaves)
