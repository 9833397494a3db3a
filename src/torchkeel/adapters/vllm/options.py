"""Changes an engine's options so that one process can stand for it, or refuses them."""

import os
from pathlib import Path
from typing import Any

from torchkeel.virtual_gpu import VirtualGpu

_TOKENIZER_FILES = ("tokenizer*", "vocab*", "tekken.json", "*.model", "*.tiktoken")
_FORMATS_THAT_SHAPE_WEIGHTS = ("bitsandbytes", "gguf")
_CAPTURED_SIZES = 4
_UNMODELLED = {
    "pipeline_parallel_size": "its stages need different amounts. Try tensor parallelism",
    "data_parallel_size": "plan one replica without it, and give that its share of the requests",
    "prefill_context_parallel_size": "it is not modelled. Plan without it",
}


def before_config(gpu: VirtualGpu, options: Any) -> None:
    for name, reason in _UNMODELLED.items():
        if getattr(options, name) > 1:
            raise gpu.findings.refuse(f"vLLM's --{name.replace('_', '-')}", reason)
    if options.kv_transfer_config or options.ec_transfer_config or options.enable_sleep_mode:
        reason = "they are not modelled. Plan without them"
        raise gpu.findings.refuse("vLLM's cache connectors and sleep mode", reason)
    _refuse_formats(gpu, options.load_format)
    options.load_format, options.model_loader_extra_config = "dummy", {}
    folder = Path(options.tokenizer or options.model)
    if folder.is_dir() and not any(any(folder.glob(each)) for each in _TOKENIZER_FILES):
        options.skip_tokenizer_init = True
    options.kv_events_config = options.otlp_traces_endpoint = None  # which would open sockets
    if options.distributed_executor_backend != "external_launcher":
        options.distributed_executor_backend = "uni"
    options.nnodes = 1
    if options.tensor_parallel_size > 1:
        options.distributed_executor_backend = "external_launcher"  # which starts only one rank
        options.disable_custom_all_reduce = True
        options.compilation_config.pass_config.fuse_allreduce_rms = False
        os.environ.setdefault("RANK", "0")
        os.environ.setdefault("LOCAL_RANK", "0")


def after_config(gpu: VirtualGpu, config: Any) -> None:
    model, note = config.model_config, gpu.findings.note
    _refuse_formats(gpu, model.quantization)
    if model.is_moe and not model.quantization and config.kernel_config.moe_backend == "auto":
        config.kernel_config.moe_backend = "triton"  # FlashInfer's would have to be downloaded
        if (gpu.profile.compute_capability or ()) >= (9, 0):
            text = (
                "The experts were planned with Triton's kernels. On this card vLLM may choose "
                "FlashInfer's, whose speed and scratch memory differ."
            )
            note("server_experts", text)
    quantization = getattr(model.hf_config, "quantization_config", None)
    unchecked = {
        "a vision or audio encoder": model.is_multimodal_model,
        "state-space layers": model.is_hybrid or model.is_attention_free,
        "speculative decoding": config.speculative_config,
        "FP8 weights in blocks": "weight_block_size" in str(quantization),
        "LoRA adapters": config.lora_config,
        "expert parallelism": config.parallel_config.enable_expert_parallel,
    }
    if names := [name for name, is_used in unchecked.items() if is_used]:
        text = f"No plan of a server with {' or '.join(names)} has been compared with a real one."
        note("server_unchecked", text)


def capture_fewer_graphs(config: Any) -> float:
    """The largest graph sizes the pool that all share. Returns how many each now stands for."""
    split = ("prefill_cudagraph_capture_token_sizes", "decode_cudagraph_capture_request_sizes")
    compilation, every = config.compilation_config, "cudagraph_capture_sizes"
    names = split if hasattr(compilation, split[0]) else (every,)
    before, after = 0, list[int]()
    for name in () if config.speculative_config else names:  # whose sizes depend on each other
        if sizes := getattr(compilation, name):
            kept = sorted(sizes[:: -max(len(sizes) // _CAPTURED_SIZES, 1)][:_CAPTURED_SIZES])
            setattr(compilation, name, kept)
            before, after = before + len(sizes), after + kept
    if not after:
        return 1
    setattr(compilation, every, sorted(set(after)))
    return before / len(after)


def _refuse_formats(gpu: VirtualGpu, name: str | None) -> None:
    if name in _FORMATS_THAT_SHAPE_WEIGHTS:
        reason = "their sizes are only in the checkpoint. Plan an FP8, AWQ or GPTQ model"
        raise gpu.findings.refuse(f"vLLM with {name} weights", reason)
