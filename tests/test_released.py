"""What has been released keeps working. A release wrote or read each file of data/released/.

The snapshots and results there are of program.py, with their folders hidden. They are never made
again: each later release adds a folder, named after its commit.
"""

import json
import pickle

import pytest

import interface
from interface import RELEASED
from mock_snapshot import RECORDED
from torchkeel import DeviceProfile, find_profile
from torchkeel.analysis.devices import analyse
from torchkeel.gpu_allocator.replay.session import replay
from torchkeel.snapshots.loading import load
from torchkeel.snapshots.writing import to_dict

MIB = 1 << 20


def test_no_key_option_or_name_has_disappeared():
    current = interface.current()
    lost = {owner: names - current[owner] for owner, names in interface.released().items()}
    assert {owner: names for owner, names in lost.items() if names} == {}
    for path in RELEASED.glob("*/*.json"):
        stored = set(interface.keys_in(json.loads(path.read_text()), f"{path.stem} "))
        assert {(owner, key) for owner, key in stored if key not in current[owner]} == set()


def assert_contains(whole, part, path="the snapshot"):
    if isinstance(part, dict):
        for key, value in part.items():
            assert key in whole, f"{path} has lost {key}"
            assert_contains(whole[key], value, f"{path}.{key}")
    elif isinstance(part, list | tuple):
        for index, (kept, value) in enumerate(zip(whole, part, strict=True)):
            assert_contains(kept, value, f"{path}[{index}]")
    else:
        assert whole == part, path


@pytest.mark.parametrize(
    "path",
    [RECORDED, *sorted(RELEASED.rglob("*.pickle"))],
    ids=lambda p: f"{p.parent.name}-{p.stem}",
)
def test_a_snapshot_opens_whole(path):
    assert_contains(to_dict(load(path)), pickle.loads(path.read_bytes()))


@pytest.mark.parametrize(
    ("name", "peaks", "limit"),
    [
        ("run", (9_961_600, 12 * MIB), 64 * MIB),
        ("plan", (27_001_856, 42 * MIB), 15_563_554_816),
        ("replay", (27_001_856, 42 * MIB), 15_563_554_816),
    ],
)
def test_a_snapshot_means_what_it_meant(name, peaks, limit):
    snapshot = load(RELEASED / f"{name}.pickle")
    [device] = analyse(snapshot)
    assert (device.peak_allocated_bytes, device.peak_reserved_bytes) == peaks
    assert device.limit_bytes == limit
    assert [failure.site[:2] for failure in device.out_of_memory] == [("program.py", 17)]
    if not device.is_cpu:
        [replayed] = replay(snapshot).result.devices
        assert replayed.recorded.matched == replayed.script.allocations == 29


def test_a_users_profiles_open_whole(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_DEVICES", str(RELEASED / "devices.toml"))
    assert find_profile("the one under my desk") == DeviceProfile(
        name="my-card",
        product="NVIDIA GeForce RTX 3060",
        architecture="sm_86",
        total_memory=11_776 * MIB,
        multi_processor_count=28,
        max_threads_per_multi_processor=1536,
        shared_memory_per_block_optin=101_376,
        shared_memory_per_multiprocessor=102_400,
        features={"fp8": True, "tf32": False},
        aliases=("the one under my desk",),
        sources=("torch.cuda.get_device_properties()",),
        estimated=("total_memory",),
        note="Shared with the screen.",
    )
    half = find_profile("half")
    assert (half.total_memory, half.architecture, half.estimated) == (6 << 30, "sm_86", ())


def test_the_last_releases_profiles_open(monkeypatch):
    monkeypatch.setenv("TORCHKEEL_DEVICES", str(RELEASED / "b203b2b" / "devices.toml"))
    shared = find_profile("a100-shared")
    assert (shared.total_memory, shared.architecture) == (20 << 30, "sm_80")
    assert find_profile("rtx-3070").total_memory == int(7.7 * 2**30)
