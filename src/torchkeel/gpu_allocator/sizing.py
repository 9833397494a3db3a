"""How a request is rounded, and how large a segment it asks the driver for.

The compiled allocator is given these sizes. The functions serve those who only read a trace.
"""

from torchkeel.gpu_allocator.settings import MIB, NO_DIVISIONS, Settings
from torchkeel.snapshots.statistics import SMALL_POOL_LIMIT

MIN_BLOCK = 512
SMALL_SEGMENT = 2 * MIB
OWN_SEGMENT_FROM = 10 * MIB


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def block_size(requested: int, settings: Settings) -> int:
    multiple = MIN_BLOCK
    if settings.divisions is not NO_DIVISIONS:
        power = requested.bit_length() - 1
        divisions = settings.divisions[min(max(power - 20, 0), len(NO_DIVISIONS) - 1)]
        if divisions > 1 and requested > MIN_BLOCK * divisions:
            multiple = (1 << power) // divisions
    return -(-requested // multiple) * multiple


def segment_size(size: int, settings: Settings) -> int:
    if size <= SMALL_POOL_LIMIT:
        return SMALL_SEGMENT
    if size < OWN_SEGMENT_FROM:
        return settings.large_segment_size
    return round_up(size, SMALL_SEGMENT)


def page_size(small: bool, settings: Settings) -> int:
    """The step by which an expandable segment grows and shrinks."""
    return SMALL_SEGMENT if small else settings.large_segment_size
