"""Runs a workload's model outside PyTorch, in the model's own precision.

Exporting is slow, so it is done once, by a process of its own, into build/exported.
"""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

EXPORTED = Path(__file__).parents[1] / "build" / "exported"


def exported(name: str, export: Callable[[Path], None]) -> Path:
    """The workload's file. With --export, this writes it and ends the process."""
    path = EXPORTED / name
    if "--export" in sys.argv:
        EXPORTED.mkdir(parents=True, exist_ok=True)
        export(unfinished := path.with_suffix(".part"))
        unfinished.replace(path)
        sys.exit()
    if not path.exists():
        subprocess.run([sys.executable, *sys.argv, "--export"], check=True, stdout=sys.stderr)
    return path


def as_onnx(model: Any, batches: Sequence[Tensor]) -> Path:
    class HiddenStates(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, batch: Tensor) -> Tensor:
            return self.model(batch).last_hidden_state

    def export(path: Path) -> None:
        example = max(batches, key=len)
        is_ragged = len({batch.shape for batch in batches}) > 1
        shapes = ({0: "batch", 1: "length"},) if is_ragged else None
        program = torch.onnx.export(HiddenStates().eval(), (example,), dynamic_shapes=shapes)
        path.write_bytes(program.model_proto.SerializeToString())

    return exported(f"{sys.argv[1]}.onnx", export)


def onnxruntime(model: Any, batches: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # Or its threads would spin through the next contestant's turn.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(as_onnx(model, batches), options)
    name = session.get_inputs()[0].name
    return lambda batch: torch.from_numpy(session.run(None, {name: batch.numpy()})[0])


def openvino(model: Any, batches: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
    sys.modules["openvino_telemetry"] = None  # which makes OpenVINO do without it
    import openvino

    settings = {
        "INFERENCE_PRECISION_HINT": "f32",  # by default it takes bfloat16 where there is any
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
    }
    compiled = openvino.Core().compile_model(as_onnx(model, batches), "CPU", settings)
    return lambda batch: torch.from_numpy(compiled(batch.numpy(), share_outputs=True)[0])


def as_gguf(model: Any) -> Path:
    """A Llama of the same shape and precision, with no tokenizer."""

    def export(path: Path) -> None:
        import gguf

        config, writer = model.config, gguf.GGUFWriter(path, "llama")
        writer.add_vocab_size(config.vocab_size)
        writer.add_context_length(config.max_position_embeddings)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        writer.add_tokenizer_model("none")
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
        kind = gguf.GGMLQuantizationType["BF16" if model.dtype == torch.bfloat16 else "F16"]
        for name, weight in model.named_parameters():
            own_name = names.get_name(name, try_suffixes=[".weight"])
            if weight.dim() == 1:
                writer.add_tensor(own_name, weight.detach().float().numpy())
            else:
                writer.add_tensor(own_name, weight.view(torch.uint8).numpy(), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    return exported(f"{model.dtype}.gguf", export)


def llama_cpp(model: Any, prompts: Tensor, new_tokens: int) -> Callable[[], float]:
    """A step that returns the seconds that llama.cpp's own benchmark counts, without loading."""
    sequences, length = prompts.shape
    command = [
        *("llama-batched-bench", "--model", as_gguf(model), "--output-format", "jsonl"),
        *("--threads", torch.get_num_threads(), "--ctx-size", 256 * sequences),
        # PyTorch's first new token comes from the pass over the prompt.
        *("-npl", sequences, "-npp", length, "-ntg", new_tokens - 1),
    ]

    def step() -> float:
        printed = subprocess.check_output(list(map(str, command)), stderr=subprocess.STDOUT)
        [line] = [line for line in printed.splitlines() if line.startswith(b"{")]
        return float(json.loads(line)["t"])

    return step


RUNTIMES = {"--onnxruntime": onnxruntime, "--openvino": openvino}
