"""Replays a trace as it was recorded, finding what the snapshot doesn't state: the tie-break."""

import dataclasses
import graphlib
import itertools
from collections.abc import Iterator

from torchkeel.gpu.allocator import CachingAllocator
from torchkeel.gpu.blocks import Block, Cache
from torchkeel.gpu.replay.player import Outcome, Player, Setup
from torchkeel.gpu.replay.script import Script
from torchkeel.gpu.supply import TieBreak

_MAX_TIES = 256


def replay_as_recorded(script: Script) -> Outcome:
    by_address = Setup(script.settings, script.backend, as_recorded=script.on_gpu)
    if not script.on_gpu or script.backend == "xpu":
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
    player = Player(script, setup, _Follower)
    follower = player.allocator
    assert isinstance(follower, _Follower)
    follower.player, follower.inherited = player, len(script.start.held)
    follower.order = graphlib.TopologicalSorter()
    player.play(until_mismatch=True)
    try:
        return {address: age for age, address in enumerate(follower.order.static_order())}
    except graphlib.CycleError:  # no order explains them
        return {}


class _Follower(CachingAllocator):
    """Settles ties between inherited segments as the recording did, and notes who won."""

    player: Player
    inherited: int  # how many segments are; they have the lowest ranks
    order: "graphlib.TopologicalSorter[int]"

    def _find_cached(self, cache: Cache, size: int, expandable: bool) -> Block | None:
        block, event = super()._find_cached(cache, size, expandable), self.player.event
        if block is None or event is None or block.segment.rank >= self.inherited:
            return block
        ties = []
        for tie in itertools.islice(cache.at_least(block.size), _MAX_TIES):
            if tie.size > block.size or tie.segment.rank >= self.inherited:
                break
            ties.append(tie)
        winner = next((tie for tie in ties if tie.address == event.address), block)
        for loser in {tie.segment for tie in ties} - {winner.segment}:
            self.order.add(loser.address, winner.segment.address)
        return winner
