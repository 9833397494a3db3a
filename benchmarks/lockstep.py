"""Measures differences of a percent or two, which allocators.py loses in a busy machine's noise.

The contestants are alive together and take single steps in turn, so a slow spell hits all alike.
"""

import argparse
import contextlib
import os
import random
import statistics
import subprocess
import sys
import time

from allocators import RUN, WORKLOADS_SCRIPT
from workloads import WORKLOADS

COMMANDS = {
    "stock": (sys.executable,),
    "torchkeel": RUN,
    "limited": (*RUN, "--memory-fraction", "0.9"),
    "recorded": (*RUN, "--record", os.devnull),
}
SETTLE_SECONDS = 0.02  # OpenMP's workers spin for a while after a step


def take_turns(names: list[str], workload: str, seconds: float) -> dict[str, list[float]]:
    with contextlib.ExitStack() as stack:
        processes = {
            name: stack.enter_context(
                subprocess.Popen(
                    [*COMMANDS[name], WORKLOADS_SCRIPT, workload, "--on-request"],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    bufsize=0,
                )
            )
            for name in names
        }

        def step(name: str) -> float:
            process = processes[name]
            assert process.stdin
            assert process.stdout
            time.sleep(SETTLE_SECONDS)
            process.stdin.write(b"\n")
            return float(process.stdout.readline())

        for name in names:
            step(name)  # until all have started, they compete
        times: dict[str, list[float]] = {name: [] for name in names}
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for name in random.sample(names, len(names)):
                times[name].append(step(name))
        return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "contestants", nargs="+", choices=COMMANDS, help="the first is the baseline"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--seconds", type=float, default=60, help="for each workload")
    arguments = parser.parse_args()

    baseline, *others = arguments.contestants
    print(f"Speed, as a ratio to {baseline}: median (quartiles)\n")
    print(f"| workload | turns | {' | '.join(others)} |\n|---|---:|{'---:|' * len(others)}")
    for workload in arguments.workloads:
        times = take_turns(arguments.contestants, workload, arguments.seconds)
        cells = []
        for name in others:
            ratios = [b / own for b, own in zip(times[baseline], times[name], strict=True)]
            low, median, high = statistics.quantiles(ratios, method="inclusive")
            cells.append(f"{median:.3f} ({low:.2f}-{high:.2f})")
        print(f"| {workload} | {len(times[baseline])} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
