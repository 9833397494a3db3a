"""Times `symmetric_memory.all_reduce` against the installed gloo, on the ranks of this host.

    python benchmarks/all_reduce.py [--ranks 2 4] [--dtype float32] [--seconds 0.1]

Both sum in place, in the same processes, with one thread each as under torchrun. They take turns,
and a figure is the median of five turns of the slowest rank. Exits with 1 unless ordinary tensors
are reduced at least twice as fast as by gloo, as a geometric mean over the sizes.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

import torch
import torch.distributed as dist

from torchkeel import symmetric_memory
from torchkeel.base.sizes import format_size

TARGET = 2.0
SIZES = [4096 * 4**step for step in range(8)]
TURNS = 5


def seconds_per_call(reduce, tensor, calls):
    dist.barrier()
    reduce(tensor)  # the barrier doesn't release all ranks at the same moment
    start = time.perf_counter()
    for _ in range(calls):
        reduce(tensor)
    seconds = torch.tensor((time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()


def measure(size, dtype, budget):
    """The seconds of gloo, of an ordinary tensor and of a symmetric one."""
    count, ranks = size // dtype.itemsize, dist.get_world_size()
    ordinary = torch.empty(count, dtype=dtype)
    runs = []
    for reduce, tensor in [
        (dist.all_reduce, ordinary),
        (symmetric_memory.all_reduce, ordinary),
        (symmetric_memory.all_reduce, symmetric_memory.empty(count, dtype=dtype)),
    ]:
        reduce(tensor.fill_(1))
        assert tensor.eq(ranks).all()
        calls = max(round(budget / seconds_per_call(reduce, tensor.zero_(), 3)), 2)
        runs.append((reduce, tensor, calls))
    turns = [[seconds_per_call(*run) for run in runs] for _ in range(TURNS)]
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def run_rank(rank, ranks, folder, dtype, budget):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=ranks)
    assert symmetric_memory.shares_memory()
    rows = [measure(size, getattr(torch, dtype), budget) for size in SIZES]
    dist.destroy_process_group()
    return rows


def compare(ranks, dtype, budget):
    """Print a table, and return the mean speed-up of ordinary tensors."""
    context = multiprocessing.get_context("fork")
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(ranks, context) as pool:
        jobs = [pool.submit(run_rank, r, ranks, folder, dtype, budget) for r in range(ranks)]
        rows = jobs[0].result()
    print(f"\n{ranks} ranks on {len(os.sched_getaffinity(0))} cores, {dtype}")
    print(f"{'size':>10} {'gloo, us':>10} {'ordinary, us':>20} {'symmetric, us':>20}")
    for size, (gloo, *ours) in zip(SIZES, rows, strict=True):
        cells = [f"{seconds * 1e6:11.0f} {gloo / seconds:7.1f}x" for seconds in ours]
        print(f"{format_size(size):>10} {gloo * 1e6:10.0f}", *cells)
    means = [statistics.geometric_mean(row[0] / row[column] for row in rows) for column in (1, 2)]
    print(f"{'geometric mean':>21}", *(f"{mean:19.1f}x" for mean in means), flush=True)
    return means[0]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--ranks", type=int, nargs="+", default=[2, 4])
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--seconds", type=float, default=0.1, help="the length of a turn")
    arguments = parser.parse_args()
    means = [compare(ranks, arguments.dtype, arguments.seconds) for ranks in arguments.ranks]
    return int(min(means) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
