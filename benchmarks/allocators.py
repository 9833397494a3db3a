"""Compares torchkeel with stock PyTorch, preloaded allocators, torch.compile and other runtimes.

The contestants are alive together and take single steps in turn, in a random order, so that a slow
spell of the machine hits all alike. Each round starts fresh processes.
"""

import argparse
import contextlib
import ctypes
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from contestants import CONTESTANTS, HERE, PEERS, RUN, RUNTIMES, installed
from torchkeel.base.files import write_json
from workloads import MODELS, WORKLOADS

MIN_TURNS = 3
SETTLE_SECONDS = 0.02  # OpenMP's workers spin for a while after a step
PR_SET_THP_DISABLE = 41

Step = dict[str, Any]  # as workloads.py prints it
Steps = dict[str, list[Step]]  # by contestant, one for each turn
Results = dict[str, Steps]  # by workload


class Runner(subprocess.Popen[bytes]):
    def __init__(self, name: str, workload: str) -> None:
        contestant = CONTESTANTS[name]
        command = [*contestant.command, str(HERE / "workloads.py"), workload, *contestant.options]
        pipe = subprocess.PIPE
        super().__init__(command, env=contestant.environment(), stdin=pipe, stdout=pipe, bufsize=0)

    def answer(self) -> bytes:
        assert self.stdout
        return self.stdout.readline() or sys.exit(f"{self.args} failed")

    def step(self) -> Step:
        assert self.stdin
        time.sleep(SETTLE_SECONDS)
        self.stdin.write(b"\n")
        return dict(json.loads(self.answer()))


def take_turns(names: list[str], workload: str, seconds: float, steps: Steps) -> None:
    names = [name for name in names if CONTESTANTS[name].serves in workload]
    with contextlib.ExitStack() as stack:
        # Each round compiles from nothing.
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = stack.enter_context(tempfile.TemporaryDirectory())
        runners = {name: stack.enter_context(Runner(name, workload)) for name in names}
        for runner in runners.values():
            runner.answer()  # it has built its model
        first = {name: runner.step()["seconds"] for name, runner in runners.items()}
        turns, deadline = 0, time.monotonic() + seconds
        while turns < MIN_TURNS or time.monotonic() < deadline:
            for name in random.sample(names, len(names)):
                steps[name].append(runners[name].step() | {"first_seconds": first[name]})
            turns += 1
    print(f"{workload}: {turns} turns", file=sys.stderr)


def speeds(steps: Steps, name: str, baseline: str) -> list[float]:
    pairs = zip(steps[name], steps[baseline], strict=True)
    return [theirs["seconds"] / own["seconds"] for own, theirs in pairs]


def speed(steps: Steps, name: str, baseline: str) -> float:
    return statistics.median(speeds(steps, name, baseline))


def size(steps: Steps, name: str, baseline: str) -> float:
    return median(steps[name], "peak_rss_bytes") / median(steps[baseline], "peak_rss_bytes")


def median(steps: list[Step], key: str) -> float:
    return statistics.median(step[key] for step in steps)


def over_models(
    results: Results, ratio: Callable[[Steps, str, str], float], name: str, baseline: str
) -> float:
    chosen = [steps for workload, steps in results.items() if workload in MODELS]
    return statistics.geometric_mean(ratio(steps, name, baseline) for steps in chosen)


def print_rows(title: str, header: list[str], rows: list[list[str]]) -> None:
    print(f"\n{title}\n\n| workload | {' | '.join(header)} |\n|---|{'---:|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(row)} |")


def mean_rows(
    results: Results, ratio: Callable[[Steps, str, str], float], names: list[str]
) -> list[list[str]]:
    if not results.keys() & MODELS.keys():
        return []
    means = [f"**{over_models(results, ratio, name, names[0]):.2f}**" for name in names[1:]]
    return [["geometric mean of the models", "", *means]]


def spread(ratios: list[float]) -> str:
    return "{1:.2f} ({0:.2f}-{2:.2f})".format(*statistics.quantiles(ratios, method="inclusive"))


def print_lead(results: Results, own: str, title: str, rivals: list[str]) -> None:
    """Over the rival that is the fastest on each workload."""
    rows, leads = [], []
    for workload, steps in results.items():
        if present := [name for name in rivals if name in steps]:
            best = min(present, key=lambda name: speed(steps, own, name))
            times = [
                f"{median(steps[name], 'seconds') * 1000:.0f} ms" if name in steps else ""
                for name in (own, *rivals)
            ]
            rows.append([workload, *times, spread(speeds(steps, own, best))])
            leads.append(speed(steps, own, best))
    if rows:
        mean = [
            "geometric mean",
            "",
            *[""] * len(rivals),
            f"**{statistics.geometric_mean(leads):.2f}**",
        ]
        print_rows(
            f"{own} against {title}", [own, *rivals, "speed, as a ratio to the best"], [*rows, mean]
        )


def print_speed(results: Results, names: list[str]) -> None:
    baseline, *others = names
    rows = []
    for workload, steps in results.items():
        rows.append([workload, f"{median(steps[baseline], 'seconds') * 1000:.0f} ms"])
        rows[-1] += [spread(speeds(steps, name, baseline)) for name in others]
    title = f"Speed, as a ratio to {baseline}: median (quartiles)"
    print_rows(title, names, rows + mean_rows(results, speed, names))


def print_size(results: Results, names: list[str]) -> None:
    baseline, *others = names = [name for name in names if name != "floor"]
    rows = [
        [workload, f"{median(steps[baseline], 'peak_rss_bytes') / 2**20:.0f} MiB"]
        + [f"{size(steps, name, baseline):.2f}" for name in others]
        for workload, steps in results.items()
    ]
    print_rows(f"Peak RSS, as a ratio to {baseline}", names, rows + mean_rows(results, size, names))


def print_waste(results: Results, names: list[str]) -> None:
    rows = []
    for workload, steps in results.items():
        worst = max(steps["torchkeel"], key=lambda step: step["peak_reserved_bytes"])
        allocated, reserved = worst["peak_allocated_bytes"], worst["peak_reserved_bytes"]
        if workload in MODELS:
            faults = [f"{median(steps[name], 'faults'):,.0f}" for name in (names[0], "torchkeel")]
            share = (reserved - allocated) / worst["peak_rss_bytes"]
            rows.append([workload, *faults, f"{reserved / allocated:.3f}", f"{share:.1%}"])
    header = [f"{names[0]}: faults", "torchkeel: faults", "reserved / allocated", "excess / RSS"]
    print_rows("Page faults in a step, and torchkeel's peaks", header, rows)


def difference(own: Step, theirs: Step) -> str:
    if own["digest"] == theirs["digest"]:
        return "identical"
    return f"{math.dist(own['sample'], theirs['sample']) / math.hypot(*theirs['sample']):.0e}"


def print_results(results: Results, names: list[str]) -> None:
    """Of the second step, which in training has been through a backward pass and an update."""
    baseline, *others = names
    rows = [
        [workload, *(difference(steps[name][0], steps[baseline][0]) for name in others)]
        for workload, steps in results.items()
    ]
    print_rows(f"The result's relative difference from that of {baseline}", others, rows)


def print_first_steps(results: Results, names: list[str]) -> None:
    rows = [
        [workload, *(f"{median(steps[name], 'first_seconds'):.1f}" for name in names)]
        for workload, steps in results.items()
    ]
    print_rows("Seconds of the first step", names, rows)


def print_standing(results: Results, own: str, names: list[str]) -> None:
    print(f"\n{own} against each, turn by turn, over the models:\n")
    for name in (name for name in names if name != own):
        faster, larger = (over_models(results, ratio, own, name) for ratio in (speed, size))
        print(f"- {name}: {faster:.3f}x the speed, {larger:.3f}x the peak RSS")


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


def forgo_huge_pages() -> None:
    """For this process and its children only."""
    if ctypes.CDLL(None).prctl(PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0))) != 0:
        sys.exit("This kernel can't switch huge pages off for one process.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=10, help="for a workload in a round")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--contestants",
        nargs="+",
        choices=CONTESTANTS,
        default=["stock", "torchkeel", "fast", "compile", *list(PEERS)[1:], *RUNTIMES, "llama.cpp"],
        help="the first is the baseline",
    )
    parser.add_argument("--no-huge-pages", action="store_true")
    parser.add_argument("--json", metavar="FILE", help="write every step here")
    arguments = parser.parse_args()

    if arguments.no_huge_pages:
        forgo_huge_pages()
    names = installed(arguments.contestants)
    results: Results = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        for workload in arguments.workloads:
            take_turns(names, workload, arguments.seconds, results[workload])
    if arguments.json:
        write_json(arguments.json, {"workloads": results})

    if "fast" in names:
        print_lead(results, "fast", "ONNX Runtime and OpenVINO", list(RUNTIMES))
        print_lead(results, "fast", "llama.cpp", ["llama.cpp"])
        print_lead(results, "fast", "the allocators", [name for name in names if name in PEERS])
    names = [name for name in names if not CONTESTANTS[name].serves]
    print_speed(results, names)
    print_size(results, names)
    print_results(results, names)
    print_first_steps(results, names)
    if results.keys() & MODELS.keys():
        if "torchkeel" in names:
            print_waste(results, names)
        for own in ("torchkeel", "fast"):
            if own in names:
                print_standing(results, own, names)
    print(f"\ntorchkeel adds {added_start_up() * 1000:.0f} ms to start-up.")


if __name__ == "__main__":
    main()
