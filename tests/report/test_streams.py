"""Reports tell on which stream memory was allocated, and of which rank."""

from mock_snapshot import MIB, Gpu
from torchkeel.analysis.devices import analyse
from torchkeel.report import wording
from torchkeel.report.as_json import device_json
from torchkeel.snapshots.model import Block, PeakBlock, RecordedPeak, Recording, Segment, Snapshot
from torchkeel.snapshots.parsing import from_dict
from torchkeel.snapshots.writing import to_dict

SIDE = 0x7F0012345600


def notes_on_streams(device):
    return [finding.text for finding in wording.findings(device) if "streams" in finding.title]


def test_each_stream_has_its_share_of_the_peak_whenever_its_blocks_were_made():
    gpu = Gpu()
    gpu.allocate(12, stream=SIDE)
    freed = gpu.allocate(14, stream=SIDE)
    gpu.start_recording()
    gpu.allocate(16, stream=SIDE)
    gpu.allocate(20)
    gpu.free(freed)
    device = gpu.analysis()
    assert device_json(device)["peak"]["streams"] == [
        {"stream": SIDE, "bytes": 42 * MIB},
        {"stream": 0, "bytes": 20 * MIB},
    ]
    assert notes_on_streams(device) == [
        "Peak allocated: 42.0 MiB on stream 0x7f0012345600, 20.0 MiB on the default stream."
    ]


def test_one_stream_goes_without_saying_and_many_are_summed():
    gpu = Gpu()
    gpu.allocate(1)
    assert notes_on_streams(gpu.analysis()) == []
    for stream in range(1, 6):
        gpu.allocate(1, stream=stream)
    assert notes_on_streams(gpu.analysis())[0].endswith("stream 3, 2.00 MiB on 2 other streams.")


def test_the_cpus_streams_share_segments_and_survive_a_file():
    blocks = Block(0, 64, 64, "active_allocated"), Block(64, 128, 128, "active_allocated", (), 2)
    peak = RecordedPeak(0, 1, 256, 256, 256, (PeakBlock(0, 256, 256, stream=3),))
    recording = Recording("cpu", rank=3, peaks=(peak,), world_size=64)
    snapshot = Snapshot([Segment(0, 0, 192, blocks)], [[]], recording=recording)
    data = to_dict(snapshot)
    assert ["stream" in block for block in data["segments"][0]["blocks"]] == [False, True]
    assert from_dict(data) == snapshot
    [device] = analyse(snapshot)
    assert (device.end.streams, device.peak.streams) == ({2: 128, 0: 64}, {3: 256})
    assert wording.labels([device]) == ["rank 3 of 64, cpu"]
