"""The benchmark's workloads. Their models have random weights, so nothing is downloaded.

`python workloads.py NAME` takes a step for each line of its input, and prints its figures as JSON.
With `--compile`, the model goes through torch.compile. `--onnxruntime`, `--openvino` and
`--llama.cpp` run it in one of those.
"""

import hashlib
import json
import random
import resource
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

import runtimes
from networks import GraphNetwork, Recommender, Tagger, UNet

# It returns its result or its loss. A step in another process returns its own count of seconds.
Step = Callable[[], torch.Tensor | float]

SAMPLED_VALUES = 256


def prepared(model: Any) -> Any:
    return torch.compile(model) if "--compile" in sys.argv else model


def inference(model: Any, *batches: torch.Tensor) -> Step:
    model = prepared(model.eval())
    run = torch.inference_mode()(lambda batch: model(batch).last_hidden_state)
    for option in runtimes.RUNTIMES.keys() & sys.argv:
        run = runtimes.RUNTIMES[option](model, batches)

    def step() -> torch.Tensor:
        for batch in batches[:-1]:
            run(batch)
        return run(batches[-1])

    return step


def training(model: Any, optimizer: torch.optim.Optimizer, **batch: torch.Tensor) -> Step:
    model = prepared(model)
    return lambda: update(optimizer, model(**batch).loss)


def update(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> torch.Tensor:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.detach()


def resnet50_inference() -> Step:
    from transformers import ResNetConfig, ResNetModel

    return inference(ResNetModel(ResNetConfig()), torch.randn(16, 3, 224, 224))


def mobilenetv2_inference() -> Step:
    from transformers import MobileNetV2Config, MobileNetV2Model

    # With its own small weights and no training, the activations would vanish.
    config = MobileNetV2Config(initializer_range=0.1)
    return inference(MobileNetV2Model(config), torch.randn(16, 3, 224, 224))


def bert_ragged_inference() -> Step:
    from transformers import BertConfig, BertModel

    draw = random.Random(0)
    shapes = [(draw.randint(1, 8), draw.randint(16, 256)) for _ in range(3)]
    return inference(BertModel(BertConfig()), *(torch.randint(30_000, shape) for shape in shapes))


def gpt2_training() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config(n_layer=4, n_embd=256, n_head=4))
    tokens = torch.randint(50_000, (4, 256))
    return training(model, torch.optim.AdamW(model.parameters()), input_ids=tokens, labels=tokens)


def mobilenetv2_training() -> Step:
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    images, labels = torch.randn(16, 3, 224, 224), torch.randint(10, (16,))
    return training(model, optimizer, pixel_values=images, labels=labels)


def vit_inference() -> Step:
    from transformers import ViTConfig, ViTModel

    small = ViTConfig(hidden_size=384, num_attention_heads=6, intermediate_size=1536)
    return inference(ViTModel(small), torch.randn(8, 3, 224, 224))


def llama_training() -> Step:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 512, "intermediate_size": 1408, "num_attention_heads": 8}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=8192, num_hidden_layers=4, **sizes))
    tokens = torch.randint(8192, (2, 512))
    return training(model, torch.optim.AdamW(model.parameters()), input_ids=tokens, labels=tokens)


def regression(model: nn.Module, *inputs: torch.Tensor) -> Step:
    optimizer, model = torch.optim.Adam(model.parameters()), prepared(model)
    return lambda: update(optimizer, model(*inputs).square().mean())


def unet_training() -> Step:
    return regression(UNet(channels=16, depth=3), torch.randn(4, 16, 192, 192))


def lstm_training() -> Step:
    return regression(Tagger(vocabulary=10_000, width=384), torch.randint(10_000, (64, 32)))


def recommender_training() -> Step:
    model = Recommender(tables=16, rows=20_000, width=32)
    return regression(model, torch.randint(20_000, (16, 4096, 8)))


def graph_training() -> Step:
    model = GraphNetwork(width=64, layers=3)
    return regression(model, torch.randn(20_000, 64), *torch.randint(20_000, (2, 120_000)))


def gpt2_generation() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).eval()
    prompt = torch.randint(50_000, (1, 16))
    return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)


def llama_generation(dtype: torch.dtype, sequences: int, length: int = 16) -> Step:
    """A model of half a billion weights continues each prompt by 16 tokens."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 896, "intermediate_size": 4864, "num_hidden_layers": 24}
    heads = {"num_attention_heads": 14, "num_key_value_heads": 2}
    config = LlamaConfig(vocab_size=151_936, tie_word_embeddings=True, **sizes, **heads)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    fill_quickly(model)
    prompts = torch.randint(3, 150_000, (sequences, length))
    if "--llama.cpp" in sys.argv:
        return runtimes.llama_cpp(model, prompts, 16)
    return lambda: model.generate(prompts, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)


def fill_quickly(model: Any) -> None:
    """Drawing every weight would take far longer than the steps, so they repeat a sample."""
    model.to_empty(device="cpu").tie_weights()
    sample = torch.randn(1_000_003) / 50
    for weight in model.parameters():
        for part in weight.detach().view(-1).split(len(sample)):
            part.copy_(sample[: len(part)] if weight.dim() > 1 else torch.ones(()))
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)


def elementwise_64mib() -> Step:
    x = torch.randn(2**24)
    return lambda: ((x * 2 + 1).relu() - x).abs()


def small_operations(threads: int) -> Step:
    def work() -> None:
        x = torch.randn(16)
        for _ in range(10_000 // threads):
            (x + x) * x

    def step() -> torch.Tensor:
        workers = [threading.Thread(target=work) for _ in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
        return torch.zeros(())

    return step


MODELS: dict[str, Callable[[], Step]] = {
    "resnet50-inference": resnet50_inference,
    "bert-ragged-inference": bert_ragged_inference,
    "gpt2-training": gpt2_training,
    "mobilenetv2-training": mobilenetv2_training,
    "vit-inference": vit_inference,
    "llama-training": llama_training,
    "unet-training": unet_training,
    "lstm-training": lstm_training,
    "recommender-training": recommender_training,
    "graph-training": graph_training,
}
WORKLOADS: dict[str, Callable[[], Step]] = {
    **MODELS,
    "mobilenetv2-inference": mobilenetv2_inference,
    "gpt2-generation": gpt2_generation,
    "bfloat16-generation-1": lambda: llama_generation(torch.bfloat16, 1),
    "bfloat16-generation-4": lambda: llama_generation(torch.bfloat16, 4),
    "bfloat16-generation-16": lambda: llama_generation(torch.bfloat16, 16),
    "float16-generation-1": lambda: llama_generation(torch.float16, 1, length=128),
    "elementwise-64mib": elementwise_64mib,
    "small-ops-1-thread": lambda: small_operations(1),
    "small-ops-4-threads": lambda: small_operations(4),
}


def measure(step: Step) -> dict[str, Any]:
    faults_before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    started = time.perf_counter()
    result = step()
    seconds = time.perf_counter() - started
    if isinstance(result, float):
        return {"seconds": result}
    # Not ru_maxrss, which starts from the size of the parent.
    peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    figures = {
        "seconds": seconds,
        "faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults_before,
        "peak_rss_bytes": int(peak_kib) * 1024,
        "digest": hashlib.sha256(result.contiguous().numpy()).hexdigest(),
        "sample": result.flatten()[:: max(result.numel() // SAMPLED_VALUES, 1)].tolist(),
    }
    if hasattr(torch.cpu, "max_memory_reserved"):
        figures["peak_allocated_bytes"] = torch.cpu.max_memory_allocated()
        figures["peak_reserved_bytes"] = torch.cpu.max_memory_reserved()
    return figures


if __name__ == "__main__":
    torch.manual_seed(0)
    chosen = WORKLOADS[sys.argv[1]]()
    print("ready", flush=True)
    for _ in sys.stdin:
        print(json.dumps(measure(chosen)), flush=True)
