"""What each gate asks of a device. gates.py reads their spelling."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from torchkeel.base.sizes import format_size
from torchkeel.hardware import probe
from torchkeel.hardware.answer import Answer, answer
from torchkeel.hardware.cpu import INSTRUCTION_SETS, Cpu
from torchkeel.hardware.facts import Facts
from torchkeel.hardware.features import (
    CDNA_GENERATIONS,
    cpu_feature,
    dotted,
    gpu_feature,
)
from torchkeel.hardware.profile import FEATURES, DeviceProfile
from torchkeel.hardware.software import ABSENT, Version

Test = Callable[[Version], bool]
"""The comparison in a gate. A plain number is a version of one part."""

_NVIDIA, _AMD, _INTEL = frozenset({"cuda"}), frozenset({"rocm"}), frozenset({"xpu"})
_ANY_GPU = _NVIDIA | _AMD | _INTEL
_THOR = {(10, 1), (11, 0)}  # CUDA 13 renumbered it
_JETSONS = {(5, 3), (6, 2), (7, 2), (8, 7), *_THOR}


class Question(NamedTuple):
    backends: frozenset[str]
    """The kinds of GPU that can say yes; none for a question about the host."""
    ask: Callable[[Facts], Answer]


def _of_gpu(backends: frozenset[str], ask: Callable[[Facts, DeviceProfile], Answer]) -> Question:
    def checked(facts: Facts) -> Answer:
        gpu = facts.gpu
        if gpu is None:
            return answer(False, facts.why_no_gpu)
        if gpu.backend not in backends:
            return answer(False, _vendor(gpu))
        return ask(facts, gpu)

    return Question(backends, checked)


def _of_cpu(ask: Callable[[Cpu], Answer]) -> Question:
    unknown = answer(False, "a GPU's profile says nothing about the CPU")
    return Question(frozenset(), lambda c: ask(c.cpu) if c.cpu else unknown)


def _of_either(gpu: Question, cpu: Question) -> Question:
    return Question(gpu.backends, lambda c: (cpu if c.device_type == "cpu" else gpu).ask(c))


def _vendor(gpu: DeviceProfile) -> str:
    return f"{gpu.product} is an {gpu.platform.vendor} GPU"


def _present(backends: frozenset[str]) -> Question:
    return _of_gpu(backends, lambda _, gpu: answer(True, _vendor(gpu)))


def _is_cpu(facts: Facts) -> Answer:
    return answer(facts.device_type == "cpu", f"the device is {facts.device_type}")


def sm(test: Test) -> Question:
    def ask(_: Facts, gpu: DeviceProfile) -> Answer:
        number = gpu.compute_capability or ABSENT
        return answer(test(number), f"{gpu.product} is SM {dotted(number)}")

    return _of_gpu(_NVIDIA, ask)


def sm_family(major: int) -> Question:
    # Thor is a family of its own, even under the number that CUDA 12 gave it.
    return sm(lambda number: (11 if number in _THOR else number[0]) == major)


def gfx(name: str) -> Question:
    return _of_gpu(_AMD, lambda _, gpu: answer(gpu.architecture == name, _architecture(gpu)))


def cdna(test: Test) -> Question:
    def ask(_: Facts, gpu: DeviceProfile) -> Answer:
        generation = CDNA_GENERATIONS.get(gpu.architecture)
        if generation is None:
            return answer(False, f"{_architecture(gpu)}, which is no CDNA that torchkeel knows")
        return answer(test((generation,)), f"{_architecture(gpu)}, of CDNA {generation}")

    return _of_gpu(_AMD, ask)


def _architecture(gpu: DeviceProfile) -> str:
    return f"{gpu.product} is {gpu.architecture}"


def library(name: str, test: Test = lambda _: True) -> Question:
    title, backends = LIBRARIES[name]

    def ask(facts: Facts, _: DeviceProfile) -> Answer:
        version = getattr(facts.software, name)
        if version == ABSENT:
            return answer(False, f"PyTorch has no {title} that it can use here")
        return answer(test(version), f"PyTorch has {title} {dotted(version)}")

    return _of_gpu(backends, ask)


def gpus(test: Test) -> Question:
    def ask(facts: Facts, _: DeviceProfile) -> Answer:
        count = facts.gpu_count
        return answer(test((count,)), f"there {'is 1 GPU' if count == 1 else f'are {count} GPUs'}")

    return _of_gpu(_ANY_GPU, ask)


def cores(test: Test) -> Question:
    def ask(cpu: Cpu) -> Answer:
        reason = f"the usable cores number {cpu.usable_cores} ({cpu.usable_cores_source})"
        return answer(test((cpu.usable_cores,)), reason)

    return _of_cpu(ask)


def memory(test: Test) -> Question:
    def compare(owner: str, total: int) -> Answer:
        return answer(test((total,)), f"{owner} {format_size(total)} ({total:,} bytes)")

    return _of_either(
        _of_gpu(_ANY_GPU, lambda _, gpu: compare(f"{gpu.product} has", gpu.total_memory)),
        _of_cpu(lambda cpu: compare(f"{cpu.total_memory_source} is", cpu.total_memory)),
    )


def _feature(name: str) -> Question:
    return _of_either(
        _of_gpu(_ANY_GPU, lambda c, gpu: gpu_feature(name, gpu, c.software)),
        _of_cpu(lambda cpu: cpu_feature(name, cpu)),
    )


def _fused_attention(facts: Facts, gpu: DeviceProfile) -> Answer:
    kernels = ("flash_attention", "efficient_attention", "cudnn_attention")
    answers = [gpu_feature(kernel, gpu, facts.software) for kernel in kernels]
    return next(filter(None, answers), answer(False, "; ".join(a.reason for a in answers)))


def _numba_cuda(facts: Facts, _: DeviceProfile) -> Answer:
    if facts.cpu is None:
        return answer(False, "a GPU's profile says nothing about numba")
    found = probe.numba_finds_cuda()
    return answer(found, "numba finds CUDA" if found else "numba is missing, or finds no CUDA")


def _instruction_set(name: str) -> Question:
    def ask(cpu: Cpu) -> Answer:
        present = name in cpu.instruction_sets
        return answer(present, f"the CPU {'has' if present else 'lacks'} {INSTRUCTION_SETS[name]}")

    return _of_cpu(ask)


def _amx(cpu: Cpu) -> Answer:
    if "amx_tile" not in cpu.instruction_sets:
        return answer(False, "the CPU lacks AMX")
    verdict = "allows" if cpu.amx_initialized else "refuses"
    return answer(cpu.amx_initialized, f"the CPU has AMX, whose use the operating system {verdict}")


LIBRARIES = {
    "cuda": ("CUDA", _NVIDIA),
    "cudnn": ("cuDNN", _NVIDIA),
    "rocm": ("ROCm", _AMD),
    "magma": ("MAGMA", _NVIDIA | _AMD),
}

NAMED: dict[str, Question] = {
    "cpu": Question(frozenset(), _is_cpu),
    "gpu": _present(_ANY_GPU),
    "cuda": _present(_NVIDIA | _AMD),  # the device type, which ROCm shares
    "nvidia": _present(_NVIDIA),
    "rocm": _present(_AMD),
    "xpu": _present(_INTEL),
    "multi_gpu": gpus(lambda count: count >= (2,)),
    "cudnn": library("cudnn"),
    "magma": library("magma"),
    "numba_cuda": _of_gpu(_NVIDIA, _numba_cuda),
    "jetson": sm(_JETSONS.__contains__),
    "thor": sm(_THOR.__contains__),
    **{name: _feature(name) for name in FEATURES},
    "fused_attention": _of_gpu(_ANY_GPU, _fused_attention),
    "fused_sdpa": _present(_NVIDIA),
    "cusparse_generic": _present(_NVIDIA),
    "hipsparse_generic": _present(_AMD),
    **{name: _instruction_set(name) for name in INSTRUCTION_SETS},
    "amx": _of_cpu(_amx),
}
