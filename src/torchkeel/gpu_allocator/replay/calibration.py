"""Replays a trace as it was recorded, finding what the snapshot doesn't state: the tie-break."""

import dataclasses
import graphlib
from collections.abc import Iterator

from torchkeel.gpu_allocator.allocator import TieBreak
from torchkeel.gpu_allocator.replay.player import Outcome, Player, Setup
from torchkeel.gpu_allocator.replay.script import Script


def replay_as_recorded(script: Script) -> Outcome:
    by_address = Setup(script.settings, script.backend, as_recorded=script.on_gpu)
    if not script.on_gpu:
        return Player(script, by_address).play()

    trials = []
    for setup in _hypotheses(script, by_address):
        outcome = Player(script, setup).play(until_mismatch=True)
        if outcome.matched == script.allocations:
            return outcome
        trials.append(outcome)
    return Player(script, max(trials, key=lambda trial: trial.matched).setup).play()


def _hypotheses(script: Script, by_address: Setup) -> Iterator[Setup]:
    yield by_address
    by_age = dataclasses.replace(by_address, tie_break=TieBreak.SEGMENT_AGE)
    yield by_age
    if len(script.start.held) > 1 and (ages := _infer_ages(script, by_age)):
        yield dataclasses.replace(by_age, ages=ages)


def _infer_ages(script: Script, setup: Setup) -> dict[int, int]:
    """Order the segments that are older than the trace by the ties that they won in it."""
    order: graphlib.TopologicalSorter[int] = graphlib.TopologicalSorter()
    for loser, winner in sorted(Player(script, setup).follow_ties()):
        order.add(loser, winner)
    try:
        return {address: age for age, address in enumerate(order.static_order())}
    except graphlib.CycleError:  # no order explains them
        return {}
