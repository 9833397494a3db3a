import os


def own_rank() -> int | None:
    """This process's rank, if torchrun or the like gave it one."""
    rank = os.environ.get("RANK", "")
    return int(rank) if rank.isdecimal() else None
