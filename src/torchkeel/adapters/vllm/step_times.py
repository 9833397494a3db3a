"""How long the card takes for one step of the scheduler.

The model runs once at each power of two of tokens, and the clock prices its kernels. Attention
depends on the requests and not on shapes, so it is priced for each step.
"""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torchkeel.ops.costs import precision_of
from torchkeel.timing.card import Card
from torchkeel.timing.kernels import device_seconds
from torchkeel.timing.timeline import Prices
from torchkeel.timing.work import Arithmetic, Attention, Precision, Sweep, Work
from torchkeel.virtual_gpu import VirtualGpu
from torchkeel.virtual_gpu.events import Event, KernelLaunch, OperatorCall
from torchkeel.virtual_gpu.tensors import tensors_in


class _Weight(NamedTuple):
    """A matrix, or one for each expert, in whatever format its kernel wants."""

    elements: int  # of one matrix
    experts: int = 1
    chosen: int = 1  # by each token

    def work(self, nbytes: int, tokens: int, precision: Precision) -> Work:
        """Tokens are taken to choose their experts evenly."""
        touched = 1 - (1 - self.chosen / self.experts) ** tokens
        return Arithmetic(
            2 * tokens * self.chosen * self.elements, int(nbytes * touched), precision
        )


class _Layer(NamedTuple):
    heads: int
    key_heads: int
    width: int  # of a head while a prompt is read
    token_bytes: int  # in the cache
    window: int | None


class StepTimes:
    def __init__(self, gpu: VirtualGpu, runner: Any, config: Any, *, is_old: bool) -> None:
        self._gpu, self._runner, self._card = gpu, runner, Card(gpu.profile)
        self._prices = Prices(self._card)
        self._limits = config.scheduler_config
        self._run_options = {"is_profile": True} | ({} if is_old else {"skip_attn": True})
        compilation = config.compilation_config
        has_graphs = compilation.cudagraph_mode.name != "NONE"
        self._largest_graph = compilation.max_cudagraph_capture_size if has_graphs else 0
        self._weights = dict(_weights_of(runner.model))
        layers = compilation.static_forward_context.values()
        layers = [each for each in layers if hasattr(each, "kv_cache_dtype")]
        self._layers = Counter(map(_layer, layers))
        self._caches = set(map(_storage, tensors_in([each.kv_cache for each in layers])))
        self._model, self._sampler = map(functools.cache, (self._time_model, self._time_sampler))

    def seconds(self, spans: Sequence[tuple[int, int]], sampled: int) -> float:
        """Each span has a request's new tokens, and all that it has with them."""
        tokens = sum(new for new, _ in spans)
        card, launching = _between(self._model, tokens, self._limits.max_num_batched_tokens)
        card += sum(n * self._attention(layer, spans) for layer, n in self._layers.items())
        if tokens > self._largest_graph:
            card = max(card, launching)
        return card + _between(self._sampler, max(sampled, 1), self._limits.max_num_seqs)[0]

    def _attention(self, layer: _Layer, spans: Sequence[tuple[int, int]]) -> float:
        window = layer.window or float("inf")
        read = sum(min(keys, window) if new == 1 else new for new, keys in spans)
        works: list[Work] = [Sweep(0), Sweep(int(read * layer.token_bytes))]  # storing, and reading
        # FlashAttention 3 uses Hopper's instructions, as only cuDNN does among PyTorch's kernels.
        kernel: Any = "cudnn" if self._card.capability[0] in (9, 10) else "flash"
        for new, keys in spans:
            if new > 1:
                shape = layer.heads, layer.key_heads, new, keys, layer.width
                density = min(keys - new / 2, window) / keys
                works.append(Attention(kernel, False, *shape, "bfloat16", density))
        return sum(device_seconds(self._card, work) for work in works)

    def _time_model(self, tokens: int) -> tuple[float, float]:
        return self._time(lambda: self._runner._dummy_run(tokens, **self._run_options), tokens)

    def _time_sampler(self, requests: int) -> tuple[float, float]:
        """Plain sampling, without top-p or penalties."""
        model, config = self._runner.model, self._runner.model_config
        states = torch.empty(requests, config.get_hidden_size(), dtype=config.dtype, device="cuda")
        return self._time(lambda: model.compute_logits(states).float().argmax(-1), requests)

    def _time(self, run: Callable[[], object], tokens: int) -> tuple[float, float]:
        """The seconds on the card, and those that the host would take to launch each kernel."""
        totals = [0.0, 0.0]

        def note(event: Event) -> None:
            tensors = _given_to_own_kernel(event)
            if (task := event.task) and self._caches.isdisjoint(map(_storage, tensors)):
                work = self._products(tensors, tokens) or task.work
                price = self._prices[task._replace(work=work)]
                totals[0] += price.device
                totals[1] += price.host

        with self._gpu.events.watching(note), torch.inference_mode():
            run()
        return totals[0], totals[1]

    def _products(self, tensors: list[torch.Tensor], tokens: int) -> tuple[Work, ...]:
        """A kernel of vLLM's own that takes a weight multiplies by it, however it is called."""
        weights = {t.data_ptr(): t for t in tensors if t.data_ptr() in self._weights}
        is_8_bit = tensors and tensors[0].element_size() == 1
        precision = precision_of(tensors[0].dtype) if is_8_bit else "bfloat16"
        return tuple(
            self._weights[at].work(t.nbytes, tokens, precision) for at, t in weights.items()
        )


def _given_to_own_kernel(event: Event) -> list[torch.Tensor]:
    """The clock knows such a kernel only by its arguments, of which it may use a small part."""
    if isinstance(event, KernelLaunch):
        return [*event.reads, *event.writes]
    if isinstance(event, OperatorCall) and not event.call.operator.is_builtin:
        return event.call.inputs
    return []


def _storage(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _between(time: Callable[[int], tuple[float, float]], size: int, most: int) -> list[float]:
    low = 1 << size.bit_length() - 1
    if size == low:
        return list(time(low))
    high = min(2 * low, most)
    share = (size - low) / (high - low)
    return [a + share * (b - a) for a, b in zip(time(low), time(high), strict=True)]


def _weights_of(model: torch.nn.Module) -> Iterator[tuple[int, _Weight]]:
    """By address. Of a layer's tensors, the largest is the weight, and the others its scales."""
    layer: Any
    for layer in model.modules():
        kinds = {}
        if moe := getattr(layer, "moe_config", None):
            elements = moe.hidden_dim * moe.intermediate_size_per_partition
            elements = elements * moe.num_local_experts // moe.num_experts
            routing = moe.num_experts, moe.experts_per_token
            kinds = {"w13": _Weight(2 * elements, *routing), "w2": _Weight(elements, *routing)}
        elif hasattr(layer, "output_size_per_partition"):
            kinds = {"": _Weight(layer.input_size_per_partition * layer.output_size_per_partition)}
        for prefix, weight in kinds.items():
            own = [
                t for name, t in layer.named_parameters(recurse=False) if name.startswith(prefix)
            ]
            if own:
                yield max(own, key=lambda tensor: tensor.nbytes).data_ptr(), weight


def _layer(layer: Any) -> _Layer:
    item_bytes = 1 if layer.kv_cache_dtype.startswith("fp8") else 2
    if hasattr(layer, "kv_lora_rank"):  # all heads share one latent vector
        width = (layer.qk_nope_head_dim + layer.qk_rope_head_dim + layer.v_head_dim) // 2
        return _Layer(layer.num_heads, layer.num_heads, width, layer.head_size * item_bytes, None)
    token_bytes = 2 * layer.num_kv_heads * layer.head_size * item_bytes
    shape = layer.num_heads, layer.num_kv_heads, layer.head_size
    return _Layer(*shape, token_bytes, layer.sliding_window)
