"""Reads the options of `torchkeel plan` that ask for more than one plan."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import TypeVar

from torchkeel.base.errors import UsageError
from torchkeel.cli.options import parse_count
from torchkeel.hardware.catalog import device_profiles, find_profile
from torchkeel.hardware.profile import KINDS, DeviceProfile
from torchkeel.plan.search.question import Range

Value = TypeVar("Value")

_OTHER_WORDS = {"all": "nvidia", "mig": "slice", "datacenter": "data-center"}


def parse_devices(text: str) -> list[DeviceProfile]:
    names = [name for name in text.split(",") if name.strip()] or [text]
    return list(
        dict.fromkeys(card for name in names for card in _group(name) or [find_profile(name)])
    )


def _group(name: str) -> list[DeviceProfile]:
    """A vendor's whole cards, or NVIDIA's of one kind. Smallest first."""
    word = "-".join(name.lower().split())
    word = _OTHER_WORDS.get(word, word)

    def belongs(card: DeviceProfile) -> bool:
        vendor = card.platform.vendor.lower()
        if word in KINDS:
            return (card.kind, vendor) == (word, "nvidia")
        return vendor == word and card.kind not in ("laptop", "slice") and not card.is_integrated

    return sorted(filter(belongs, device_profiles()), key=lambda card: card.total_memory)


def parse_largest(text: str) -> Range:
    name, has_bounds, bounds = text.partition("=")
    if not has_bounds:
        return Range(_name(name))
    low, has_dots, high = map(
        str.strip, bounds.replace("\N{HORIZONTAL ELLIPSIS}", "..").partition("..")
    )
    if not has_dots:
        raise UsageError(f"write the range as {_name(name)}=LOW..HIGH, such as 1..512")
    whole = Range(_name(name))
    found = Range(
        whole.name,
        parse_count(low) if low else whole.low,
        parse_count(high) if high else whole.high,
    )
    if found.low > found.high:
        raise UsageError(f"the range {bounds} is empty: put the lower end first")
    return found


def parse_varied(text: str) -> tuple[str, list[str]]:
    name, _, values = text.partition("=")
    if not values.strip(", "):
        raise UsageError(f"give {_name(name)} its values, as in {_name(name)}=A,B")
    return _name(name), list(dict.fromkeys(value.strip() for value in values.split(",")))


def parse_price(text: str) -> tuple[str, float]:
    card, _, amount = text.rpartition("=")
    try:
        price = float(amount.strip().removesuffix("/h").strip("$€£ "))
    except ValueError:
        price = math.nan
    if not (card and 0 <= price < math.inf):
        raise UsageError(f"{text!r} is not a card and its price for an hour, such as l4=0.80")
    return find_profile(card).name, price


def once_each(option: str, pairs: Sequence[tuple[str, Value]]) -> dict[str, Value]:
    names = [name for name, _ in pairs]
    if twice := next((name for name in names if names.count(name) > 1), None):
        raise UsageError(f"{option} is given twice for {twice}")
    return dict(pairs)


def check_prices(priced: Iterable[str], profiles: Sequence[DeviceProfile]) -> None:
    if unused := set(priced) - {profile.name for profile in profiles}:
        raise UsageError(f"--price is given for {min(unused)}, but --device doesn't name that card")


def _name(text: str) -> str:
    name = text.strip().removeprefix("{").removesuffix("}")
    if not re.fullmatch(r"\w[\w.-]*", name):
        raise UsageError(f"{text!r} is not a name: use letters, digits, _ and -, such as batch")
    return name
