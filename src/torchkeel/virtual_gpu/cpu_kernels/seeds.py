"""Random numbers. They follow from the GPU generator's seed and offset, as Philox's do.

So seeding and saved states repeat a run, and the CPU's generator is left alone. The numbers
themselves are not those that a real GPU would draw.
"""

import hashlib

import torch

from torchkeel.virtual_gpu.bridge.native import bridge
from torchkeel.virtual_gpu.seam import card_module

_OFFSET_STEP = 4  # a Philox offset is always a multiple of four


def next_seed(generator: torch.Generator | None = None) -> int:
    if generator is None:
        card_module().init()
        generator = card_module().default_generators[bridge.current_device()]
    offset = generator.get_offset()
    generator.set_offset(offset + _OFFSET_STEP)
    digest = hashlib.blake2b(f"{generator.initial_seed()} {offset}".encode(), digest_size=4)
    return int.from_bytes(digest.digest(), "little")


def seeded(seed: int) -> torch.Generator:
    return torch.Generator("cpu").manual_seed(seed)


def host_generator(generator: torch.Generator | None) -> torch.Generator:
    if generator is not None and generator.device.type == "cpu":
        return generator
    return seeded(next_seed(generator))
