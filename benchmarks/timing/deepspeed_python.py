"""Measures the Python that DeepSpeed's ZeRO-3 adds to a step, for adapters/deepspeed.py.

    python benchmarks/timing/deepspeed_python.py

It needs no GPU. The models are too small for their arithmetic to matter, and the collectives do
nothing, so what remains is the host's work. A real card adds the calls on its streams and events.
"""

import itertools
import os
import time

import numpy as np
import torch
from torch import nn
from torch.testing._internal.distributed.fake_pg import FakeStore

WIDTH, LAYERS, ROUNDS = 8, 40, 12


class Layer(nn.Module):
    def __init__(self, parameters):
        super().__init__()
        for number in range(parameters):
            self.register_parameter(f"offset{number}", nn.Parameter(torch.zeros(WIDTH)))

    def forward(self, x):
        return sum(self.parameters(), x + 1)


def build(parameters, is_trained):
    layers = (Layer(parameters).requires_grad_(is_trained) for _ in range(LAYERS))
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), *layers)


def steps(*case):
    """A step with ZeRO-3, and the same one without."""
    import deepspeed

    deepspeed.ops.__compatible_ops__.clear()  # or it would compile its own collectives
    model, plain, x = build(*case), build(*case), torch.ones(1, WIDTH)
    zero = {"stage": 3, "reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0}
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.Adam(each for each in model.parameters() if each.requires_grad),
        config={"train_micro_batch_size_per_gpu": 1, "zero_optimization": zero},
    )

    def sharded():
        engine.backward(engine(x).sum())
        engine.step()

    def unsharded():
        plain(x).sum().backward()
        plain.zero_grad()

    return sharded, unsharded


def cpu_microseconds(step):
    start = time.thread_time()
    step()
    return 1e6 * (time.thread_time() - start)


def main():
    os.environ.update(DS_ACCELERATOR="cpu", RANK="0", LOCAL_RANK="0", WORLD_SIZE="4")
    torch.set_num_threads(1)
    torch.distributed.init_process_group("fake", rank=0, world_size=4, store=FakeStore())
    cases = [(0, False), *itertools.product((1, 2), (False, True))]
    pairs = [steps(*case) for case in cases]
    rounds = [[list(map(cpu_microseconds, pair)) for pair in pairs] for _ in range(ROUNDS)]
    sharded, unsharded = np.min(rounds, axis=0).T  # other programs can only add time
    added = (sharded - unsharded) / LAYERS
    # Each module is visited in the forward pass and in the backward pass.
    counts = [(2, 2 * count, count * is_trained) for count, is_trained in cases]
    fitted = np.linalg.lstsq(counts, added, rcond=None)[0]
    for name, value in zip(("visit", "visited parameter", "gradient"), fitted, strict=True):
        print(f"{name}: {value:.0f} µs")
    print("for a layer, measured:", added.round(), "fitted:", (counts @ fitted).round())


if __name__ == "__main__":
    main()
