"""The table of devices, ours and the user's, and finding one by the name that people type."""

import difflib
import os
import re
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import platformdirs

from torchkeel.base.errors import UsageError
from torchkeel.hardware.profile import DeviceProfile
from torchkeel.hardware.profile_file import read_profiles

_FILES_VARIABLE = "TORCHKEEL_DEVICES"
_MAX_NAME_LENGTH = 200

_BRANDING = re.compile(
    r"\((r|tm)\)|\b(nvidia|geforce|tesla|amd|instinct|intel|data ?center|gpu|graphics)\b"
)
_GIGABYTES = re.compile(r"\b(\d+) ?(gib|gb|g)\b")
# How a card is plugged in and what its memory is made of, which seldom tell two profiles apart.
_PACKAGING = re.compile(r"pcie|sxm\d?|hbm\de?|gddr\dx?")
_VARIANTS = {"ti", "super", "laptop", "mig"}  # an RTX 4060 is not short for an RTX 4060 Ti
_FORMS = {"pcie", "nvl", "q"}  # these may be left out, unless the card also comes in a plain form


def device_profiles() -> list[DeviceProfile]:
    """Every profile. One of the user's replaces one of ours that has the same name."""
    profiles: dict[str, DeviceProfile] = {}
    for path in [Path(__file__).with_name("devices.toml"), *user_files()]:
        profiles |= read_profiles(path, profiles)
    return list(profiles.values())


def find_profile(name: str) -> DeviceProfile:
    """The profile that `name` means: "a100-80gb", "A100 80GB" and "NVIDIA H100" all work.

    An unknown or ambiguous name is a ValueError that lists the near matches.
    """
    if len(name) > _MAX_NAME_LENGTH:
        raise UsageError(f"the name of a device can have at most {_MAX_NAME_LENGTH} characters")
    profiles = device_profiles()
    matches = _matches(name, profiles)
    if len(matches) == 1:
        return matches[0]
    if matches:
        raise UsageError(f"{name!r} could mean {_listing(matches)}; say which")
    near = _near_matches(name, profiles)
    hint = f"did you mean {_listing(near)}? " if near else ""
    raise UsageError(
        f"no device is called {name!r}; {hint}`torchkeel devices` lists them all, "
        f"and you can add your own to {_default_user_file()}"
    )


def _default_user_file() -> Path:
    return platformdirs.user_config_path("torchkeel", appauthor=False) / "devices.toml"


def user_files() -> list[Path]:
    listed = os.environ.get(_FILES_VARIABLE)
    if listed is not None:
        return [Path(os.path.expanduser(path)) for path in listed.split(os.pathsep) if path]
    return [path for path in [_default_user_file()] if os.path.exists(path)]


def _matches(name: str, profiles: list[DeviceProfile]) -> list[DeviceProfile]:
    """The profiles that fit best: by name, else by another spelling, else by some of the words."""
    key, words = _key(name), set(_words(name))
    essential = {word for word in words if not _PACKAGING.fullmatch(word)}
    return (
        [p for p in profiles if p.name == name]
        or [p for p in profiles if key and key == _key(p.name)]
        or [p for p in profiles if key and key in map(_key, _spellings(p))]
        or _described_by(words, profiles)
        or _described_by(
            essential, [p for p in profiles if not ("pcie" in words and p.nvlink_gb_per_second)]
        )
    )


def _described_by(words: set[str], profiles: list[DeviceProfile]) -> list[DeviceProfile]:
    found = [profile for profile in profiles if _is_described_by(profile, words)]
    return [p for p in found if _FORMS.intersection(_words(p.name)) <= words] or found


def _is_described_by(profile: DeviceProfile, words: set[str]) -> bool:
    own = {word for word in _words(profile.name) if not _GIGABYTES.fullmatch(word)}
    vocabulary = _vocabulary(profile)
    names_it = (words & own) - _FORMS - _VARIANTS and own & _VARIANTS <= words
    return bool(names_it) and all(_is_its_size(word, profile) for word in words - vocabulary)


def _is_its_size(word: str, profile: DeviceProfile) -> bool:
    """The size on the box, of which ECC and the driver keep up to a tenth."""
    size = _GIGABYTES.fullmatch(word)
    return size is not None and 0.88 * int(size[1]) <= profile.total_memory / 2**30 <= int(size[1])


def _near_matches(name: str, profiles: list[DeviceProfile]) -> list[DeviceProfile]:
    typed = [_key(name), "".join(word for word in _words(name) if not _GIGABYTES.fullmatch(word))]

    def likeness(profile: DeviceProfile) -> float:
        known = [*map(_key, _spellings(profile)), *_words(profile.name)[:1]]
        return max(difflib.SequenceMatcher(None, a, b).ratio() for a in typed for b in known)

    def rank(profile: DeviceProfile) -> tuple[int, int, float]:
        shared = {
            w for w in _words(profile.name) if w in _words(name) and not _GIGABYTES.fullmatch(w)
        }
        return sum(not word.isalpha() for word in shared), len(shared), likeness(profile)

    return [p for p in sorted(profiles, key=rank, reverse=True)[:4] if likeness(p) >= 0.6]


def _spellings(profile: DeviceProfile) -> tuple[str, ...]:
    return (profile.name, profile.product, *profile.aliases)


def _vocabulary(profile: DeviceProfile) -> set[str]:
    return {word for spelling in _spellings(profile) for word in _words(spelling)}


def _words(name: str) -> list[str]:
    text = unicodedata.normalize("NFKC", re.sub("[®™]", " ", name)).casefold()
    text = "".join(char for char in text if unicodedata.category(char) != "Cf")  # invisible
    text = _BRANDING.sub(" ", re.sub(r"[^\w()]+|_", " ", text))
    text = re.sub(r"(?<=\b[rg]tx)(?=\d)|(?<=\d)(?=(ti|super|xtx?)\b)", " ", text)
    return re.findall(r"\w+", _GIGABYTES.sub(r"\1gb", text))


def _key(name: str) -> str:
    return "".join(_words(name))


def _listing(profiles: Iterable[DeviceProfile]) -> str:
    *others, last = (profile.name for profile in profiles)
    return f"{', '.join(others)} or {last}" if others else last
