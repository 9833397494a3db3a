"""docs/patches.md lists every target that the code patches, and no others."""

import re
import subprocess
import sys
from fnmatch import fnmatchcase
from pathlib import Path

import pytest
import torch

from plans import plan

ROOT = Path(__file__).parents[2]
TARGET = r"[\w.*]+:[\w.*]+"

# A plan that also installs the parts that depend on Triton, on computed values, or on a library.
DECLARE_EVERYTHING = """
    import huggingface_hub.hf_api, torch
    from torchkeel import adapters, virtual_gpu
    from torchkeel.base import patching
    from torchkeel.virtual_gpu.compiler import caches, eager, inductor, interpreter, tuning

    gpu = virtual_gpu.active()
    torch.distributed.init_process_group("nccl")
    torch.cuda.init()
    for adapter in adapters.ALWAYS | adapters.FOR_PLANS:
        adapters._load(adapter, gpu)
    caches.install(), eager.install(gpu), inductor.install(gpu), interpreter.install()
    tuning.install(gpu)
    from torchkeel.virtual_gpu.vendors.intel import surface as intel
    print(*patching.declared, *(f'torch._C:{name}' for name in intel.bindings(gpu)))
"""
# It fails if `install()` changes a name in these without declaring it.
INSTALL = """
import torch, torch.distributed._symmetric_memory as symmetric, torchkeel
from torchkeel.base import patching

owners = {f"{module.__name__}:": module for module in (torch.cpu, symmetric)}
owners |= {f"torch.cpu:{n}.": getattr(torch.cpu, n) for n in ("Stream", "Event", "StreamContext")}
before = {prefix: dict(vars(owner)) for prefix, owner in owners.items()}
torchkeel.install()
changed = {
    prefix + name
    for prefix, owner in owners.items()
    for name, value in vars(owner).items()
    if value is not before[prefix].get(name)
}
assert len(changed) > 30 and changed <= patching.declared, changed - patching.declared
print(*patching.declared)
"""


@pytest.fixture(scope="module")
def patched(tmp_path_factory):
    result = plan(tmp_path_factory.mktemp("plan"), DECLARE_EVERYTHING, "--world-size", "2")
    assert result.json["ended"]["exit_status"] == 0, result.stderr
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    written_out = re.findall(rf'patching\.\w+\(\s*"({TARGET})"', source)
    installed = subprocess.check_output([sys.executable, "-c", INSTALL], text=True)
    return {*result.stdout.split(), *installed.split(), *written_out}


@pytest.fixture(scope="module")
def listed():
    rows = re.findall(r"^\|[^|]*", (ROOT / "docs/patches.md").read_text(), re.MULTILINE)
    return set(re.findall(f"`({TARGET})`", "".join(rows)))


def test_every_patch_is_listed(patched, listed):
    assert len(patched) > 130
    unlisted = [each for each in patched if not any(fnmatchcase(each, p) for p in listed)]
    assert not unlisted, f"add these to docs/patches.md: {unlisted}"


@pytest.mark.skipif(torch.version.cuda is not None, reason="the CPU wheel needs more patches")
def test_everything_listed_is_patched(patched, listed):
    assert {p for p in listed if not any(fnmatchcase(each, p) for each in patched)} == set()
