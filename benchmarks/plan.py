"""Times a plan of Llama training, beside FakeTensorMode with PyTorch's MemTracker.

The model is transformers' own, with AdamW in bfloat16 and 2,048 tokens a step. The plan runs an
ordinary CUDA script; MemTracker gets that script rewritten for it, on fake CPU tensors.
The targets are 30 s and 1.5 GiB for 7B, and 120 s and 3 GiB for 70B.

70b/N plans examples/train_llama_fsdp.py as one of N ranks, with the targets of 70B.

    python benchmarks/plan.py [7b] [70b] [70b/64] [70b/1024] [--only plan|tracker]
"""

import argparse
import contextlib
import json
import subprocess
import sys
import time
from pathlib import Path

import psutil

GIB = 1 << 30
PLAN = [sys.executable, "-m", "torchkeel", "plan", "--keep-going", "--json", "-"]
SHARDED = Path(__file__).parents[1] / "examples" / "train_llama_fsdp.py"
STEPS = {"plan": 5, "tracker": 1}  # five would take the tracker minutes
MODELS = {
    "7b": {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32},
    "70b": {
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_hidden_layers": 80,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
    },
}


def build(name, device):
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    config = LlamaConfig(**MODELS[name], use_cache=False)
    if device == "cuda":
        model = LlamaForCausalLM(config).to(device, torch.bfloat16)
    else:  # `to` fails on fake parameters
        model = LlamaForCausalLM._from_config(config, dtype=torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)

    def step():
        tokens = torch.randint(config.vocab_size, (1, 2048)).to(device)
        model(input_ids=tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return model, optimizer, step


def train(name):
    *_, step = build(name, "cuda")
    while True:
        step()


def track(name):
    from torch._subclasses import FakeTensorMode
    from torch.distributed._tools.mem_tracker import MemTracker
    from transformers import LlamaForCausalLM  # noqa: F401 (its imports need real tensors)

    with FakeTensorMode():
        model, optimizer, step = build(name, "cpu")
        tracker = MemTracker()
        tracker.track_external(model, optimizer)
        with tracker:
            step()
    peak = max(kinds["Total"] for kinds in tracker.get_tracker_snapshot("peak").values())
    print(json.dumps({"steps": 1, "devices": [{"peak_allocated_bytes": peak}]}))


def commands_for(name):
    if ranks := name.partition("/")[2]:
        return {"plan": [*PLAN, "--device=h100", "--world-size", ranks, SHARDED]}
    return {
        "plan": [*PLAN, "--device=h200", __file__, "--be", "train", name],
        "tracker": [sys.executable, __file__, "--be", "track", name],
    }


def measure(command):
    """The seconds, the most RAM that all its processes held at once, and its JSON."""
    started, most = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        while True:
            try:
                output, _ = process.communicate(timeout=0.05)
                return time.perf_counter() - started, most, json.loads(output)
            except subprocess.TimeoutExpired:
                with contextlib.suppress(psutil.Error):
                    family = [process, *process.children(recursive=True)]
                    most = max(most, sum(each.memory_info().rss for each in family))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=[*MODELS, "70b/64", "70b/1024"])
    parser.add_argument("--only", choices=["plan", "tracker"])
    parser.add_argument("--be", choices=["train", "track"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.be:
        {"train": train, "track": track}[arguments.be](*arguments.models)
        return

    subprocess.run([*PLAN, "--device=h200", "--", "true"], capture_output=True)  # builds the bridge
    print("model     tool     steps  seconds  RAM GiB  allocated GiB  reserved GiB")
    for name in arguments.models:
        for tool, command in commands_for(name).items():
            if arguments.only not in (None, tool):
                continue
            seconds, ram, result = measure(command)
            assert result["steps"] == STEPS[tool], result
            [device] = result["devices"]
            reserved = device.get("peak_reserved_bytes")
            print(
                f"{name:8}  {tool:7}  {STEPS[tool]:5}  {seconds:7.1f}  {ram / GIB:7.2f}  "
                f"{device['peak_allocated_bytes'] / GIB:13.2f}  "
                f"{f'{reserved / GIB:.2f}' if reserved else 'not known':>12}",
                flush=True,
            )


if __name__ == "__main__":
    main()
