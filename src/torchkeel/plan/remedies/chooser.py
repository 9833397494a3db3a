"""Guesses which changes would make a job fit, so that few have to be planned."""

import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence

from torchkeel.adapters.remedies.changes import Change, Code, Effect, Part
from torchkeel.plan.result import Shortfall

Changes = tuple[Change, ...]  # of different codes, in the order of `Code`

_RANKS = {code: rank for rank, code in enumerate(Code)}
_MAKES_POINTLESS = {
    Code.OPTIMIZER_8BIT: (Code.FUSED_OPTIMIZER,),
    Code.HALF_WEIGHTS: (Code.AUTOCAST,),
    Code.QUANTIZE: (Code.OFFLOAD,),
}
_LEAST_SAVING = 0.02  # of the peak
_MOST_AT_ONCE = 3


def harm(changes: Changes) -> tuple[object, ...]:
    """It is worst to need more cards, and next to change the results."""
    ranks = sorted((_RANKS[each.code] for each in changes), reverse=True)
    changes_results = sum(each.effect is Effect.RESULTS for each in changes)
    return _RANKS[Code.SHARD] in ranks, changes_results, ranks


def enough_alone(offers: Sequence[Change], shortfall: Shortfall) -> Iterator[Changes]:
    """The mildest change of each code that may be enough, the least harmful first."""
    enough = [each for each in _useful(offers, (), shortfall) if _fits((each,), (), shortfall)]
    mildest = {each.code: (each,) for each in reversed(enough)}
    return iter(sorted(mildest.values(), key=harm))


def extend(
    made: Changes, offers: Sequence[Change], shortfall: Shortfall, tried: Collection[Changes]
) -> Changes | None:
    """The least harmful addition to `made` that may be enough, or else all that helps.

    `shortfall` is that of the plan with `made`.
    """
    useful = _useful(offers, made, shortfall)
    additions = (
        added
        for count in range(1, _MOST_AT_ONCE + 1)
        for added in itertools.combinations(useful, count)
        if len({each.code for each in added}) == count
    )
    joined = (_join(made, added) for added in additions)
    if enough := [each for each in joined if each not in tried and _fits(each, made, shortfall)]:
        return min(enough, key=harm)  # of equals it takes the first, which is the mildest
    by_strength = sorted(useful, key=lambda each: -_reserved(_join(made, [each]), made, shortfall))
    one_card = [each for each in by_strength if each.code is not Code.SHARD]
    everything = _join(made, one_card or by_strength)
    return None if everything in tried else everything


def _useful(offers: Sequence[Change], made: Changes, shortfall: Shortfall) -> list[Change]:
    most = (1 - _LEAST_SAVING) * _reserved(made, made, shortfall)
    return [
        each
        for each in offers
        if (each.code not in shortfall.ruled_out or any(old.code is each.code for old in made))
        and _reserved(_join(made, [each]), made, shortfall) < most
    ]


def _join(made: Changes, added: Iterable[Change]) -> Changes:
    by_code = {each.code: each for each in (*made, *added)}
    pointless = {other for code in by_code for other in _MAKES_POINTLESS.get(code, ())}
    return tuple(by_code[code] for code in Code if code in by_code.keys() - pointless)


def _fits(changes: Changes, made: Changes, shortfall: Shortfall) -> bool:
    return _reserved(changes, made, shortfall) <= shortfall.room_bytes


def _reserved(changes: Changes, made: Changes, shortfall: Shortfall) -> float:
    def left(part: Part) -> float:
        before = math.prod(each.share_left(part) for each in made)
        return math.prod(each.share_left(part) for each in changes) / before if before else 1

    live = {part: size for part, size in shortfall.parts.items() if part is not Part.FRAGMENTS}
    fragments = shortfall.parts[Part.FRAGMENTS] / max(sum(live.values()), 1) * left(Part.FRAGMENTS)
    return sum(size * left(part) for part, size in live.items()) * (1 + fragments)
