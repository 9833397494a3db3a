"""Tells parameters, gradients, optimizer state, activations and temporaries apart.

A snapshot names no tensors. But memory that outlives the phase that made it is what that phase is
for, and memory that doesn't is scratch.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from operator import attrgetter

from torchkeel.analysis.lifetimes import Allocation, Lifetimes
from torchkeel.analysis.origins import Kind, Origin, Origins, Phase
from torchkeel.analysis.phases import Phases

_PRODUCT = {
    Phase.SETUP: Kind.PARAMETERS,
    Phase.FORWARD: Kind.ACTIVATIONS,
    Phase.BACKWARD: Kind.GRADIENTS,
    Phase.OPTIMIZER: Kind.OPTIMIZER_STATE,
}
_RECAST_RATIOS = (0.25, 0.5, 2, 4)


def label_trace(lifetimes: Lifetimes, phases: Phases, origins: Origins) -> None:
    """Set the kind of every allocation."""
    # A model that is dropped as the program ends, or as an error unwinds it, was no scratch.
    end = lifetimes.allocations[-1].born if lifetimes.allocations else 0
    starts, run = [*phases.starts, lifetimes.never], 0
    for each in lifetimes.allocations:
        while starts[run + 1] <= each.born:
            run += 1
        origin = each.origin
        if each.died == lifetimes.never or (each.died > end and origin.phase is Phase.SETUP):
            each.kind = _kind(origin, origin.phase, None, None, outlives_run=True)
            continue
        has_stack = phases.frees_have_stacks and each.free_frames
        freer = origins.by_id[id(each.free_frames)] if has_stack else None
        each.kind = _kind(
            origin,
            made_in=origin.phase if each.frames or not each.born else phases.phase_at(each.born),
            freer=freer,
            freed_in=freer.phase if freer else phases.phase_at(each.died),
            outlives_run=each.died >= starts[run + 1],
        )
    if not phases.frees_have_stacks:
        _label_gradients_freed_unseen(lifetimes, phases)
    _label_unfinished(lifetimes, phases)
    _label_by_gradients(lifetimes, phases)
    _label_replaced_parameters(lifetimes, phases)


def label_recorded(held: list[Allocation], lifetimes: Lifetimes, origins: Origins) -> None:
    """Set the kinds of a peak's holders whose events have left the trace."""
    # Those that are still in use have had the benefit of the whole trace.
    known = {(a.address, id(a.frames)): a.kind for a in lifetimes.allocations if not a.born}
    for each in held:
        each.origin = origin = origins[each.frames]
        freer = origins[each.free_frames] if each.free_frames else None
        is_freed = each.died != lifetimes.never
        freed_in = freer.phase if freer else origin.phase if is_freed else None
        each.kind = _kind(origin, origin.phase, freer, freed_in, outlives_run=not is_freed)
        if each.kind is Kind.UNKNOWN and not is_freed:
            each.kind = known.get((each.address, id(each.frames)), Kind.UNKNOWN)


def _kind(
    origin: Origin,
    made_in: Phase | None,
    freer: Origin | None,
    freed_in: Phase | None,
    outlives_run: bool,
) -> Kind:
    if origin.kind:
        return origin.kind
    if freed_in is Phase.BACKWARD and made_in not in (Phase.BACKWARD, Phase.SETUP):
        return Kind.ACTIVATIONS  # saved for backward
    if made_in:
        return _PRODUCT[made_in] if outlives_run or freed_in is not made_in else Kind.TEMPORARIES
    if freer and freer.kind is Kind.GRADIENTS:
        return Kind.GRADIENTS
    if freer and origin.site and freer.site == origin.site and not outlives_run:
        return Kind.TEMPORARIES
    return Kind.UNKNOWN


def _label_gradients_freed_unseen(lifetimes: Lifetimes, phases: Phases) -> None:
    """A fused optimizer allocates nothing, so the frees of `zero_grad` seem to end backward.

    They show by outliving its last allocation, and by having the size of a parameter.
    """
    allocations = lifetimes.allocations
    sizes = {each.requested for each in allocations if each.kind is Kind.PARAMETERS}
    made = [each for each in allocations if each.origin.phase is Phase.BACKWARD]
    last_born = {phases.run_at(each.born): each.born for each in made}
    for each in made:
        is_candidate = each.kind is Kind.TEMPORARIES and not each.origin.kind
        if (
            is_candidate
            and each.requested in sizes
            and each.died > last_born[phases.run_at(each.born)]
        ):
            each.kind = Kind.GRADIENTS


def _label_unfinished(lifetimes: Lifetimes, phases: Phases) -> None:
    """The trace may stop in the middle of a phase. Its survivors follow their precedents."""
    start = phases.starts[-1]
    survivors: dict[tuple[int, int], list[Allocation]] = defaultdict(list)
    for each in reversed(lifetimes.allocations):
        if each.born < start:
            break
        if each.died == lifetimes.never and each.origin.phase:
            survivors[id(each.frames), each.requested].append(each)
    if not survivors:
        return
    precedents: dict[tuple[int, int], set[Kind]] = defaultdict(set)
    for each in lifetimes.allocations:
        if each.born < start and (key := (id(each.frames), each.requested)) in survivors:
            precedents[key].add(each.kind)
    for key, kinds in precedents.items():
        if kinds == {Kind.TEMPORARIES}:
            for each in survivors[key]:
                each.kind = Kind.TEMPORARIES


def _label_by_gradients(lifetimes: Lifetimes, phases: Phases) -> None:
    """A parameter has the size of its gradient. That finds those that have no telling stack."""
    ends = phases.ends_of(Phase.BACKWARD)
    if not ends:
        return
    first = phases.starts[phases.run_at(ends[0])]
    by_run: dict[int, Counter[int]] = defaultdict(Counter)
    lasting: dict[tuple[Kind, int], list[Allocation]] = defaultdict(list)
    for each in lifetimes.allocations:
        if each.kind is Kind.GRADIENTS and each.origin.phase is Phase.BACKWARD:
            by_run[phases.run_at(each.born)][each.requested] += 1
        elif each.died > ends[-1] and (each.born < first or each.kind is Kind.OPTIMIZER_STATE):
            lasting[each.kind, each.requested].append(each)
    gradients = max(by_run.values(), key=Counter.total, default=Counter())
    has_optimizer = Phase.OPTIMIZER in phases.phases
    for size, count in gradients.items():
        unknown = lasting[Kind.UNKNOWN, size]
        missing = max(0, count - len(lasting[Kind.PARAMETERS, size]))
        for each in unknown[:missing]:
            each.kind = Kind.PARAMETERS
        # An optimizer that allocated no state of its own had it before the trace began.
        older = [each for each in unknown[missing:] if not each.frames]
        if has_optimizer and not lasting[Kind.OPTIMIZER_STATE, size]:
            for each in older[: len(older) // count * count]:
                each.kind = Kind.OPTIMIZER_STATE


def _label_replaced_parameters(lifetimes: Lifetimes, phases: Phases) -> None:
    """`p.data = p.data - step` frees a parameter just after making the next, and so does a cast."""
    allocations = lifetimes.allocations
    for each in allocations:  # an heir is younger, so its own turn comes later
        was_scratch = each.kind is Kind.TEMPORARIES and each.origin.phase is Phase.SETUP
        if not (each.kind is Kind.PARAMETERS or was_scratch) or each.died == lifetimes.never:
            continue
        heir = allocations[bisect_left(allocations, each.died, key=attrgetter("born")) - 1]
        if heir.died <= each.died or not each.requested:
            continue
        ratio = heir.requested / each.requested
        is_cast = ratio in _RECAST_RATIOS and heir.kind in (Kind.PARAMETERS, Kind.UNKNOWN)
        if is_cast or (ratio == 1 and phases.phase_at(each.died) is Phase.OPTIMIZER):
            each.kind = heir.kind = Kind.PARAMETERS
