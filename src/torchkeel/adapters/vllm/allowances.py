"""What a vLLM process takes outside PyTorch. benchmarks/serving/allowances.py derives these
from the logs of Llama models on H100s, and checks them on the other models' logs.
"""

from typing import NamedTuple

from torchkeel.hardware.profile import DeviceProfile

_MIB = 1 << 20
_MEASURED_THREADS = 132 * 2048

GRAPH_BYTES_PER_KERNEL = 25_500  # the driver's own record of a captured kernel


class Allowances(NamedTuple):
    context: int  # when it first measures the free memory
    growth: int  # by the end of its trial batch, which comes out of the cache
    doubt: int


ONE_CARD = Allowances(522 * _MIB, 256 * _MIB, 256 * _MIB)
TENSOR_PARALLEL = Allowances(1556 * _MIB, 2171 * _MIB, 1024 * _MIB)


def allowances_for(profile: DeviceProfile, cards: int) -> Allowances:
    """One card's share is mostly the stacks of its threads. The rest is buffers for collectives."""
    threads = profile.multi_processor_count * profile.max_threads_per_multi_processor
    change = (threads or _MEASURED_THREADS) / _MEASURED_THREADS - 1
    context, growth, doubt = ONE_CARD if cards == 1 else TENSOR_PARALLEL
    return Allowances(
        context + int(change * ONE_CARD.context), growth + int(change * ONE_CARD.growth), doubt
    )
