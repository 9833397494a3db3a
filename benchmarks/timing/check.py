"""Compares the clock with published times of whole programs that it was not fitted to.

python benchmarks/timing/check.py DATA [--plot docs/images/time.svg] [--each]
"""

import argparse
import math
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from programs import Program
from record import recorded
from sources import profile_of

from torchkeel.timing.card import Card
from torchkeel.timing.estimate import Record, Timing, estimate
from torchkeel.timing.work import ITEM_BYTES, Convolution, Product, Task


class Result(NamedTuple):
    program: Program
    timing: Timing
    roofline_seconds: float

    @property
    def error(self):
        return self.timing.seconds / self.program.seconds - 1


def roofline(card, work):
    """The longer of its arithmetic and its bytes, both at the data sheet's rate."""
    nbytes = getattr(work, "nbytes", 0)
    if isinstance(work, Product):
        sides = work.rows * work.depth + work.depth * work.columns + work.rows * work.columns
        nbytes = work.batch * sides * ITEM_BYTES[work.precision]
    elif isinstance(work, Convolution):
        inputs = work.input_positions * work.input_channels
        nbytes = (inputs + work.output_positions * work.output_channels) * ITEM_BYTES[
            work.precision
        ]
    computing = work.flops / card.peak(work.precision) if hasattr(work, "flops") else 0
    return max(computing, nbytes / card.memory_bandwidth)


def predict(program, calls):
    card = Card(profile_of(program.card))
    timing = estimate(Record(calls, [0, len(calls)]), card, 0, lambda step: True)
    works = (work for call in calls if isinstance(call, Task) for work in call.work)
    return Result(program, timing, sum(roofline(card, work) for work in works))


def print_table(groups):
    print("| Programs | Cards | Runs | Mean error | Worst | Within range | Roofline | NeuSight |")
    print("|---|---|--:|--:|--:|--:|--:|--:|")
    for name, results in {**groups, "All": [r for each in groups.values() for r in each]}.items():
        cards = sorted({each.program.card.removeprefix("rtx-").split("-")[0] for each in results})
        errors = [abs(each.error) for each in results]
        held = [r.timing.low_seconds <= r.program.seconds <= r.timing.high_seconds for r in results]
        plain = [abs(each.roofline_seconds / each.program.seconds - 1) for each in results]
        theirs = [(r.program.neusight_seconds or math.nan) / r.program.seconds - 1 for r in results]
        figures = (fmean(errors), max(errors), fmean(held), fmean(plain), fmean(map(abs, theirs)))
        cells = [name, "" if name == "All" else ", ".join(cards).upper(), str(len(results))]
        cells += ["" if math.isnan(figure) else f"{figure:.0%}" for figure in figures]
        print(f"| {' | '.join(cells)} |")


def plot(groups, path):
    from matplotlib import pyplot as plt

    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "torchkeel"})
    figure, sides = plt.subplots(1, 2, figsize=(10, 5), sharey=True, layout="constrained")
    ends = [3, 20_000]
    for axes, title in zip(sides, ("torchkeel plan", "A plain roofline"), strict=True):
        axes.fill_between(ends, [0.85 * e for e in ends], [1.15 * e for e in ends], color="0.88")
        for (name, results), marker in zip(groups.items(), "os^vDPX", strict=False):
            ours = axes is sides[0]
            predicted = [1000 * (r.timing.seconds if ours else r.roofline_seconds) for r in results]
            measured = [1000 * each.program.seconds for each in results]
            axes.scatter(measured, predicted, 12, marker=marker, label=name, alpha=0.8)
        axes.set(xscale="log", yscale="log", xlim=ends, ylim=ends, title=title)
        axes.set_xlabel("Measured (ms). The band is 15% wide on each side.")
    sides[0].set_ylabel("Predicted (ms)")
    sides[0].legend(fontsize=8, frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--plot", metavar="FILE")
    parser.add_argument("--each", action="store_true", help="print every program")
    parser.add_argument("--fitted", action="store_true", help="show the fitted half instead")
    options = parser.parse_args()
    groups = defaultdict(list)
    for program, calls in recorded(options.data):
        if program.is_for_fitting == options.fitted:
            groups[program.group].append(result := predict(program, calls))
            if options.each:
                rough = " (rough)" * result.timing.is_rough
                print(f"{result.error:+.0%}{rough} {program.name}: {program.group}, {program.card}")
    print_table(groups)
    if options.plot:
        plot(groups, options.plot)


if __name__ == "__main__":
    main()
