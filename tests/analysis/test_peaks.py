"""The peak, its holders, and the rest of the reserve."""

import io
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mock_snapshot import MIB, RECORDED, Gpu, from_real_gpu, stack
from torchkeel.analysis.devices import analyse
from torchkeel.analysis.origins import Phase
from torchkeel.gpu_allocator.snapshots import snapshot
from torchkeel.report.as_json import device_json
from torchkeel.report.page_data import device_data
from torchkeel.report.terminal import show_report
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.model import Block, Event, Frame, Recording, Segment, Snapshot
from torchkeel.snapshots.parsing import from_dict

SETTINGS = ["", "expandable_segments:True", "max_split_size_mb:32", "roundup_power2_divisions:4"]


def churn(gpu, seed, live):
    rng = random.Random(seed)
    for _ in range(200):
        if live and rng.random() < 0.45:
            gpu.free(live.pop(rng.randrange(len(live))))
        elif rng.random() < 0.05:
            gpu.allocator.empty_cache()
        else:
            live.append(gpu.allocate(2 ** rng.uniform(-12, 6), stream=rng.choice([0, 0, 4096])))


def counter(gpu, name, which):
    return gpu.allocator.stats()[name]["all"][which]


@pytest.mark.parametrize("conf", SETTINGS)
@settings(max_examples=15)
@given(seed=st.integers(0, 10**6))
def test_the_figures_are_those_of_the_allocators_counters(conf, seed):
    gpu = Gpu(total=80_000, settings=conf)
    churn(gpu, seed, [])
    device = gpu.analysis()
    assert device.starts_empty
    assert device.peak_allocated_bytes == counter(gpu, "allocated_bytes", "peak")
    assert device.peak_reserved_bytes == counter(gpu, "reserved_bytes", "peak")
    assert sum(holder.bytes for holder in device.peak.holders) == device.peak_allocated_bytes

    # What we call cached is just what emptying the cache gives back.
    end = device.end
    assert end.allocated_bytes + sum(end.spare[:3]) == end.reserved_bytes
    gpu.allocator.empty_cache()
    assert end.spare.cached_bytes == end.reserved_bytes - counter(gpu, "reserved_bytes", "current")


@pytest.mark.parametrize("conf", SETTINGS[:2])
@pytest.mark.parametrize("seed", range(5))
def test_a_trace_that_starts_mid_run_is_rewound(conf, seed):
    gpu, live = Gpu(total=80_000, settings=conf), []
    churn(gpu, seed, live)
    before = [counter(gpu, name, "current") for name in ("allocated_bytes", "reserved_bytes")]
    gpu.start_recording()
    gpu.allocator.native.reset_peaks()
    churn(gpu, seed + 100, live)
    device = gpu.analysis()
    assert not device.starts_empty
    assert [device.moment_at(0).allocated_bytes, device.moment_at(0).reserved_bytes] == before
    assert device.peak_allocated_bytes == counter(gpu, "allocated_bytes", "peak")
    assert device.peak_reserved_bytes == counter(gpu, "reserved_bytes", "peak")


@pytest.mark.parametrize(
    ("name", "reserved", "allocated"),
    [
        ("lm-forward", 463_470_592, 416_297_472),
        ("lm-train", 786_432_000, 695_675_904),
        ("lm-train-autocast", 1_205_862_400, 984_657_920),
        ("attention", 3_781_165_056, 3_249_144_832),
        ("cross-entropy", 1_050_673_152, 1_048_585_216),
        ("compiled-attention", 421_527_552, 402_753_536),
        ("fsdp2-three-streams", 2_866_806_784, None),
        ("segment-frees", 24_366_809_088, None),
        ("expandable-steady", 43_132_125_184, None),
        ("no-trace", 26_189_234_176, None),
    ],
)
def test_the_peaks_of_real_gpus(name, reserved, allocated):
    [device] = analyse(from_real_gpu(name))
    assert device.peak_reserved_bytes == reserved
    assert allocated in (None, device.peak_allocated_bytes)
    assert not (device.growth and device.growth.leaks)


def test_the_peak_has_a_time_a_step_and_lines():
    device = Gpu().build_model().train(3).analysis()
    assert (device.peak.step, device.peak.phase) == (2, Phase.BACKWARD)
    assert device.seconds_at(device.peak) == (device.peak.tick - 1) / 1000
    held = [(holder.site.line, holder.bytes // MIB) for holder in device.peak.holders]
    assert held == [(3, 56), (7, 40), (1, 26), (4, 26)]
    assert next(iter(device.peak.holders[0].through)).name == "MmBackward0"


def test_a_block_that_waits_for_another_stream_is_neither_allocated_nor_free():
    gpu = Gpu()
    gpu.allocator.native.streams_lag = True
    gpu.free(gpu.allocate(30))
    block = gpu.allocate(30)
    gpu.allocator.native.record_stream(block.address, 4096)
    gpu.free(block)
    end = gpu.analysis().end
    assert (end.allocated_bytes, *end.spare) == (0, 0, 0, 30 * MIB, 0)


@pytest.mark.parametrize("skipped", ["free_requested", "free_completed"])
def test_a_trace_may_leave_out_either_kind_of_free(skipped):
    gpu = Gpu().build_model().train(3)
    data = gpu.data()
    data["device_traces"] = [[e for e in data["device_traces"][0] if e["action"] != skipped]]
    [device] = analyse(from_dict(data))
    assert device.peak.kinds == gpu.analysis().peak.kinds


def test_each_device_is_analysed_apart():
    first, third = Gpu(device=0), Gpu(device=2)
    first.allocate(12), third.allocate(30)
    devices = analyse(from_dict(snapshot(first.allocator, third.allocator)))
    assert [(d.device, d.peak_allocated_bytes) for d in devices] == [(0, 12 * MIB), (2, 30 * MIB)]


def test_without_a_trace_the_final_state_is_explained():
    gpu = Gpu()
    gpu.free(gpu.allocate(100))
    gpu.allocate(12, stack(5))
    [device] = analyse(from_dict(gpu.data()["segments"]))
    assert not device.knows_peak
    assert [(h.site, h.bytes) for h in device.peak.holders] == [
        (Frame("train.py", 5, "main"), 12 * MIB)
    ]
    assert device.peak.spare.fragmented_bytes == 88 * MIB


def test_an_empty_snapshot():
    [device] = analyse(Snapshot())
    assert (device.peak_allocated_bytes, device.peak_reserved_bytes, device.growth) == (0, 0, None)


def test_the_cpus_peak_is_the_one_that_its_heap_counted():
    recorded = load(RECORDED)
    [counted] = recorded.recording.peaks
    recorded.recording = recorded.recording._replace(peaks=())
    [device] = analyse(recorded)
    assert device.peak_allocated_bytes == counted.allocated_bytes
    assert device.peak_reserved_bytes == counted.max_reserved_bytes


@pytest.mark.parametrize("events_after_peak", [-3, 40, 10**6])
def test_the_peaks_holders_outlive_the_ring(events_after_peak):
    recorded = load(RECORDED)
    [whole] = analyse(recorded)
    del recorded.traces[0][: whole.peak.tick + events_after_peak]
    recorded.recording = recorded.recording._replace(dropped_events=1)
    [cut] = analyse(recorded)
    assert (cut.peak.tick is None) == (events_after_peak > 0)
    assert cut.peak.phase is whole.peak.phase
    assert {h[:3] for h in cut.peak.holders} == {h[:3] for h in whole.peak.holders}
    assert cut.peak.kinds == pytest.approx(whole.peak.kinds, abs=64)  # the loss may differ


ADDRESSES = st.integers(0, 6).map(lambda n: n * MIB)
SIZES = st.sampled_from([0, 1, 3 * MIB, 2**63])
ACTIONS = ["alloc", "free_requested", "free_completed", "oom", "novelty"]
ACTIONS += [f"segment_{change}" for change in ("alloc", "free", "map", "unmap")]
STACKS = st.sampled_from([(), (Frame("a.py", 1, "forward"),), (Frame("", 0, ""),)])
TIMES = st.none() | st.integers(0, 9)
EVENTS = st.builds(Event, st.sampled_from(ACTIONS), ADDRESSES, SIZES, st.just(0), TIMES, STACKS)
BLOCKS = st.builds(Block, ADDRESSES, SIZES, SIZES, st.just("active_allocated"), STACKS)
SEGMENTS = st.builds(Segment, st.just(0), ADDRESSES, SIZES, st.lists(BLOCKS, max_size=3).map(tuple))


@given(st.lists(SEGMENTS, max_size=3), st.lists(EVENTS), st.sampled_from([None, Recording("cpu")]))
def test_a_snapshot_that_contradicts_itself_still_gets_a_report(segments, trace, recording):
    [device] = analyse(Snapshot(segments, [trace], recording=recording))
    assert device.end.allocated_bytes <= device.peak_allocated_bytes <= device.peak_reserved_bytes
    assert device_json(device)["events"] == device_data(device, [])["events"] == len(trace)
    show_report([device], io.StringIO())
