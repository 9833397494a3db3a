"""Measures small-batch serving on CPU streams, and the cost of a launch.

The contestants take short turns, so a slow spell of the machine hits all alike.
"""

import argparse
import random
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

import torch

import torchkeel

Launch = Callable[..., Future[object]]

REQUESTS_PER_TURN = 8
SETTLE_SECONDS = 0.02  # OpenMP's workers spin for a while after a turn
BURST = 50


def serve(seconds: float, cores: int) -> None:
    from transformers import BertConfig, BertModel

    model = BertModel(BertConfig()).eval()
    requests = [torch.randint(30_000, (1, 32)) for _ in range(REQUESTS_PER_TURN * cores // 2)]
    layouts = {
        f"1 stream of {cores} threads": [torchkeel.Stream(threads=cores)],
        f"{cores} streams of 1 thread": [torchkeel.Stream(threads=1) for _ in range(cores)],
    }

    @torch.inference_mode()
    def turn(streams: list[torchkeel.Stream]) -> tuple[float, torch.Tensor]:
        time.sleep(SETTLE_SECONDS)
        start = time.perf_counter()
        futures = [streams[n % len(streams)].launch(model, ids) for n, ids in enumerate(requests)]
        outputs = [future.result().last_hidden_state for future in futures]
        return len(requests) / (time.perf_counter() - start), torch.cat(outputs)

    together, apart = (turn(streams)[1] for streams in layouts.values())
    torch.testing.assert_close(apart, together, atol=1e-4, rtol=1e-4)
    rates = defaultdict(list)
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or len(next(iter(rates.values()), [])) < 2:
        for name in random.sample(list(layouts), len(layouts)):
            rates[name].append(turn(layouts[name])[0])

    baseline = rates[next(iter(layouts))]
    print(f"BERT-base at 1x32, {len(baseline)} turns\n")
    print("| layout | requests/s | ms each | ratio (quartiles) |\n|---|---:|---:|---:|")
    for name, streams in layouts.items():
        ratios = [own / base for own, base in zip(rates[name], baseline, strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        rate = statistics.median(rates[name])
        latency = 1000 * len(streams) / rate
        print(f"| {name} | {rate:.1f} | {latency:.0f} | {median:.2f} ({low:.2f}-{high:.2f}) |")


def launch_costs(seconds: float) -> None:
    def nothing(*_inputs: object) -> None:
        pass

    def turn(launch: Launch, inputs: tuple[object, ...]) -> tuple[float, float, float]:
        calls, round_trips = [], []
        for _ in range(BURST):
            start = time.perf_counter()
            future = launch(nothing, *inputs)
            calls.append(time.perf_counter() - start)
            future.result()
            round_trips.append(time.perf_counter() - start)
        start = time.perf_counter()
        for future in [launch(nothing, *inputs) for _ in range(BURST)]:
            future.result()
        queued = (time.perf_counter() - start) / BURST
        return statistics.median(calls), queued, statistics.median(round_trips)

    stream = torchkeel.Stream("cpu")
    with ThreadPoolExecutor(1) as pool:
        contestants: dict[str, tuple[Launch, tuple[object, ...]]] = {
            "launch": (stream.launch, ()),
            "launch with a tensor": (stream.launch, (torch.ones(1),)),
            "ThreadPoolExecutor.submit": (pool.submit, ()),
        }
        turns = defaultdict(list)
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            for name, contestant in contestants.items():
                turns[name].append(turn(*contestant))

    print("Microseconds for a function that does nothing, medians\n")
    print(f"| | the call | each of {BURST} queued, to its end | round trip |\n|---|---:|---:|---:|")
    for name, times in turns.items():
        cells = (f"{1e6 * statistics.median(column):.0f}" for column in zip(*times, strict=True))
        print(f"| {name} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="of serving")
    parser.add_argument("--cores", type=int, default=2, choices=range(2, 257), metavar="N")
    arguments = parser.parse_args()
    torchkeel.install()
    launch_costs(arguments.seconds / 10)
    print()
    serve(arguments.seconds, arguments.cores)


if __name__ == "__main__":
    main()
