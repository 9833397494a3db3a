"""This process's place in a distributed job, from the variables that torchrun and the like set."""

import os


def own_rank() -> int | None:
    return _number("RANK")


def rank_count() -> int | None:
    return _number("WORLD_SIZE")


def own_node() -> int | None:
    return _number("GROUP_RANK")


def node_count() -> int | None:
    return _number("GROUP_WORLD_SIZE")


def local_rank_count() -> int | None:
    return _number("LOCAL_WORLD_SIZE") or None


def restart_count() -> int | None:
    return _number("TORCHELASTIC_RESTART_COUNT")


def _number(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() and len(text) < 10 else None
