"""Times a plan of Llama training, beside FakeTensorMode with PyTorch's MemTracker.

The model is transformers' own, with AdamW in bfloat16 and 2,048 tokens a step. The plan runs an
ordinary CUDA script; MemTracker gets that script rewritten for it, on fake CPU tensors.
The targets are 30 s and 1.5 GiB for 7B, and 120 s and 3 GiB for 70B.

70b/N plans examples/train_llama_fsdp.py as one of N ranks, with the targets of 70B.

With --against, it instead plans a LoRA of Llama 3 8B under Trainer, here and with the torchkeel of
another Python. Against b203b2b, a steady step must take a quarter of the CPU time, and the search
for the largest batch a third of the time, each in no more RAM.

    python benchmarks/plan.py [7b] [70b] [70b/64] [70b/1024] [--only plan|tracker]
    python benchmarks/plan.py --against OTHER/bin/python [--only step|search]
"""

import argparse
import contextlib
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

GIB = 1 << 30
PLAN = [sys.executable, "-m", "torchkeel", "plan", "--keep-going", "--steps=5", "--json", "-"]
SHARDED = Path(__file__).parents[1] / "examples" / "train_llama_fsdp.py"
STEPS = {"plan": 5, "tracker": 1}  # five would take the tracker minutes
LORA = Path(__file__).with_name("lora_8b.py")
LORA_STEPS = 6
SPEEDUPS = {"step": 4, "search": 3}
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
    """The seconds, the most RAM that all its processes held at once, its JSON and its log."""
    started, most = time.perf_counter(), 0
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with tempfile.TemporaryDirectory() as folder, psutil.Popen(command, cwd=folder, **pipes) as job:
        while True:
            try:
                output, log = job.communicate(timeout=0.1)
                return time.perf_counter() - started, most, json.loads(output), log
            except subprocess.TimeoutExpired:
                with contextlib.suppress(psutil.Error):
                    # A page that forks share counts once.
                    family = [job, *job.children(recursive=True)]
                    most = max(most, sum(each.memory_full_info().pss for each in family))


def time_lora(python, task):
    """The seconds, the RAM, and the answer, which must not depend on who gives it."""
    plan = [python, "-m", "torchkeel", "plan", "--device=h100", "--json", "-"]
    subprocess.run([*plan, "--", "true"], capture_output=True)  # builds the bridge
    if task == "search":
        seconds, ram, result, _ = measure([*plan, "--largest", "batch", LORA, "{batch}"])
        return seconds, ram, [row["largest"] for row in result["rows"]]
    _, ram, result, log = measure([*plan, f"--steps={LORA_STEPS}", LORA, "2"])
    steps = [float(each) for each in re.findall(r"step took ([\d.]+) s", log)]
    return statistics.median(steps[2:]), ram, result["devices"][0]["peak_reserved_bytes"]


def compare(other, only):
    print("task    seconds  against  speed-up  target  RAM GiB  against  same answer")
    for task, target in SPEEDUPS.items():
        if only in (None, task):
            their_seconds, their_ram, their_answer = time_lora(other, task)
            seconds, ram, answer = time_lora(sys.executable, task)
            print(
                f"{task:6}  {seconds:7.2f}  {their_seconds:7.2f}  {their_seconds / seconds:8.1f}  "
                f"{target:6}  {ram / GIB:7.2f}  {their_ram / GIB:7.2f}  {answer == their_answer}",
                flush=True,
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=[*MODELS, "70b/64", "70b/1024"])
    parser.add_argument("--only", choices=["plan", "tracker", *SPEEDUPS])
    parser.add_argument("--against", metavar="PYTHON", type=lambda path: Path(path).absolute())
    parser.add_argument("--be", choices=["train", "track"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.be:
        {"train": train, "track": track}[arguments.be](*arguments.models)
        return
    if arguments.against:
        compare(arguments.against, arguments.only)
        return

    subprocess.run([*PLAN, "--device=h200", "--", "true"], capture_output=True)  # builds the bridge
    print("model     tool     steps  seconds  RAM GiB  allocated GiB  reserved GiB")
    for name in arguments.models:
        for tool, command in commands_for(name).items():
            if arguments.only not in (None, tool):
                continue
            seconds, ram, result, _ = measure(command)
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
