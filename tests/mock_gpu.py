"""Makes PyTorch's own probes answer as the card of a profile would. It computes nothing."""

import contextlib
import itertools
import threading
from types import SimpleNamespace

import torch

from torchkeel.hardware.capabilities import Capabilities
from torchkeel.hardware.catalog import find_profile


def pretend(patch, profile, count=1):
    """`patch` is a pytest MonkeyPatch."""
    profile = find_profile(profile) if isinstance(profile, str) else profile
    software = Capabilities.from_profile(profile).software
    module = getattr(torch, profile.device_type)
    properties = _properties(profile)
    patch.setattr(module, "is_available", lambda: True)
    patch.setattr(module, "device_count", lambda: count)
    patch.setattr(module, "current_device", lambda: 0)
    patch.setattr(module, "get_device_properties", lambda device=None: properties)
    if profile.backend != "xpu":
        number = (properties.major, properties.minor)
        patch.setattr(module, "get_device_capability", lambda device=None: number)
    versions = {
        "cuda": ("cuda", ".".join(map(str, software.cuda))),
        "rocm": ("hip", ".".join(map(str, software.rocm)) + ".51831-a3e329ad8"),
        "xpu": ("xpu", "20250201"),
    }
    for name in ("cuda", "hip", "xpu"):
        patch.setattr(torch.version, name, None)
    patch.setattr(torch.version, *versions[profile.backend])
    cudnn = {"cuda": 91002, "rocm": 3005000, "xpu": None}[profile.backend]
    patch.setattr(torch.backends.cudnn, "version", lambda: cudnn)
    has_flash = profile.backend != "xpu"
    patch.setattr(torch.backends.cuda, "is_flash_attention_available", lambda: has_flash)


def hide_gpus(patch):
    for module in (torch.cuda, torch.xpu):
        patch.setattr(module, "is_available", lambda: False)
        patch.setattr(module, "device_count", lambda: 0)


def _properties(profile):
    common = {"name": profile.product, "total_memory": profile.total_memory}
    if profile.backend == "xpu":
        return SimpleNamespace(
            **common,
            gpu_subslice_count=profile.multi_processor_count,
            has_bfloat16_conversions=profile.features["bf16"],
            has_subgroup_matrix_multiply_accumulate=profile.features["tf32"],
            has_subgroup_2d_block_io=profile.architecture != "xe-hpg",
        )
    digits = profile.architecture.removeprefix("gfx")  # ROCm reports gfx942 as 9.4
    major, minor = profile.compute_capability or (int(digits[:-2]), int(digits[-2]))
    suffix = ":sramecc+:xnack-"
    return SimpleNamespace(
        **common,
        major=major,
        minor=minor,
        gcnArchName=profile.architecture + suffix if profile.backend == "rocm" else profile.product,
        multi_processor_count=profile.multi_processor_count,
    )


def pretend_streams(patch, module, count=1):
    """Gives `torch.cuda` or `torch.xpu` streams and events. Returns the card's state.

    Its events are pending until `card.idle` is set, and `card.log` lists what it was told.
    """
    kind = module.__name__.removeprefix("torch.")
    card = SimpleNamespace(idle=threading.Event(), log=[], index=0, stream_id=0)
    ids = itertools.count(1)

    class Event:
        query = staticmethod(card.idle.is_set)
        synchronize = staticmethod(card.idle.wait)

        def __init__(self, enable_timing=False, blocking=False):
            self.enable_timing = enable_timing

    class Stream:
        def __init__(self, device=None, priority=0, *, stream_id=None, **others):
            self.device_index = others["device_index"] if others else device.index
            self.device, self.device_type = torch.device(kind, self.device_index), kind
            self.stream_id = next(ids) if stream_id is None else stream_id
            self.priority = priority

        def wait_stream(self, other):
            card.log.append(f"{self.stream_id} waits for {other.stream_id}")

        def record_event(self, event):
            card.log.append(f"{self.stream_id} records")

        def synchronize(self):
            card.idle.wait()

    @contextlib.contextmanager
    def stream(selected):
        previous, card.stream_id = card.stream_id, selected.stream_id
        yield
        card.stream_id = previous

    functions = {
        "Event": Event,
        "Stream": Stream,
        "stream": stream,
        "current_stream": lambda device: Stream(device, stream_id=card.stream_id),
        "synchronize": lambda device: card.idle.wait(),
        "init": lambda: None,
        "is_available": lambda: True,
        "device_count": lambda: count,
        "current_device": lambda: card.index,
        "set_device": lambda device: setattr(card, "index", device.index),
    }
    for name, function in functions.items():
        patch.setattr(module, name, function)
    return card
