"""Compares plans of compiled and Triton code with figures that others published from real GPUs.

    python benchmarks/compiled_accuracy.py nanogpt LOG...
    python benchmarks/compiled_accuracy.py liger CSV

A LOG is one of github.com/KellerJordan/modded-nanogpt's records/track_1_short/*/*.txt. It begins
with its program, which this script runs, so give it only logs that you trust. The CSV is
github.com/linkedin/Liger-Kernel's benchmark/data/all_benchmark_data.csv. Only the rows that the
installed release of liger-kernel wrote are compared: 0.4.2 for the fused linear cross-entropy, and
0.2.1 for the others. The former imports with transformers 4.46.
"""

import argparse
import csv
import gc
import json
import re
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

from torchkeel import virtual_gpu

MIB = 1 << 20
NANOGPT_PEAKS = re.compile(r"^peak memory allocated: (\d+) MiB reserved: (\d+) MiB", re.MULTILINE)
NANOGPT_STEP = re.compile(r"step_avg:([\d.]+)ms")
NANOGPT_STEPS = 12  # after its warm-up, and between two validations
SHARD_MAGIC, SHARD_TOKENS, END_OF_TEXT = 20240520, 30_000_000, 50256


def compare(predicted, measured):
    return f"{predicted:,.0f} against {measured:,.0f} MiB ({predicted / measured - 1:+.1%})"


def write_shards(folder):
    """Token files in the program's format, with a document every 800 tokens."""
    import numpy as np

    header = np.zeros(256, np.int32)
    header[:3] = SHARD_MAGIC, 1, SHARD_TOKENS
    tokens = np.random.default_rng(0).integers(END_OF_TEXT, size=SHARD_TOKENS, dtype=np.uint16)
    tokens[::800] = END_OF_TEXT
    folder.mkdir(parents=True)
    first = folder / "fineweb_val_000000.bin"
    first.write_bytes(header.tobytes() + tokens.tobytes())
    for number in (1, 2):
        (folder / f"fineweb_train_{number:06}.bin").symlink_to(first)


def nanogpt(log):
    text = log.read_text()
    allocated, reserved = map(int, NANOGPT_PEAKS.search(text).groups())
    program = text.partition("\n" + "=" * 100)[0]
    program = re.sub(r"(num_iterations\b.*?= )\d+", rf"\g<1>{NANOGPT_STEPS}", program, count=1)
    program = program.replace('"nvidia-smi"', '"true"')  # its output is only logged
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "job")
        write_shards(folder / "data" / "fineweb10B")
        (folder / "logs" / "final").mkdir(parents=True)  # some expect it
        (folder / "train.py").write_text(program)
        output = Path(scratch, "plan.json")
        options = ["--device", "h100", "--world-size", "8", "--steps", "all", "--json", output]
        command = [sys.executable, "-m", "torchkeel", "plan", *options, "train.py"]
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if result.returncode:
            print(f"{log}: no prediction\n{result.stderr[-8000:]}")
            return
        device = json.loads(output.read_text())["devices"][0]
    print(f"{log}: allocated", compare(device["peak_allocated_bytes"] / MIB, allocated), end=", ")
    print("reserved", compare(device["peak_reserved_bytes"] / MIB, reserved), end=", ")
    ours, theirs = 1000 * device["step_seconds"], float(NANOGPT_STEP.findall(text)[-1])
    print(f"a step {ours:.0f} against {theirs:.0f} ms ({ours / theirs - 1:+.0%})", flush=True)


def liger_step(kernel, size, config):
    """A forward and backward pass through one of Liger's layers, as its benchmark sets it up."""
    import torch
    from liger_kernel import transformers as liger

    def random(*shape, dtype=torch.float32):
        return torch.randn(*shape, dtype=dtype, device="cuda", requires_grad=True)

    dtype = getattr(torch, config.get("dtype", "float32").removeprefix("torch."))
    if kernel == "cross_entropy":
        logits = random(config["B"] * config["T"], size)
        labels = torch.randint(size, (len(logits),), device="cuda")
        return lambda: liger.LigerCrossEntropyLoss()(logits, labels).backward()
    if kernel == "fused_linear_cross_entropy":
        # The script builds PyTorch's head beside Liger's, whichever of them it measures.
        heads = [random(config["V"], config["H"], dtype=dtype) for _ in range(2)]
        hidden = random(size, config["H"], dtype=dtype)
        labels = torch.randint(config["V"], (size,), device="cuda")
        loss = liger.LigerFusedLinearCrossEntropyLoss()
        return lambda: loss(heads[1], hidden, labels).backward()
    if kernel in ("swiglu", "geglu"):
        make = liger.LigerSwiGLUMLP if kernel == "swiglu" else liger.LigerGEGLUMLP
        layer = make(argparse.Namespace(**config)).to("cuda", dtype)
        x = random(config.get("B") or config["bsz"], size, config["hidden_size"], dtype=dtype)

        def step():
            y = layer(x)
            y.backward(torch.randn_like(y), retain_graph=True)

        return step
    if kernel == "layer_norm":
        layer, x = liger.LigerLayerNorm(size).cuda(), random(config["M"], size, dtype=dtype)
        gradient = torch.randn_like(x)
        return lambda: layer(x).backward(gradient, retain_graph=True)
    return None


def liger(table):
    virtual_gpu.activate("a100-80gb", compute_values=False)
    import torch

    wanted = ("liger", "full", "memory", version("liger-kernel"))
    columns = ("kernel_provider", "kernel_operation_mode", "metric_name", "liger_version")
    with table.open(newline="") as file:
        rows = [row for row in csv.DictReader(file) if tuple(map(row.get, columns)) == wanted]
    if not rows:
        sys.exit(f"{table} has no rows of liger-kernel {wanted[-1]}; install a release that it has")
    for row in rows:
        kernel, size = row["kernel_name"], int(row["x_value"])
        step = liger_step(kernel, size, json.loads(row["extra_benchmark_config_str"]))
        if step is None:
            continue
        step()  # the table has the median of ten steps, in which gradients exist already
        torch.cuda.reset_peak_memory_stats()
        step()
        predicted = torch.cuda.max_memory_allocated() / MIB
        print(f"{kernel} {size}: allocated", compare(predicted, float(row["y_value_50"])))
        del step
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()  # each layer was measured in a process of its own


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", choices=["nanogpt", "liger"])
    parser.add_argument("files", nargs="+", type=Path)
    arguments = parser.parse_args()
    for file in arguments.files:
        {"nanogpt": nanogpt, "liger": liger}[arguments.source](file)


if __name__ == "__main__":
    main()
