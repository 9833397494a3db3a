"""The changes to a server's options that may let it start."""

from collections.abc import Iterator
from typing import Any

from torchkeel.adapters.remedies import source
from torchkeel.adapters.remedies.changes import Change, Code, Effect
from torchkeel.adapters.remedies.edits import Arguments, Flags
from torchkeel.serving.result import Server

_MOST_SHARE = 0.95  # beyond which the graphs and the sampler often find no room
_FEWER_REQUESTS = 64
_LENGTH_STEP = 1024


def offers(config: Any, server: Server, *, is_a_command: bool) -> Iterator[Change]:
    """Call this while the program's call of `LLM` is still running."""
    call = None if is_a_command else source.written_call("vllm.entrypoints.llm:LLM.__init__", "LLM")
    if not (call or is_a_command):
        return
    for code, effect, summary, name, value in _options(config, server):
        edit = (
            Arguments(call.site, call.callee, ((name, repr(value)),))
            if call
            else Flags((f"--{name.replace('_', '-')}", str(value)))
        )
        yield Change(code, summary, effect, (edit,))


def _options(config: Any, server: Server) -> Iterator[tuple[Code, Effect, str, str, object]]:
    model, cache = config.model_config, config.cache_config
    share = cache.gpu_memory_utilization or 1
    if (server.refusal or "").startswith("Free memory"):  # it asks for more than the context leaves
        yield Code.MEMORY_SHARE, Effect.NONE, "90% of the card", "gpu_memory_utilization", 0.9
        return
    if server.kv_cache_bytes is not None:  # so the weights fit, and the cache is too small
        if share < _MOST_SHARE:
            summary = f"{_MOST_SHARE:.0%} of the card"
            yield Code.MEMORY_SHARE, Effect.NONE, summary, "gpu_memory_utilization", _MOST_SHARE
        if server.kv_cache_bytes and not cache.cache_dtype.startswith("fp8"):
            yield Code.CACHE_8BIT, Effect.RESULTS, "an FP8 cache", "kv_cache_dtype", "fp8"
        if length := _safe_length(server):
            summary = f"a length of {length:,}"
            yield Code.SHORTER_INPUT, Effect.RESULTS, summary, "max_model_len", length
    elif server.weights_bytes and server.max_requests > _FEWER_REQUESTS:
        summary = f"{_FEWER_REQUESTS} requests at once"
        yield Code.SMALLER_BATCH, Effect.NONE, summary, "max_num_seqs", _FEWER_REQUESTS
    if not model.quantization:
        yield Code.QUANTIZE, Effect.RESULTS, "FP8 weights", "quantization", "fp8"
    heads = model.hf_text_config.num_attention_heads
    for cards in (2, 4, 8):
        if cards > config.parallel_config.tensor_parallel_size and heads % cards == 0:
            yield Code.SHARD, Effect.ROUNDING, f"{cards} cards", "tensor_parallel_size", cards


def _safe_length(server: Server) -> int:
    """One that leaves room for the error of the allowances."""
    if not server.kv_cache_bytes:
        return 0
    longest = (server.longest_length or 0) if server.refusal else server.max_length
    share = max(1 - 2 * server.doubt_bytes / server.kv_cache_bytes, 0)
    return int(longest * share) // _LENGTH_STEP * _LENGTH_STEP
