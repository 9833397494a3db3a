"""Times `generate` of transformers in a plan, and shortens a long one.

The library's loop still handles every token, so its streamers, stopping criteria and scores work.
But the model runs only for some of them. For the rest, its last logits are returned again and the
KV cache grows without it. That changes nothing that the program sees, since the logits are unknown.
"""

import contextlib
import functools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from torchkeel.base import patching
from torchkeel.timing.estimate import Generation
from torchkeel.timing.work import Task
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import is_on_card

_SHORT_TOKENS = 48  # a generation of no more than this runs whole
_WHOLE_AT_EACH_END = 4  # tokens
_RUNS_BETWEEN = 4  # for the clock, since attention slows as the cache grows
_GROWTH_STEPS = 128  # each growth frees the old cache, which fragments memory as in a real run
_GROWING_LAYERS = ("DynamicLayer", "DynamicSlidingWindowLayer")


def install(gpu: VirtualGpu) -> None:
    _time_calls(gpu)
    _shorten_loops(gpu)


def _time_calls(gpu: VirtualGpu) -> None:
    # The sequences' length and the time after each pass of the innermost call's loop.
    passes: ContextVar[list[tuple[int, float]] | None] = ContextVar("passes", default=None)

    @patching.wrap("transformers.generation.utils:GenerationMixin.generate")
    def generate(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        if not (clock := gpu.clock):
            return original(model, *args, **kwargs)
        own: list[tuple[int, float]] = []
        start, outer = clock.seconds, passes.set(own)
        try:
            result = original(model, *args, **kwargs)
        finally:
            passes.reset(outer)
        sequences: Any = getattr(result, "sequences", result)
        if own and is_on_card(sequences):
            (first_length, first_time), (last_length, _) = own[0], own[-1]
            clock.note_generation(
                Generation(
                    sequences=len(sequences),
                    prompt_tokens=_prompt_tokens(args, kwargs),
                    new_tokens=last_length - first_length + 1,
                    first_token_seconds=first_time - start,
                    seconds=clock.seconds - start,
                )
            )
        return result

    # Every kind of decoding asks this as soon as it has chosen a token.
    @patching.wrap("transformers.generation.stopping_criteria:StoppingCriteriaList.__call__")
    def is_done(original: Any, criteria: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        if gpu.clock and (own := passes.get()) is not None:
            own.append((input_ids.shape[-1], gpu.clock.seconds))
        return original(criteria, input_ids, *args, **kwargs)


def _prompt_tokens(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int | None:
    given: tuple[Any, ...] = (*args[:1], kwargs.get("inputs"), kwargs.get("input_ids"))
    tables = (each for each in given if getattr(each, "ndim", 0) == 2)
    return next((each.size(1) for each in tables if not each.is_floating_point()), None)


def _shorten_loops(gpu: VirtualGpu) -> None:
    @patching.wrap("transformers.generation.utils:GenerationMixin._sample", optional=True)
    @patching.wrap("transformers.generation.utils:GenerationMixin._beam_search", optional=True)
    def decode(original: Any, model: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        length = getattr(kwargs.get("generation_config"), "max_length", None) or 0
        tokens = length - input_ids.shape[-1]
        cache = next((each for each in kwargs.values() if _only_grows(each)), None)
        if tokens <= _SHORT_TOKENS or cache is None or not is_on_card(input_ids):
            return original(model, input_ids, *args, **kwargs)
        own_forward = vars(model).get("forward")  # as accelerate's hooks set
        shortcut = _Shortcut(gpu, model.forward, cache, tokens)
        model.forward = functools.wraps(model.forward)(lambda *a, **k: shortcut.forward(*a, **k))
        try:
            result = original(model, input_ids, *args, **kwargs)
            shortcut.finish()
            return result
        finally:
            del model.forward
            if own_forward is not None:
                model.forward = own_forward


class _Shortcut:
    def __init__(self, gpu: VirtualGpu, run: Callable[..., Any], cache: Any, tokens: int) -> None:
        self._gpu, self._run, self._cache, self._tokens = gpu, run, cache, tokens
        self._token = self._runs = 0
        self._outputs: Any = None  # of the latest run, if they can stand for later ones
        self._tasks: list[Task] = []  # of that run
        self._untimed = self._uncached = 0  # skipped tokens that the clock and the cache still lack

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        token, tokens = self._token, self._tokens
        self._token += 1
        if self._outputs is not None and self._is_skipped(token):
            self._untimed += 1
            self._uncached += 1
            # The library reads the cache's length to prepare a run's inputs.
            if self._uncached * _GROWTH_STEPS >= tokens or not self._is_skipped(token + 1):
                self._grow_cache()
            return self._outputs
        self._outputs, self._runs = None, self._runs + 1
        self._count_time(self._untimed // 2)  # half like the run before, and half like this one
        self._tasks, clock = [], self._gpu.clock
        with clock.noting_tasks(self._tasks) if clock else contextlib.nullcontext():
            outputs = self._run(*args, **kwargs)
        self._count_time(self._untimed)
        if token and self._can_repeat(outputs):
            self._outputs = outputs
        return outputs

    def finish(self) -> None:
        self._outputs = None
        self._grow_cache()
        self._count_time(self._untimed)
        if self._runs < self._token:
            self._gpu.findings.note(
                "generation",
                f"The model ran for {self._runs} of {self._token:,} generated tokens, and the KV "
                "cache and the time were counted for all. A real run may leave more reserved "
                "memory unused, which PyTorch releases when it needs to.",
            )

    def _is_skipped(self, token: int) -> bool:
        is_middle = _WHOLE_AT_EACH_END <= token < self._tokens - _WHOLE_AT_EACH_END
        return is_middle and token % (self._tokens // _RUNS_BETWEEN) != 0

    def _can_repeat(self, outputs: Any) -> bool:
        others = [each for name, each in outputs.items() if name != "logits"]
        is_plain = len(others) == 1 and others[0] is self._cache
        return is_plain and self._gpu.holds_invented_values(outputs["logits"])

    def _grow_cache(self) -> None:
        count, self._uncached = self._uncached, 0
        for index in range(len(self._cache)) if count else ():
            # The old tensors must not be held here, so that they are freed as in a real update.
            if new := [_like(each, count) for each in _states(self._cache, index)]:
                self._cache.update(*new, index)

    def _count_time(self, tokens: int) -> None:
        self._untimed -= tokens
        if self._gpu.clock:
            self._gpu.clock.repeat(self._tasks, tokens)


def _only_grows(value: object) -> bool:
    caches = sys.modules.get("transformers.cache_utils")
    layers = getattr(value, "layers", ()) if caches and type(value) is caches.DynamicCache else None
    return layers is not None and all(type(each).__name__ in _GROWING_LAYERS for each in layers)


def _states(cache: Any, index: int) -> list[Any]:
    """A layer's keys and values. It has none if it shares another layer's."""
    layers = getattr(cache, "layers", None)  # since version 4.54
    states = (layers[index].keys, layers[index].values) if layers else cache[index]
    return [each for each in states if getattr(each, "ndim", 0) == 4]


def _like(states: Any, count: int) -> Any:
    return states[:, :, -1:].expand(-1, -1, count, -1).clone()
