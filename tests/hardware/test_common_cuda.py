"""Our rules against PyTorch's private flags, evaluated afresh under the probes of each profile."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mock_gpu import hide_gpus, pretend
from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.catalog import device_profiles

FLAGS = {
    "TEST_MULTIGPU": "multi_gpu",
    "TEST_CUDNN": "cudnn",
    **{f"SM{sm}OrLater": f"sm>={sm}" for sm in (53, 60, 70, 75, 80, 89, 90, 100, 120)},
    "IS_SM89": "sm==89",
    "IS_SM90": "sm==90",
    "IS_SM100": "sm==100",
    "IS_SM10X": "sm==10x",
    "IS_SM12X": "sm==12x",
    "IS_JETSON": "jetson",
    "IS_THOR": "thor",
    "CDNA2OrLater": "cdna>=2",
    "CDNA3OrLater": "cdna>=3",
    "PLATFORM_SUPPORTS_BF16": "bf16",
    "PLATFORM_SUPPORTS_FP8": "fp8",
    "PLATFORM_SUPPORTS_MX_GEMM": "mx_gemm",
    "PLATFORM_SUPPORTS_FLASH_ATTENTION": "flash_attention",
    "PLATFORM_SUPPORTS_MEM_EFF_ATTENTION": "efficient_attention",
    "PLATFORM_SUPPORTS_CUDNN_ATTENTION": "cudnn_attention",
    "PLATFORM_SUPPORTS_FUSED_ATTENTION": "fused_attention",
    "PLATFORM_SUPPORTS_FUSED_SDPA": "fused_sdpa",
    "TEST_CUSPARSE_GENERIC": "cusparse_generic",
    "TEST_HIPSPARSE_GENERIC": "hipsparse_generic",
}
OLDEST = torch.__version__ < "2.10"


def deliberately_differs(gate, profile):
    """Where we differ from some version of PyTorch, and mean to.

    SM numbers, cuDNN and cuSPARSE are NVIDIA's alone; PyTorch reads gfx942 as SM 9.4, and calls
    MIOpen cuDNN. What the hardware only converts is emulated, as is Intel's efficient attention.
    Flash attention must be in the build, MX GEMM needs CUDA 12.8, and an unknown architecture has
    no features. `multi_gpu` counts Intel's cards too, and without a GPU `bf16` speaks of the CPU.
    """
    if profile.backend == "rocm":
        return gate.startswith("sm") or gate == "cudnn"
    if profile.backend == "xpu":
        if gate in ("flash_attention", "fused_attention"):
            return OLDEST or profile.architecture == "xe-hpg"
        always = ("fp8", "mx_gemm", "cusparse_generic", "multi_gpu", "efficient_attention")
        return gate in always or (OLDEST and gate == "bf16")
    return OLDEST and profile.name == "jetson-thor" and gate in ("thor", "jetson")


class LazyVal:
    def __init__(self, compute):
        self.compute = compute

    def __bool__(self):
        return bool(self.compute())

    def __ge__(self, other):
        return self.compute() >= other


@pytest.fixture(scope="module")
def common_cuda_code():
    path = Path(torch.__file__).parent / "testing/_internal/common_cuda.py"
    return compile(path.read_text(), path, "exec")


def pytorch_flags(code, profile, patch):
    # The real common_utils needs packages that we lack, and freezes PyTorch's global flags.
    utilities = SimpleNamespace(
        LazyVal=LazyVal,
        TEST_NUMBA=False,
        TEST_WITH_ROCM=profile.backend == "rocm",
        TEST_CUDA=profile.device_type == "cuda",
        TEST_XPU=profile.backend == "xpu",
        IS_WINDOWS=False,
        IS_MACOS=False,
    )
    patch.setitem(sys.modules, "torch.testing._internal.common_utils", utilities)
    patch.setattr(torch, "tensor", lambda *_, **__: None)
    patch.setattr(torch.backends.cudnn, "is_acceptable", lambda _: True)
    if profile.name == "jetson-thor":
        patch.setattr(torch.version, "cuda", "13.0")  # the first to call it SM 11.0
    names = {}
    exec(code, names)
    found = {flag: names[flag] for flag in FLAGS if flag in names}
    return {flag: bool(value() if callable(value) else value) for flag, value in found.items()}


@pytest.mark.parametrize(
    "profile",
    {p.architecture: p for p in device_profiles()}.values(),
    ids=lambda profile: profile.name,
)
def test_rules_agree_with_pytorch_except_where_documented(profile, common_cuda_code, monkeypatch):
    hide_gpus(monkeypatch)
    pretend(monkeypatch, profile, count=2)
    ours = Capabilities.from_profile(profile, count=2)
    theirs = pytorch_flags(common_cuda_code, profile, monkeypatch)

    assert len(theirs) >= 24
    differing = {FLAGS[f] for f, value in theirs.items() if value != bool(ours.check(FLAGS[f]))}
    assert {gate for gate in differing if not deliberately_differs(gate, profile)} == set()
    if profile.backend != "xpu" or not OLDEST:
        assert bool(ours.check("tf32")) == getattr(torch, profile.device_type).is_tf32_supported()


def test_pytorch_takes_an_amd_card_for_hopper_and_we_do_not(common_cuda_code, monkeypatch):
    profile = Capabilities.from_profile("mi300x").gpu
    pretend(monkeypatch, profile)
    assert pytorch_flags(common_cuda_code, profile, monkeypatch)["SM90OrLater"]
    assert not Capabilities.detect().check("sm>=90")
