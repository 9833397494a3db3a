import dataclasses
import os

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mock_gpu import hide_gpus, pretend
from mock_host import MockHost
from processes import python
from torchkeel.base.errors import UsageError
from torchkeel.hardware import _torch, software
from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.catalog import device_profiles
from torchkeel.hardware.cpu import detect_cpu, usable_cores
from torchkeel.hardware.gates import parse_gate
from torchkeel.hardware.probe import GFX_OVERRIDE
from torchkeel.hardware.profile import FEATURES, DeviceProfile
from torchkeel.hardware.questions import NAMED
from torchkeel.hardware.software import Software

PROFILES = device_profiles()
COMPARISONS = ["sm>=80", "sm==10x", "gfx942", "cdna>=2", "memory>=40GiB", "cudnn>=9", "rocm>=6"]


def passing(gate):
    return {name for name in SAMPLE if Capabilities.from_profile(name).check(gate)}


def card(architecture, **fields):
    return DeviceProfile(name="x", product="X", architecture=architecture, total_memory=1, **fields)


def with_cpu(*sets, amx_initialized=False):
    changes = {"instruction_sets": frozenset(sets), "amx_initialized": amx_initialized}
    return Capabilities(cpu=dataclasses.replace(detect_cpu(), **changes))


SAMPLE = {
    *("t4", "v100-16gb", "l4", "b200", "b300", "rtx-5090", "jetson-orin", "jetson-thor"),
    *("mi250x", "mi300x", "rx-7900-xtx", "max-1550", "arc-b580", "arc-a770"),
}
BLACKWELL = {"b200", "b300", "rtx-5090", "jetson-thor"}


@pytest.mark.parametrize(
    ("gate", "names"),
    [
        ("sm>=100", BLACKWELL),
        ("SM >= 10.0", BLACKWELL),
        ("sm==10x", {"b200", "b300"}),
        ("sm==100", {"b200"}),
        ("sm==7x", {"t4", "v100-16gb"}),
        ("sm<75", {"v100-16gb"}),
        ("sm==89", {"l4"}),
        ("jetson", {"jetson-orin", "jetson-thor"}),
        ("gfx942", {"mi300x"}),
        ("cdna>=2", {"mi250x", "mi300x"}),
        ("xpu", {"max-1550", "arc-b580", "arc-a770"}),
        ("memory>=150GiB", {"b200", "b300", "mi300x"}),
        ("flash_attention", SAMPLE - {"t4", "v100-16gb", "arc-a770"}),
        ("efficient_attention", SAMPLE - {"max-1550", "arc-b580", "arc-a770"}),
    ],
)
def test_gates_pick_out_profiles(gate, names):
    assert passing(gate) == names


def test_a_family_holds_its_later_members_but_not_thor():
    assert Capabilities.from_profile(card("sm_103")).check("sm==10x")
    assert not Capabilities.from_profile(card("sm_103")).check("sm==100")
    thor_under_cuda_12 = Capabilities.from_profile(card("sm_101"))
    assert thor_under_cuda_12.check("thor")
    assert not thor_under_cuda_12.check("sm==10x")


def test_emulated_is_not_native():
    found = Capabilities.from_profile("t4").check("bf16")
    assert not found
    assert found.support == "emulated"
    assert "Tesla T4 is SM 7.5" in found.reason


def test_memory_is_what_pytorch_reports_not_what_the_box_says():
    a100 = Capabilities.from_profile("a100-40gb")
    assert a100.check("memory>=40GB")
    assert "39.4 GiB" in a100.check("memory>=40GiB").reason
    assert not a100.check("memory>=40GiB")


@pytest.mark.parametrize(
    ("gate", "holds"),
    [("cudnn==9", True), ("cudnn>9", False), ("cudnn>=9.9", True), ("cuda<12.10", True)],
)
def test_versions_compare_by_the_parts_that_were_written(gate, holds):
    assert bool(Capabilities.from_profile("h100").check(gate)) == holds


@pytest.mark.parametrize(
    ("architecture", "feature", "lacking", "remedy"),
    [
        ("sm_100", "mx_gemm", Software(cuda=(12, 6)), "CUDA 12.8"),
        ("sm_90", "cudnn_attention", Software(cudnn=(8, 9, 7)), "cuDNN 9"),
        ("sm_90", "flash_attention", Software(flash_attention=False), "built without"),
        ("gfx950", "mx_gemm", Software(rocm=(6, 4)), "ROCm 7.0"),
        ("gfx1151", "flash_attention", Software(rocm=(7, 0)), "ENABLE_EXPERIMENTAL=1"),
    ],
)
def test_able_hardware_still_needs_its_software(architecture, feature, lacking, remedy):
    able = Capabilities.from_profile(card(architecture))
    enough = dataclasses.replace(able.software, experimental_rocm_attention=True)
    assert dataclasses.replace(able, software=enough).check(feature)
    found = dataclasses.replace(able, software=lacking).check(feature)
    assert not found
    assert remedy in found.reason


@pytest.mark.parametrize("architecture", ["sm_130", "gfx1400"])
@pytest.mark.parametrize("feature", FEATURES)
def test_unknown_hardware_answers_no_and_says_so(architecture, feature):
    found = Capabilities.from_profile(card(architecture)).check(feature)
    assert found.support == "no"
    assert "doesn't know" in found.reason


def test_a_users_profile_teaches_the_probe_a_new_card(monkeypatch, tmp_path):
    pretend(monkeypatch, card("sm_130"))
    assert not Capabilities.detect().check("fp8")
    (file := tmp_path / "devices.toml").write_text(
        'format_version = 1\n[devices.x]\nproduct = "X"\narchitecture = "sm_130"\n'
        "total_memory = 1\nfeatures = { fp8 = true }"
    )
    monkeypatch.setenv("TORCHKEEL_DEVICES", str(file))
    assert Capabilities.detect().check("fp8")


@pytest.mark.parametrize("profile", PROFILES, ids=lambda profile: profile.name)
def test_a_real_card_answers_as_its_profile_does(profile, monkeypatch):
    hide_gpus(monkeypatch)
    pretend(monkeypatch, profile)
    monkeypatch.setattr(torch, "__version__", "2.13.0")
    real, described = Capabilities.detect(), Capabilities.from_profile(profile)
    for gate in map(parse_gate, [*NAMED, *COMPARISONS]):
        if gate.question.backends and gate.text not in ("numba_cuda", "magma"):
            assert gate.check(real).support == gate.check(described).support, gate
        assert gate.check(real).reason


def test_the_environment_overrides_an_amd_architecture(monkeypatch):
    pretend(monkeypatch, "mi250x")
    monkeypatch.setenv(GFX_OVERRIDE, "gfx942:sramecc+")
    assert Capabilities.detect().check("gfx942")
    monkeypatch.setenv(GFX_OVERRIDE, "sm_90")
    with pytest.raises(UsageError, match=GFX_OVERRIDE):
        Capabilities.detect()


def test_a_missing_gpu_is_not_answered_for_by_the_cpu(monkeypatch):
    hide_gpus(monkeypatch)
    assert Capabilities.detect().check("memory>=1MiB")
    for device in ("cuda", "xpu", "meta"):
        assert not Capabilities.detect(device).check("memory>=1MiB")
        assert Capabilities.detect(device).check("bf16").support == "no"
    pretend(monkeypatch, "t4")
    assert "the last one is cuda:0" in Capabilities.detect("cuda:1").check("cuda").reason
    assert not Capabilities.detect("cpu").check("cuda")


@pytest.mark.parametrize(
    ("number", "version"), [(91002, (9, 10, 2)), (8907, (8, 9, 7)), (None, (0, 0))]
)
def test_cudnn_numbers_its_versions_in_two_ways(number, version, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: number)
    assert software.cudnn_version() == version


def test_versions_are_tuples(monkeypatch):
    pretend(monkeypatch, "mi300x")
    monkeypatch.setattr(torch.__config__, "show", lambda: "  - Magma 2.9.0\n  - Build settings")
    assert software.rocm_version() == (7, 0, 51831)
    assert software.magma_version() == (2, 9, 0)
    assert software.cuda_version() == software.cudnn_version() == (0, 0)


@pytest.mark.skipif(not os.path.exists("/proc/cpuinfo"), reason="compares with Linux's view")
def test_pytorchs_private_cpu_probes_agree_with_the_kernel():
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().split())
    names = {"avx2": "avx2", "avx512": "avx512f", "vnni": "avx512_vnni"}
    found = _torch.x86_instruction_sets()
    assert found & names.keys() == {ours for ours, theirs in names.items() if theirs in flags}
    assert _torch.initialize_amx() == ("amx_tile" in flags)


def test_amx_needs_the_operating_systems_consent():
    assert with_cpu("amx_tile").check("amx_tile")
    assert "refuses" in with_cpu("amx_tile").check("amx").reason
    assert not with_cpu("amx_tile").check("amx")
    assert with_cpu("amx_tile", amx_initialized=True).check("amx")


def test_a_cpu_has_native_or_emulated_bf16():
    assert with_cpu("avx512_bf16").check("bf16")
    assert with_cpu("avx512").check("bf16").support == "emulated"


@pytest.mark.parametrize(
    ("own", "parent", "cores"),
    [("max 100000", "max 100000", 48), ("250000 100000", "max 1", 2), ("max 1", "5000 10000", 1)],
)
def test_usable_cores_obey_affinity_and_every_enclosing_quota(
    own, parent, cores, tmp_path, monkeypatch
):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(48), raising=False)
    host = MockHost(tmp_path)
    host.join(2, "/pod/job")
    host.write("sys/fs/cgroup/pod/job/cpu.max", own)
    host.write("sys/fs/cgroup/pod/cpu.max", parent)
    found = usable_cores(tmp_path)
    assert found.cores == cores
    assert ("affinity" if cores == 48 else "quota") in found.source


@pytest.mark.parametrize(("quota", "cores"), [(300000, 3), (-1, 64)])
def test_usable_cores_under_cgroup_v1(quota, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    host = MockHost(tmp_path)
    host.write("proc/self/cgroup", "3:cpu,cpuacct:/job")
    host.write("proc/self/mountinfo", "30 20 0:26 / /cg rw - cgroup cgroup rw,cpu,cpuacct")
    host.write("cg/job/cpu.cfs_quota_us", quota)
    host.write("cg/job/cpu.cfs_period_us", 100000)
    assert usable_cores(tmp_path).cores == cores


@pytest.mark.parametrize(
    ("gate", "advice"),
    [
        ("cdua", "did you mean 'cuda'"),
        ("flash-attention", "did you mean 'flash_attention'"),
        ("sm>=8", "sm>=80"),
        ("sm>=10", "sm>=80"),
        ("sm80", "sm>=80"),
        ("sm>=10x", "sm==10x"),
        ("sm=90", "sm==100"),
        ("cudnn>=90100", "cudnn>=9"),
        ("gfx94", "gfx942"),
        ("memory>=lots", "not a size"),
        ("memory>=40", "unit"),
        ("cuda and bf16", "argument of its own"),
        ("", "the gates are"),
        (80, "a gate is a string"),
    ],
)
def test_a_misspelt_gate_is_an_error_with_advice(gate, advice):
    with pytest.raises(ValueError, match=advice):
        Capabilities.from_profile("h100").check(gate)


@given(
    st.text(max_size=20)
    | st.from_regex(r"(sm|cuda|memory|gpus|gfx)[<>=!]{0,2}[\dx.]{0,5}", fullmatch=True)
)
def test_any_text_is_answered_or_refused(text):
    try:
        gate = parse_gate(text)
    except UsageError:
        return
    assert gate.check(Capabilities.from_profile(PROFILES[0])).reason


def test_a_profile_is_judged_without_pytorch():
    python("""
        import sys
        from torchkeel.hardware.capabilities import Capabilities
        assert Capabilities.from_profile("h100").check("fp8")
        assert "torch" not in sys.modules
    """)
