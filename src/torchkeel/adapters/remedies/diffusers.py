"""Diffusers: how a pipeline is loaded, placed and called."""

import functools
import sys
from collections.abc import Iterator
from typing import Any

from torchkeel.adapters.remedies import hooks
from torchkeel.adapters.remedies.changes import Change, Code, Effect, Part, shorter_input
from torchkeel.adapters.remedies.edits import Arguments, Removal
from torchkeel.adapters.remedies.program import Program, is_float32, is_installed
from torchkeel.adapters.remedies.source import Call, imports, written_call

_MODULE = "diffusers.pipelines.pipeline_utils"
_PIPELINE = f"{_MODULE}:DiffusionPipeline"
_BY_MODEL, _BY_LAYER = "enable_model_cpu_offload", "enable_sequential_cpu_offload"
_SIDE_STEP = 64  # every pipeline takes the multiples of this


class Watcher:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._load: Call | None = None
        self._placing: Call | None = None  # the call that gives it the card
        self._sides: dict[Call, tuple[int, int]] = {}
        self._watched: set[type] = set()
        self._is_float32 = self._can_tile = False
        self._largest_share = 1.0  # of the weights, in one of its models
        hooks.after(f"{_PIPELINE}.from_pretrained", self._note_load)
        for method in ("to", _BY_MODEL, _BY_LAYER):
            hooks.after(f"{_PIPELINE}.{method}", functools.partial(self._note_placing, method))

    def offers(self) -> Iterator[Change]:
        program, placing = self._program, self._placing
        if not (anchor := placing or self._load) or program.trains:
            return
        if self._can_tile and (edits := anchor.then("$it.vae.enable_tiling()")):
            yield Change(Code.TILING, "tiled decoding", Effect.RESULTS, edits)
        if placing and placing.variable and is_installed("accelerate"):
            yield from self._offload(placing)
        if self._is_float32:
            yield from self._halve(anchor, f"torch.{program.half}")
        for share in (0.75, 0.5) if self._sides else ():
            calls = [_resized(call, sides, share) for call, sides in self._sides.items()]
            summary = " x ".join(value for _, value in reversed(calls[0].values))
            yield shorter_input(f"size {summary}", share**2, *calls)

    def _offload(self, placing: Call) -> Iterator[Change]:
        ways = (
            (_BY_MODEL, "idle models on the host", self._largest_share),
            (_BY_LAYER, "idle layers on the host", 0.02),
        )
        used = placing.site.target.rpartition(".")[2]
        for method, summary, share in ways[("to", _BY_MODEL, _BY_LAYER).index(used) :]:
            edits = (Removal(placing.site, placing.text), *placing.then(f"$it.{method}()"))
            yield Change(Code.OFFLOAD, summary, Effect.NONE, edits, {Part.PARAMETERS: share})

    def _halve(self, anchor: Call, dtype: str) -> Iterator[Change]:
        needed = imports((self._load or anchor).site.line, "torch")
        if load := self._load:
            is_new = hasattr(sys.modules[_MODULE], "_resolve_dtype")
            name = "dtype" if is_new and "torch_dtype" not in load.keywords else "torch_dtype"
            edit = Arguments(load.site, load.callee, ((name, dtype),))
            yield self._program.half_weights(*needed, edit)
        else:
            cast = anchor.after_calling(f".to({dtype})")
            yield self._program.half_weights(*needed, cast)

    def _note_load(self, pipeline: Any, *_: object, **__: object) -> None:
        self._load = written_call(f"{_PIPELINE}.from_pretrained", "from_pretrained")
        self._describe(pipeline)

    def _note_placing(self, method: str, _: Any, pipeline: Any, *args: Any, **kwargs: Any) -> None:
        is_placed = method != "to" or pipeline.device.type != "cpu"
        if is_placed and (call := written_call(f"{_PIPELINE}.{method}", method)):
            self._placing = call
            self._describe(pipeline)

    def _describe(self, pipeline: Any) -> None:
        models = [each for each in pipeline.components.values() if hasattr(each, "parameters")]
        sizes = [sum(weight.numel() for weight in model.parameters()) for model in models]
        if any(sizes):
            self._is_float32 = is_float32(models[sizes.index(max(sizes))])
            self._largest_share = max(sizes) / sum(sizes)
        self._can_tile = getattr(getattr(pipeline, "vae", None), "use_tiling", None) is False
        if (kind := type(pipeline)) not in self._watched:
            self._watched.add(kind)
            target = f"{kind.__module__}:{kind.__qualname__}.__call__"
            hooks.before(target, functools.partial(self._note_call, target))

    def _note_call(self, target: str, *_: object, **kwargs: Any) -> None:
        anchor = self._placing or self._load
        name = ((anchor and anchor.variable) or "").rpartition(".")[2]
        sides = kwargs.get("height"), kwargs.get("width")
        if sides[0] and sides[1] and (call := written_call(target, name)):
            self._sides[call] = sides[0], sides[1]


def _resized(call: Call, sides: tuple[int, int], share: float) -> Arguments:
    height, width = (max(int(side * share) // _SIDE_STEP, 1) * _SIDE_STEP for side in sides)
    return Arguments(call.site, call.callee, (("height", str(height)), ("width", str(width))))
