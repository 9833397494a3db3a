"""Replays of snapshots that the model wrote, and of those from real GPUs."""

import os
import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_allocator.programs import SETTINGS, Machine, malloc, random_program
from torchkeel.base.errors import InputError
from torchkeel.gpu_allocator.allocator import TieBreak
from torchkeel.gpu_allocator.replay.room import Card, Demand
from torchkeel.gpu_allocator.replay.session import replay
from torchkeel.gpu_allocator.settings import MIB, Settings
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.model import Event, Recording, Snapshot

ROOMY = 1 << 40
seeds = st.integers(0, 1 << 32)
extras = st.sets(st.sampled_from(["streams", "flushes", "pools"]))

# The peaks reserved that each trace shows; and those allocated, where it starts empty.
REAL_PEAKS = {
    "lm-forward": (463_470_592, 416_297_472),
    "lm-train": (786_432_000, 695_675_904),
    "lm-train-autocast": (1_205_862_400, 984_657_920),
    "attention": (3_781_165_056, 3_249_144_832),
    "cross-entropy": (1_050_673_152, 1_048_585_216),
    "compiled-attention": (421_527_552, 402_753_536),
    "fsdp2-three-streams": (2_866_806_784, None),
    "segment-frees": (24_366_809_088, None),
    "expandable-steady": (43_132_125_184, None),
}


def real_snapshot(name):
    if "TORCHKEEL_GPU_SNAPSHOTS" not in os.environ:
        pytest.skip("set TORCHKEEL_GPU_SNAPSHOTS to a folder of snapshots from real GPUs")
    return load(Path(os.environ["TORCHKEEL_GPU_SNAPSHOTS"], f"{name}.pickle"))


def only_device(snapshot, *arguments):
    [device] = replay(snapshot, *arguments).result.devices
    return device


def assert_reproduced(snapshot):
    device = only_device(snapshot)
    allocations = sum(event.action == "alloc" for event in snapshot.traces[0])
    assert device.recorded.matched == device.script.allocations == allocations
    assert device.recorded.peak_reserved == device.script.peak_reserved
    return device


def edited(snapshot, edit):
    snapshot.traces[0] = [new for event in snapshot.traces[0] if (new := edit(event))]
    return snapshot


@pytest.mark.parametrize(("name", "peaks"), REAL_PEAKS.items())
def test_real_gpus_are_reproduced(name, peaks):
    outcome = assert_reproduced(real_snapshot(name)).recorded
    assert outcome.peak_reserved == peaks[0]
    assert peaks[1] in (None, outcome.peak_allocated)


@pytest.mark.parametrize(
    "name", ["lm-train", "fsdp2-three-streams", "segment-frees", "expandable-steady"]
)
@pytest.mark.parametrize("share", [0.3, 0.7])
def test_real_traces_are_reproduced_from_the_middle(name, share):
    snapshot = real_snapshot(name)
    del snapshot.traces[0][: int(len(snapshot.traces[0]) * share)]
    assert_reproduced(snapshot)


@settings(max_examples=150)
@given(
    seeds, st.sampled_from(SETTINGS), extras, st.sampled_from(TieBreak), st.sampled_from([0, 60])
)
def test_any_run_with_room_is_reproduced(seed, text, extras, tie_break, skip):
    machine = Machine(ROOMY, text, tie_break=tie_break).run(random_program(seed, 300, extras))
    outcome = assert_reproduced(machine.snapshot(skip)).recorded
    if not skip:
        assert outcome.peak_allocated == machine.allocator.allocated.peak


@pytest.mark.parametrize("text", [text for text in SETTINGS if "True,max_split" not in text])
@pytest.mark.parametrize("seed", range(3))
def test_a_run_on_a_full_device_is_reproduced(text, seed):
    machine = Machine(401 * MIB, text).run(random_program(seed, 300, ["streams", "flushes"]))
    assert assert_reproduced(machine.snapshot()).recorded.retries > 0


@settings(max_examples=60)
@given(seeds, st.sampled_from(SETTINGS), st.sampled_from(SETTINGS), st.integers(300, 1500))
def test_a_what_if_is_what_the_program_would_have_done(seed, recorded, other, mebibytes):
    program = random_program(seed, 200)
    demand = Demand(Machine(ROOMY, recorded).run(program).snapshot(), 0)
    # Ties by address would depend on where the driver puts segments that it never made.
    by_age = replace(demand.recorded.setup, tie_break=TieBreak.SEGMENT_AGE)
    demand.recorded = replace(demand.recorded, setup=by_age)
    outcome = demand.play(Settings.parse(other), Card(mebibytes * MIB))

    machine = Machine(mebibytes * MIB, other, tie_break=TieBreak.SEGMENT_AGE)
    error = next(filter(None, (machine.execute(*command) for command in program)), None)
    assert outcome.peak_reserved == machine.allocator.reserved.peak
    assert outcome.peak_allocated == machine.allocator.allocated.peak
    assert (outcome.failure and outcome.failure.shortage) == (error and error.shortage)


def test_recorded_addresses_are_checked_and_never_copied():
    snapshot = Machine(ROOMY).run([malloc(0, 2), malloc(1, 3), ("free", 1)]).snapshot()
    moved = edited(snapshot, lambda e: e._replace(address=e.address + 512 * (e.size == 3 * MIB)))
    device = only_device(moved)
    assert (device.recorded.matched, device.script.allocations) == (1, 2)
    assert "strays from the recording" in device.notes()[0]


def test_recorded_segment_sizes_are_not_the_answer():
    snapshot = Machine(ROOMY).run([malloc(0, 2)]).snapshot()
    shrunk = edited(snapshot, lambda e: e._replace(size=4 * MIB) if e.size == 20 * MIB else e)
    assert only_device(shrunk).recorded.peak_reserved == 20 * MIB


def test_an_inherited_block_keeps_the_remainder_that_it_was_given():
    # Block 2 takes a hole of 5 MiB whole, and then its neighbour goes.
    program = [malloc(0, 5), malloc(1, 5), ("free", 0), malloc(2, 4.5), ("free", 1), malloc(3, 0.1)]
    snapshot = Machine(ROOMY).run([*program, malloc(4, 3), ("free", 2)]).snapshot(skip=4)
    assert assert_reproduced(snapshot).recorded.peak_allocated // MIB == 8


def test_the_ages_of_inherited_segments_are_inferred():
    program = [*(malloc(n, 30) for n in range(4)), *(("free", n) for n in range(4)), malloc(9, 1)]
    machine = Machine(ROOMY, tie_break=TieBreak.SEGMENT_AGE).run(program)
    device = assert_reproduced(machine.run([malloc(n, 30) for n in range(4)]).snapshot(skip=5))
    assert any("inferred" in note for note in device.notes())


@pytest.mark.parametrize(
    "edit",
    [
        lambda event: event.action != "free_requested" and event,
        lambda event: event.action != "free_completed" and event,
        lambda event: event._replace(frames=(), pool_id=None, time_us=None),
    ],
    ids=["no free_requested", "no free_completed", "bare events"],
)
@pytest.mark.parametrize("skip", [0, 50])
def test_sparser_traces(edit, skip):
    snapshot = Machine(ROOMY).run(random_program(1, 300, ["flushes"])).snapshot(skip)
    assert_reproduced(edited(snapshot, edit))


def test_older_events_take_their_pool_from_their_segment():
    program = [malloc(0, 30), ("free", 0), ("begin", 1), malloc(1, 30), ("end", 1), malloc(2, 30)]
    snapshot = Machine(ROOMY).run(program).snapshot()
    assert_reproduced(edited(snapshot, lambda event: event._replace(pool_id=None)))


def test_expandable_segments_are_recognised_without_settings():
    snapshot = Machine(ROOMY, "expandable_segments:True").run(random_program(0, 100)).snapshot()
    snapshot.settings = {}
    assert_reproduced(snapshot)


def test_what_happened_after_the_trace_is_not_taken_for_its_start():
    machine = Machine(ROOMY).run([malloc(0, 2), malloc(1, 4), malloc(2, 4)])
    trace = machine.snapshot(skip=1).traces
    snapshot = machine.run([("free", 1), ("free", 2), malloc(3, 3), malloc(4, 3)]).snapshot()
    snapshot.traces = trace
    assert any("went on" in note for note in assert_reproduced(snapshot).notes())


def test_a_cpu_recording_is_replayed_without_its_segments():
    trace = [Event("segment_alloc", 4096, 8192), Event("alloc", 4096, 100), Event("alloc", 0, 0)]
    device = only_device(Snapshot(traces=[trace], recording=Recording("cpu")))
    assert (device.outcome.peak_allocated, device.outcome.peak_reserved) == (512, 2 * MIB)
    assert "recorded on the CPU" in device.notes()[0]


def test_malformed_recorded_settings_are_the_inputs_fault():
    snapshot = Snapshot(traces=[[Event("alloc", 512, 1)]], settings={"max_split_size": 5})
    with pytest.raises(InputError, match="settings are malformed: max_split_size_mb"):
        replay(snapshot)


@settings(max_examples=150)
@given(seeds, st.sampled_from(SETTINGS), st.booleans())
def test_a_damaged_snapshot_gets_an_answer(seed, text, changed):
    program = random_program(seed, 80, ["streams", "flushes", "pools"])
    snapshot, rng = Machine(301 * MIB, text).run(program).snapshot(), random.Random(seed)
    trace = snapshot.traces[0]

    def damage(record, records):
        field = rng.choice(record._fields)
        value = getattr(rng.choice(records), field)
        if field in ("address", "size", "total_size"):
            value = rng.choice([value, value, value + 1, 0, 1 << 56, 2**63])
        return record._replace(**{field: value}) if rng.random() < 0.2 else record

    snapshot.segments = [damage(segment, snapshot.segments) for segment in snapshot.segments]
    snapshot.traces[0] = [
        damage(e, trace) for e in trace[rng.randrange(20) :] if rng.random() < 0.9
    ]
    asked = (Settings.parse(rng.choice(SETTINGS)), Card(400 * MIB)) if changed else ()
    result = replay(snapshot, *asked)
    [device] = result.result.devices
    assert device.recorded.matched <= device.script.allocations
    assert device.outcome.peak_allocated <= device.outcome.peak_reserved
    assert result.snapshot().devices() in ([], [0])
