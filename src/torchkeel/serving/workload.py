"""Reads `--requests`: a shape and a rate, or a trace in a format of vLLM's benchmark."""

import csv
import itertools
import json
import math
import os
import random
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from torchkeel.base.errors import InputError, UsageError

MAX_REQUESTS, MAX_OUTPUT_TOKENS = 20_000, 5_000_000  # of a file: about a minute of scheduling
_MAX_TOKENS, _MAX_FILE_BYTES = 10**8, 64 << 20
_ROUND = 50  # arrivals, whose mean rate is exactly the one asked for
_SHAPE = re.compile(r"([^:/]*):([^:/]*)")
_FORMS = "write PROMPT:OUTPUT@RATE, such as 2000:300@5, or name a file of requests"
# The time, the prompt's tokens and the output's, in a timed trace and in BurstGPT.
_COLUMNS = (
    ("timestamp", "input_length", "output_length"),
    ("timestamp", "request tokens", "response tokens"),
)


class Arrival(NamedTuple):
    seconds: float
    prompt_tokens: int
    output_tokens: int
    chunks: tuple[int, ...] = ()  # prompts that begin with the same ones share a prefix


@dataclass(frozen=True)
class Workload:
    text: str
    requests: tuple[Arrival, ...]
    endless_rate: float | None = None  # at which the only request comes again and again

    @property
    def rate(self) -> float | None:
        span = self.requests[-1].seconds
        return self.endless_rate or ((len(self.requests) - 1) / span if span else None)

    def arrivals(self) -> Iterator[Arrival]:
        if self.endless_rate is None:
            return iter(self.requests)
        return (self.requests[0]._replace(seconds=each) for each in _poisson(self.endless_rate))


def parse_workload(text: str) -> Workload:
    """`PROMPT:OUTPUT@RATE`, `FILE`, or `FILE@RATE` for a file's requests at another pace."""
    if os.path.exists(path := os.path.expanduser(text)):
        return Workload(text, _read(path, None))
    head, has_rate, tail = text.rpartition("@")
    if has_rate and os.path.exists(path := os.path.expanduser(head)):
        return Workload(text, _read(path, _rate(tail)))
    if not (shape := _SHAPE.fullmatch(head if has_rate else text)):
        raise UsageError(f"there is no file {head or text!r}: {_FORMS}")
    if not has_rate:
        raise UsageError(f"{text!r} lacks the requests a second: {_FORMS}")
    try:
        prompt, output = (_tokens(each, least=1) for each in shape.groups())
    except ValueError as error:
        raise UsageError(f"{error}: {_FORMS}") from None
    return Workload(text, (Arrival(0, prompt, output),), _rate(tail))


def _poisson(rate: float) -> Iterator[float]:
    """Random arrivals, as in vLLM's benchmark, and the same ones in every plan."""
    chance, now = random.Random(0), 0.0
    while True:
        gaps = [chance.expovariate(1) for _ in range(_ROUND)]
        scale = _ROUND / rate / sum(gaps)
        for gap in gaps:
            yield now
            now += gap * scale


def _rate(text: str) -> float:
    try:
        rate = float(text.strip().removesuffix("/s"))
    except ValueError:
        rate = math.nan
    if not 1e-6 <= rate <= 1e6:
        raise UsageError(f"{text!r} is not a number of requests a second, such as 5 or 0.5")
    return rate


def _tokens(value: object, least: int = 0) -> int:
    """Tools that save tables write 300 as 300.0. But 2.000 may mean two thousand."""
    digits = str(value).strip().removesuffix(".0")
    if not (digits.isdecimal() and len(digits) < 19 and least <= int(digits) <= _MAX_TOKENS):
        raise ValueError(f"{value!r:.40} is not a number of tokens in plain digits")
    return int(digits)


def _read(path: str, rate: float | None) -> tuple[Arrival, ...]:
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise InputError(f"can't read {path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"can't read {path}: save it as UTF-8 text") from None
    found = [] if text[_MAX_FILE_BYTES:] else list(_arrivals(path, text))
    is_long = found[MAX_REQUESTS:] or sum(each.output_tokens for each in found) > MAX_OUTPUT_TOKENS
    if is_long or text[_MAX_FILE_BYTES:]:
        raise InputError(
            f"{path} is too long: a plan takes {MAX_REQUESTS:,} requests, {MAX_OUTPUT_TOKENS:,} "
            "output tokens and 64 MiB at most. Keep a part of it, as `head` does"
        )
    if not found:
        raise InputError(f"{path} holds no request with a prompt and an output")
    found.sort(key=lambda each: each.seconds)
    times: Iterable[float] = [each.seconds - found[0].seconds for each in found]
    if rate and (span := max(times)):
        times = [each * (len(found) - 1) / rate / span for each in times]
    elif rate:
        times = _poisson(rate)
    return tuple(each._replace(seconds=at) for each, at in zip(found, times, strict=False))


def _arrivals(path: str, text: str) -> Iterator[Arrival]:
    is_json = text.lstrip().startswith(("{", "["))
    header: list[str] = []
    numbered = (each for each in enumerate(text.split("\n"), 1) if each[1].strip(", \t"))
    for number, line in itertools.islice(numbered, 10 * MAX_REQUESTS):
        try:
            if not (is_json or header):
                _columns(header := next(csv.reader([line])))
                continue
            if is_json:
                row = json.loads(line)
            elif len(cells := next(csv.reader([line]))) == len(header):
                row = dict(zip(header, cells, strict=True))
            else:
                raise ValueError(f"it has {len(cells)} cells, and the header {len(header)}")
            arrival = _arrival(row if isinstance(row, dict) else {})
        except (json.JSONDecodeError, RecursionError):
            raise InputError(f"{path}, line {number}: write one JSON object a line") from None
        except (ValueError, TypeError, OverflowError, csv.Error) as error:
            raise InputError(f"{path}, line {number}: {error}") from None
        if arrival.prompt_tokens and arrival.output_tokens:  # BurstGPT lists failures with 0
            yield arrival


def _columns(names: Iterable[str]) -> list[str]:
    """Those of the time, the prompt and the output, as this file spells them."""
    spellings = {name.strip().lower(): name for name in names}
    for columns in _COLUMNS:
        if spellings.keys() >= set(columns):
            return [spellings[name] for name in columns]
    raise ValueError(
        "a request needs timestamp, input_length and output_length; or, between commas, "
        "BurstGPT's columns Timestamp, Request tokens and Response tokens"
    )


def _arrival(row: Mapping[str, Any]) -> Arrival:
    time, prompt, output = (row[name] for name in _columns(row))
    if not re.fullmatch(r"\s*-?\d{1,18}(\.\d*)?([eE][-+]?\d\d?)?\s*", str(time)):
        raise ValueError(f"the timestamp {time!r:.40} is not a number of seconds")
    chunks = row.get("hash_ids") or []
    if not (isinstance(chunks, list) and all(isinstance(each, int) for each in chunks)):
        raise ValueError("hash_ids must be a list of whole numbers")
    return Arrival(float(time), _tokens(prompt), _tokens(output), tuple(chunks))
