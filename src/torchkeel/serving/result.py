"""What a plan learns of a server. The fields follow the keys of the JSON."""

from dataclasses import dataclass
from typing import NamedTuple


class Spread(NamedTuple):
    mean: float
    median: float
    p99: float


@dataclass(frozen=True)
class Load:
    requests: int  # that were served to their end
    rejected: int  # for being longer than the server's limit
    offered_per_second: float | None  # None if all came at once
    served_per_second: float
    output_tokens_per_second: float
    first_token_seconds: Spread
    between_tokens_seconds: Spread | None  # None if no answer has a second token
    most_at_once: int
    preemptions: int
    is_overloaded: bool  # the queue grows for as long as requests keep coming

    @property
    def seconds_per_million(self) -> float:
        return 1e6 / self.output_tokens_per_second


@dataclass
class Server:
    """Sizes are those of one card. A figure is None if start-up didn't get that far."""

    engine: str
    max_length: int
    max_requests: int  # that its settings let it run at once
    has_started: bool = False
    weights_bytes: int | None = None
    activation_bytes: int | None = None
    graph_bytes: int | None = None
    allowance_bytes: int = 0  # for the context and the libraries, which PyTorch doesn't count
    kv_cache_bytes: int | None = None
    kv_cache_tokens: int | None = None
    max_concurrency: float | None = None  # the requests of `max_length` that the cache holds
    request_bytes: int | None = None  # in the cache, for one request of `max_length`
    refusal: str | None = None  # the engine's own words, if it lacked memory
    longest_length: int | None = None  # with which it would have started
    spare_bytes: int | None = None  # beyond what it needs to start; negative if it lacks them
    doubt_bytes: int = 0  # how far off the allowances may be
    load: Load | None = None

    @property
    def needed_bytes(self) -> int | None:
        """With a cache for just one request. It takes more if it may."""
        parts = self.weights_bytes, self.activation_bytes, self.graph_bytes, self.request_bytes
        return self.request_bytes and sum(filter(None, parts)) + self.allowance_bytes
