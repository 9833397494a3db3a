"""What a replay concludes, and what it declines to."""

from itertools import pairwise

import pytest

from gpu_allocator.programs import FRAGMENTING, Machine, malloc, random_program
from torchkeel.analysis.devices import analyse
from torchkeel.gpu_allocator.replay.room import Card, Demand
from torchkeel.gpu_allocator.replay.session import replay
from torchkeel.gpu_allocator.replay.what_if import Verdict
from torchkeel.gpu_allocator.settings import MIB, Settings
from torchkeel.snapshots.model import Recording

EXPANDABLE = "expandable_segments:True"
GROWING = [step for n in range(8) for step in (malloc(n, 30 + 10 * n), ("free", n))]


def record(program, mebibytes=1 << 20, text="", skip=0):
    return Machine(mebibytes * MIB, text).run(program).snapshot(skip)


def ask(snapshot, text=None, mebibytes=None, **card):
    settings = None if text is None else Settings.parse(text)
    card = mebibytes and Card(mebibytes * MIB, **card)
    [device] = replay(snapshot, settings, card).result.devices
    return device


def noted(device, words):
    return any(words in note for note in device.notes())


@pytest.mark.parametrize(
    ("text", "mebibytes", "verdict"),
    [
        (None, None, Verdict.NO_LIMIT),
        (EXPANDABLE, None, Verdict.NO_LIMIT),
        (None, 130, Verdict.FITS),
        (None, 129, Verdict.DOES_NOT_FIT),
        (EXPANDABLE, 100, Verdict.FITS),
        ("per_process_memory_fraction:0.5", 200, Verdict.DOES_NOT_FIT),
    ],
)
def test_verdicts_on_a_whole_run(text, mebibytes, verdict):
    assert ask(record(FRAGMENTING), text, mebibytes).verdict is verdict


def test_a_smaller_device_flushes_where_a_larger_one_caches():
    outcome = ask(record(GROWING), mebibytes=120).outcome
    assert (outcome.failure, outcome.peak_reserved, outcome.retries) == (None, 120 * MIB, 5)


def test_flushes_for_room_are_the_models_to_decide_but_empty_cache_is_the_programs():
    squeezed = record(GROWING, 120)
    assert ask(squeezed, mebibytes=1000).outcome.peak_reserved == 520 * MIB
    same_card = ask(squeezed, "max_split_size_mb:512")
    assert (same_card.outcome.peak_reserved, same_card.verdict) == (120 * MIB, Verdict.FITS)
    assert noted(same_card, "what the program surely had")
    emptied = record([malloc(0, 30), ("free", 0), ("empty_cache",), malloc(1, 40)])
    assert ask(emptied, mebibytes=1000).outcome.peak_reserved == 40 * MIB


def test_a_trace_that_ends_out_of_memory():
    snapshot = record(FRAGMENTING, 100)
    recorded = ask(snapshot)
    assert recorded.verdict is Verdict.DOES_NOT_FIT
    assert (recorded.card.capacity, recorded.outcome.failure.allocation) == (100 * MIB, 6)
    assert ask(snapshot, "max_split_size_mb:64").verdict is Verdict.DOES_NOT_FIT
    for saved in (ask(snapshot, EXPANDABLE), ask(snapshot, mebibytes=1000)):
        assert saved.verdict is Verdict.CANNOT_TELL
        assert "the trace ends there" in saved.doubt


def test_an_unknown_fraction_leaves_the_capacity_in_doubt():
    snapshot = record([("percent", 10), *FRAGMENTING], 1000)
    assert ask(snapshot).outcome.failure
    device = ask(snapshot, "max_split_size_mb:64")
    assert device.verdict is Verdict.CANNOT_TELL
    assert "at least that much" in device.doubt


def test_an_error_that_the_program_caught_is_not_fatal():
    snapshot = record([malloc(0, 500), malloc(1, 30)], 100)
    assert ask(snapshot).verdict is Verdict.FITS
    device = ask(snapshot, mebibytes=1000)
    assert (device.verdict, device.outcome.peak_allocated) == (Verdict.FITS, 500 * MIB)
    assert noted(device, "caught 1 out-of-memory error and")


@pytest.mark.parametrize(
    ("mebibytes", "verdict"),
    [(1999, Verdict.DOES_NOT_FIT), (2500, Verdict.CANNOT_TELL), (3024, Verdict.FITS)],
)
def test_a_named_card_must_hold_the_context_too(mebibytes, verdict):
    assert ask(record([malloc(0, 2000)]), None, mebibytes, name="card").verdict is verdict


def test_our_own_recordings_know_their_limit():
    snapshot = record(FRAGMENTING)
    snapshot.recording = Recording("cuda", limit_bytes=100 * MIB)
    assert ask(snapshot).verdict is Verdict.DOES_NOT_FIT
    assert ask(snapshot, EXPANDABLE).verdict is Verdict.FITS


def test_a_mid_run_trace_keeps_its_layout_unless_the_question_changes_it():
    snapshot = record([malloc(9, 12), *GROWING], skip=8)
    kept = ask(snapshot, mebibytes=1000)
    assert (kept.outcome.peak_reserved, noted(kept, "are repacked")) == (532 * MIB, False)
    assert noted(kept, "starts mid-run, with 432 MiB reserved")
    changed = ask(snapshot, EXPANDABLE)
    assert noted(changed, "are repacked")
    assert changed.repacked.peak_reserved == 202 * MIB
    assert ask(snapshot, mebibytes=50).outcome.failure.event is None


@pytest.mark.parametrize(
    ("text", "card", "words"),
    [
        ("garbage_collection_threshold:0.5", {}, "does nothing without per_process"),
        ("per_process_memory_fraction:0.5", {}, "does nothing here without --capacity"),
        (
            "max_split_size_mb:64",
            {"mebibytes": 999, "backend": "xpu"},
            "XPU's allocator heeds only",
        ),
    ],
)
def test_a_setting_without_effect_is_pointed_out(text, card, words):
    assert noted(ask(record(GROWING), text, **card), words)


def test_tuning_finds_the_least_reserved_and_its_saving_is_real():
    tuning = replay(record(GROWING), tuned=True).tuning
    assert (tuning.best.settings.text, tuning.saving) == (EXPANDABLE, 420 * MIB)
    assert Machine(1 << 40, EXPANDABLE).run(GROWING).allocator.reserved.current == 100 * MIB


def test_tuning_changes_nothing_for_a_tie():
    tuning = replay(record([malloc(0, 40)]), tuned=True).tuning
    assert (tuning.best, tuning.saving) == (tuning.current, 0)


def test_tuning_takes_no_credit_for_repacking():
    snapshot = record(
        [*GROWING, malloc(10, 1), ("free", 10), malloc(11, 1), malloc(12, 20)], skip=10
    )
    tuning = replay(snapshot, tuned=True).tuning
    assert tuning.trials[0].peak_reserved < tuning.current.peak_reserved
    assert (tuning.best, tuning.saving) == (tuning.current, 0)


def test_tuning_prefers_getting_past_a_failure():
    tuning = replay(record(FRAGMENTING, 100), tuned=True).tuning
    assert (tuning.current.failed, tuning.best.failed, tuning.saving) == (True, False, None)


def test_tuning_keeps_the_users_fraction_and_knows_what_xpu_heeds():
    fraction = Settings.parse("per_process_memory_fraction:0.5")
    trials = replay(record(GROWING), fraction, Card(1 << 30), tuned=True).tuning.trials
    assert {trial.settings.memory_fraction for trial in trials} == {0.5}
    assert (
        len(replay(record(GROWING), None, Card(1 << 30, backend="xpu"), tuned=True).tuning.trials)
        == 2
    )


@pytest.mark.parametrize("seed", [104993, *range(8)])  # the first needs a second segment
def test_on_a_tight_card_expandable_segments_never_overlap(seed):
    program = random_program(seed, 200, ["streams", "flushes", "pools"])
    snapshot = record(program, text=f"{EXPANDABLE},max_split_size_mb:40")
    card = Card(543_697_384)
    result = replay(snapshot, None, card)
    replayed, [outcome] = result.snapshot(), [each.outcome for each in result.result.devices]
    for lower, upper in pairwise(replayed.segments_of(0)):
        assert lower.address + lower.total_size <= upper.address
    [device] = analyse(replayed)
    assert device.peak_allocated_bytes == outcome.peak_allocated
    assert device.peak_reserved_bytes == outcome.peak_reserved


def test_the_room_that_a_trace_needs():
    # Two pinned segments of 40 MiB and one of 50; or four pages of 20, once an idle one is gone.
    demand = Demand(record(FRAGMENTING), 0)
    assert (demand.least_room(), demand.least_room(expandable=True)) == (130 * MIB, 80 * MIB)
    assert [demand.fits(room * MIB) for room in (129, 130)] == [False, True]
    assert [demand.fits(room * MIB, expandable=True) for room in (79, 80)] == [False, True]

    # It reserves 520 MiB where it can, but only the last block is ever needed at once.
    growing = Demand(record(GROWING), 0)
    assert (growing.recorded.peak_reserved, growing.least_room()) == (520 * MIB, 100 * MIB)
    assert growing.play(sizes=[30 * MIB] * 8).peak_reserved == 30 * MIB
