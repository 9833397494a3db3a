"""A topic is what a rank says that it came to a collective call for. All must say the same."""

import hashlib
from collections.abc import Iterable, Sequence

from torchkeel.symmetric_memory.errors import MismatchError

MAX_BYTES = 256
_MAX_LISTED = 4


def shorten(topic: str) -> str:
    """Make it fit, and keep different topics different."""
    if len(topic) <= MAX_BYTES and topic.isascii():
        return topic
    ending = f"... #{hashlib.blake2b(topic.encode(), digest_size=8).hexdigest()}"
    return topic.encode("ascii", "replace").decode()[: MAX_BYTES - len(ending)] + ending


def mismatch(topics: Sequence[str]) -> MismatchError:
    callers: dict[str, list[int]] = {}
    for rank, topic in enumerate(topics):
        callers.setdefault(topic, []).append(rank)
    calls = [f"{name_ranks(ranks)} called {topic}" for topic, ranks in callers.items()]
    return MismatchError(f"every rank must make the same call, but {_listed(calls, '; ')}")


def name_ranks(ranks: Sequence[int]) -> str:
    return f"rank{'s' * (len(ranks) > 1)} {_listed(map(str, ranks), ', ')}"


def _listed(items: Iterable[str], separator: str) -> str:
    every = list(items)
    rest = [f"and {len(every) - _MAX_LISTED} more"] if len(every) > _MAX_LISTED else []
    return separator.join(every[:_MAX_LISTED] + rest)
