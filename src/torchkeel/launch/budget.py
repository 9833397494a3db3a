"""`--divide-among-ranks`: the limit is the machine's, and each local rank takes an equal part."""

from torchkeel.base.ranks import local_rank_count
from torchkeel.base.sizes import format_size
from torchkeel.cpu import limits
from torchkeel.hardware.host_memory import total_memory


def take_share() -> bool:
    """False if this process is not one of several, as far as it knows."""
    ranks, whole = local_rank_count(), limits.current()
    if ranks is None:
        return False
    # "auto" has no size. It goes on watching the host, and the share stops one rank taking all.
    total = total_memory(limits.ROOT)
    budget = whole.bytes or total.bytes
    origin = f"1/{ranks} of the local ranks' {format_size(budget)}: {whole.origin or total.source}"
    fraction = whole.fraction and whole.fraction / ranks
    limits.apply(whole._replace(bytes=budget // ranks, origin=origin, fraction=fraction))
    return True
