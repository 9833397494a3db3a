"""The rates of a language model's products on PyTorch's kernels and on the fast ones, in turn.

The weights are far larger than the caches, as in generation.
"""

import statistics
import time
from collections.abc import Callable

import torch

import torchkeel

LAYERS, WIDTH, HIDDEN, ROUNDS = 24, 896, 4864, 5
CASES = [(torch.bfloat16, rows) for rows in (1, 4, 16)]
CASES += [(torch.float16, 1), (torch.float16, 128), (torch.float32, 128)]


def seconds(call: Callable[[], object], fast: bool) -> float:
    torchkeel.install(fast=fast)
    started = time.perf_counter()
    call()
    return time.perf_counter() - started


def row(dtype: torch.dtype, rows: int) -> list[str]:
    weight, x = torch.randn(HIDDEN, WIDTH).to(dtype), torch.randn(rows, WIDTH).to(dtype)
    weights = [weight.clone() for _ in range(LAYERS)]

    def layers() -> None:
        for each in weights:
            torch.nn.functional.linear(x, each)

    rounds = [[seconds(layers, fast) for fast in (False, True)] for _ in range(ROUNDS)]
    times = [statistics.median(each) for each in zip(*rounds, strict=True)]
    amounts = weight.nbytes, 2 * rows * weight.numel()
    return [f"{LAYERS * amount / each / 1e9:.0f}" for amount in amounts for each in times]


def main() -> None:
    data = torch.ones(1 << 27)
    fastest = min(seconds(data.sum, False) for _ in range(ROUNDS))
    print(f"A plain sum reads {data.nbytes / fastest / 1e9:.0f} GB/s.\n")
    print("| Type | Rows | GB/s: PyTorch | `--fast` | GFLOPS: PyTorch | `--fast` |")
    print("|---|--:|--:|--:|--:|--:|")
    for dtype, rows in CASES:
        cells = str(dtype).removeprefix("torch."), str(rows), *row(dtype, rows)
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
