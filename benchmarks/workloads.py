"""The benchmark's workloads. `python workloads.py NAME` times one and prints the result as JSON.

This file knows nothing of torchkeel. The models have random weights, so nothing is downloaded.
"""

import json
import random
import resource
import statistics
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Step = Callable[[], object]

MIN_STEPS, MIN_SECONDS = 3, 2.0


def inference(model: Any, *batches: torch.Tensor) -> Step:
    model.eval()

    @torch.inference_mode()
    def step() -> None:
        for batch in batches:
            model(batch)

    return step


def training(model: Any, optimizer: torch.optim.Optimizer, **batch: torch.Tensor) -> Step:
    def step() -> None:
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resnet50_inference() -> Step:
    from transformers import ResNetConfig, ResNetModel

    return inference(ResNetModel(ResNetConfig()), torch.randn(16, 3, 224, 224))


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


def gpt2_generation() -> Step:
    from transformers import GPT2Config, GPT2LMHeadModel

    model = GPT2LMHeadModel(GPT2Config()).eval()
    prompt = torch.randint(50_000, (1, 16))
    return lambda: model.generate(prompt, min_new_tokens=16, max_new_tokens=16, pad_token_id=0)


def elementwise_64mib() -> Step:
    x = torch.randn(2**24)
    return lambda: ((x * 2 + 1).relu() - x).abs()


def small_operations(threads: int) -> Step:
    def work() -> None:
        x = torch.randn(16)
        for _ in range(10_000 // threads):
            (x + x) * x

    def step() -> None:
        workers = [threading.Thread(target=work) for _ in range(threads)]
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()

    return step


MODELS: dict[str, Callable[[], Step]] = {
    "resnet50-inference": resnet50_inference,
    "bert-ragged-inference": bert_ragged_inference,
    "gpt2-training": gpt2_training,
    "mobilenetv2-training": mobilenetv2_training,
}
WORKLOADS: dict[str, Callable[[], Step]] = {
    **MODELS,
    "gpt2-generation": gpt2_generation,
    "elementwise-64mib": elementwise_64mib,
    "small-ops-1-thread": lambda: small_operations(1),
    "small-ops-4-threads": lambda: small_operations(4),
}


def measure(step: Step) -> dict[str, float]:
    step()
    faults_before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    times: list[float] = []
    while len(times) < MIN_STEPS or sum(times) < MIN_SECONDS:
        started = time.perf_counter()
        step()
        times.append(time.perf_counter() - started)
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults_before
    # Not ru_maxrss, which starts from the size of the parent.
    peak_kib = Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0]
    return {
        "seconds": statistics.median(times),
        "peak_rss_bytes": int(peak_kib) * 1024,
        "faults_per_step": faults / len(times),
    }


def step_on_request(step: Step) -> None:
    """For lockstep.py: times one step for each line of standard input."""
    step()
    for _ in sys.stdin:
        started = time.perf_counter()
        step()
        print(time.perf_counter() - started, flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    chosen = WORKLOADS[sys.argv[1]]()
    if sys.argv[2:] == ["--on-request"]:
        step_on_request(chosen)
    else:
        print(json.dumps(measure(chosen)))
