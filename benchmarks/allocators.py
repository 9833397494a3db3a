"""Compares torchkeel with stock PyTorch and with preloaded allocators, on time and peak RSS.

Every measurement is a fresh process. The contestants take turns within each round, in an order
that rotates, and each figure is a ratio to stock PyTorch in the same round.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from ctypes.util import find_library
from pathlib import Path
from typing import NamedTuple

from workloads import MODELS, WORKLOADS

WORKLOADS_SCRIPT = str(Path(__file__).with_name("workloads.py"))
RUN = (str(Path(sys.executable).with_name("torchkeel")), "run", "--quiet")
TUNED_JEMALLOC = (
    "oversize_threshold:1,background_thread:true,metadata_thp:auto,"
    "dirty_decay_ms:-1,muzzy_decay_ms:-1"
)

Sample = dict[str, float]
Results = dict[str, dict[str, list[Sample]]]  # by workload and contestant, one sample a round


class Contestant(NamedTuple):
    command: tuple[str, ...] = (sys.executable,)
    environment: tuple[tuple[str, str], ...] = ()
    preload: str | None = None


CONTESTANTS = {
    "stock": Contestant(),
    "torchkeel": Contestant(RUN),
    "stock+THP": Contestant(environment=(("THP_MEM_ALLOC_ENABLE", "1"),)),
    "tcmalloc": Contestant(preload="tcmalloc_minimal"),
    "mimalloc": Contestant(preload="mimalloc"),
    "jemalloc": Contestant(environment=(("MALLOC_CONF", TUNED_JEMALLOC),), preload="jemalloc"),
}


def run_once(contestant: Contestant, workload: str) -> Sample:
    environment = os.environ | dict(contestant.environment)
    if contestant.preload:
        environment["LD_PRELOAD"] = str(find_library(contestant.preload))
    command = [*contestant.command, WORKLOADS_SCRIPT, workload]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode != 0:
        sys.exit(f"{' '.join(command)} failed:\n{result.stderr}")
    return dict(json.loads(result.stdout.splitlines()[-1]))


def run_round(contestants: dict[str, Contestant], workload: str, results: Results) -> None:
    names = list(contestants)
    shift = len(results[workload][names[0]]) % len(names)
    for name in names[shift:] + names[:shift]:
        sample = run_once(contestants[name], workload)
        results[workload][name].append(sample)
        print(f"{workload} on {name}: {sample['seconds']:.4f} s", file=sys.stderr)


def ratios(samples: list[Sample], baseline: list[Sample], key: str) -> list[float]:
    """Speed for "seconds", so that more is better; size for anything else."""
    pairs = zip(samples, baseline, strict=True)
    return [b[key] / s[key] if key == "seconds" else s[key] / b[key] for s, b in pairs]


def print_table(results: Results, names: list[str], key: str, title: str) -> None:
    baseline, *others = names
    print(f"\n{title}, as a ratio to {baseline}: median (least to most)\n")
    print(f"| workload | {' | '.join(names)} |\n|---|{'---:|' * len(names)}")
    medians = defaultdict(list)
    for workload, by_name in results.items():
        own = statistics.median(sample[key] for sample in by_name[baseline])
        cells = [f"{own * 1000:.0f} ms" if key == "seconds" else f"{own / 2**20:.0f} MiB"]
        for name in others:
            spread = ratios(by_name[name], by_name[baseline], key)
            cells.append(f"{statistics.median(spread):.2f} ({min(spread):.2f}-{max(spread):.2f})")
            if workload in MODELS:
                medians[name].append(statistics.median(spread))
        print(f"| {workload} | {' | '.join(cells)} |")
    if medians:
        means = " | ".join(f"**{statistics.geometric_mean(medians[n]):.2f}**" for n in others)
        print(f"| geometric mean of the models | | {means} |")


def added_start_up(rounds: int = 21) -> float:
    """The launcher's cost on an empty program, plus that of installing the heap once torch is in.

    They are timed apart because importing torch varies by more than both together.
    """
    install = (
        "import time, torch; started = time.perf_counter(); import torchkeel; torchkeel.install();"
        "print(time.perf_counter() - started)"
    )

    def seconds(*command: str) -> float:
        started = time.perf_counter()
        subprocess.run(command, check=True)
        return time.perf_counter() - started

    empty = ("-c", "import os; os._exit(0)")
    launches = [seconds(*RUN, *empty) - seconds(sys.executable, *empty) for _ in range(rounds)]
    installs = [float(subprocess.check_output([sys.executable, "-c", install])) for _ in range(5)]
    return statistics.median(launches) + statistics.median(installs)


def available(names: list[str]) -> dict[str, Contestant]:
    chosen = {}
    for name in names:
        contestant = CONTESTANTS[name]
        if contestant.preload and not find_library(contestant.preload):
            print(f"Leaving out {name}: lib{contestant.preload} is not installed.", file=sys.stderr)
        else:
            chosen[name] = contestant
    return chosen


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        default=list(CONTESTANTS),
        help="the first is the baseline",
    )
    arguments = parser.parse_args()

    contestants = available(arguments.contestants)
    results: Results = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for workload in arguments.workloads:
            run_round(contestants, workload, results)
    print_table(results, list(contestants), "seconds", "Speed")
    print_table(results, list(contestants), "peak_rss_bytes", "Peak RSS")
    print(f"\ntorchkeel adds {added_start_up() * 1000:.0f} ms to start-up.")


if __name__ == "__main__":
    main()
