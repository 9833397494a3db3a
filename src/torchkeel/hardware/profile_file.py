"""Reads device profiles from TOML: ours and the user's, which have one format."""

import dataclasses
import difflib
import sys
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any

from torchkeel.base.errors import InputError
from torchkeel.base.sizes import parse_size
from torchkeel.hardware.profile import FEATURES, KINDS, PRECISIONS, DeviceProfile, is_architecture

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FORMAT_VERSION = 1
MAX_FILE_BYTES = 256 * 1024
MAX_LINE_LENGTH = 2000  # tomllib's time and memory are quadratic in the depth of a dotted key


def read_profiles(path: Path, known: Mapping[str, DeviceProfile]) -> dict[str, DeviceProfile]:
    """The profiles in a file, by name. They may be `based_on` a known one or an earlier one."""
    try:
        profiles: dict[str, DeviceProfile] = {}
        parents = dict(known)
        for name, table in _device_tables(_parse(path)).items():
            try:
                profiles[name] = parents[name] = _profile(name, table, parents)
            except ValueError as error:
                raise ValueError(f"[devices.{name}]: {error}") from None
    except OSError as error:
        raise InputError(f"can't read the device profiles {path}: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: {error}") from error
    return profiles


def _parse(path: Path) -> dict[str, Any]:
    with path.open("rb") as file:
        content = file.read(MAX_FILE_BYTES + 1)
    if len(content) > MAX_FILE_BYTES:
        raise ValueError(f"a file of profiles can hold at most {MAX_FILE_BYTES // 1024} KiB")
    if any(len(line) > MAX_LINE_LENGTH for line in content.splitlines()):
        raise ValueError(f"a line can hold at most {MAX_LINE_LENGTH} bytes")
    try:
        return tomllib.loads(content.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("this is not UTF-8 text; save it as UTF-8") from None
    except RecursionError:
        raise ValueError("its values are nested too deeply to be profiles") from None
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"this is not valid TOML: {error}") from None


def _device_tables(document: dict[str, Any]) -> dict[str, Any]:
    version = document.get("format_version")
    if type(version) is not int:
        raise ValueError(f"begin the file with the line `format_version = {FORMAT_VERSION}`")
    if version != FORMAT_VERSION:
        raise ValueError(
            f"its format_version is {version}, and this torchkeel reads {FORMAT_VERSION}; "
            "a newer file needs a newer torchkeel"
        )
    _check_keys(document, ("format_version", "devices"))
    tables = document.get("devices", {})
    if not isinstance(tables, dict) or not all(isinstance(t, dict) for t in tables.values()):
        raise ValueError("write each profile as a table: [devices.my-gpu]")
    return tables


def _profile(name: str, table: dict[str, Any], known: Mapping[str, DeviceProfile]) -> DeviceProfile:
    if not any(char.isalnum() for char in name):
        raise ValueError("a name needs a letter or a digit")
    _check_keys(table, _READERS)
    fields = {key: _read(key, value) for key, value in table.items()}
    _check_keys(fields.get("estimated", ()), _FIGURES, "figure")
    parent = fields.pop("based_on", None)
    if parent is not None:
        _check_keys([parent], known, "profile")
        return _derive(name, known[parent], fields)
    for key in ("architecture", "total_memory"):
        if key not in fields:
            raise ValueError(f"give its {key}, or a profile that it is based_on")
    return DeviceProfile(name=name, **{"product": name, **fields})


def _derive(name: str, parent: DeviceProfile, fields: dict[str, Any]) -> DeviceProfile:
    """The parent's figures, without what identifies or describes the parent alone."""
    defaults: dict[str, Any] = {"estimated": tuple(k for k in parent.estimated if k not in fields)}
    if name != parent.name:
        defaults |= {"product": name, "aliases": (), "price_per_hour": None}
    if name != parent.name or fields.keys() != {"price_per_hour"}:
        defaults |= {"sources": (), "note": f"Based on {parent.name}."}
    features = {**parent.features, **fields.get("features", {})}
    return dataclasses.replace(parent, name=name, **{**defaults, **fields, "features": features})


def _check_keys(keys: Collection[str], allowed: Collection[str], kind: str = "key") -> None:
    for key in keys:
        if key not in allowed:
            near = difflib.get_close_matches(key, allowed, n=1)
            advice = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(allowed)}"
            raise ValueError(f"unknown {kind} {key!r}; {advice}")


def _read(key: str, value: Any) -> Any:
    try:
        return _READERS[key](value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{key}: {error}") from None


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("expected a string")
    return value


def _texts(value: Any) -> tuple[str, ...]:
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise TypeError("expected a list of strings")
    return tuple(value)


def _flag(value: Any) -> bool:
    if not isinstance(value, bool):
        raise TypeError("expected true or false")
    return value


def _count(value: Any) -> int:
    if type(value) is not int or not 0 < value < 2**31:
        raise ValueError("expected a positive whole number")
    return value


def _rate(value: Any) -> float:
    if type(value) not in (int, float) or not 1e-3 <= value <= 1e7:
        raise ValueError("expected a number from 0.001 to 10,000,000, without a unit")
    return float(value)


def _rate_or_zero(value: Any) -> float:
    return 0.0 if type(value) in (int, float) and value == 0 else _rate(value)


def _kind(value: Any) -> str:
    _check_keys([_text(value)], KINDS, "kind")
    return str(value)


def _tflops(value: Any) -> dict[str, float]:
    if not isinstance(value, dict) or "float32" not in value:
        raise TypeError("expected a table with float32, such as { float32 = 30, float16 = 120 }")
    _check_keys(value, PRECISIONS, "type")
    return {name: _rate(rate) for name, rate in value.items()}


def _architecture(value: Any) -> str:
    if not is_architecture(_text(value)):
        raise ValueError(f"write it like sm_90, gfx942 or xe2-hpg, not {value!r}")
    return str(value)


def _features(value: Any) -> dict[str, bool]:
    if not isinstance(value, dict):
        raise TypeError("expected a table such as { fp8 = true }")
    _check_keys(value, FEATURES, "feature")
    return {name: _flag(flag) for name, flag in value.items()}


_FIGURES: dict[str, Callable[[Any], Any]] = {
    "total_memory": parse_size,
    "max_allocation": parse_size,
    "multi_processor_count": _count,
    "shared_memory_per_block_optin": parse_size,
    "shared_memory_per_multiprocessor": parse_size,
    "max_threads_per_multi_processor": _count,
    "tflops": _tflops,
    "memory_gb_per_second": _rate,
    "l2_cache": parse_size,
    "power_watts": _rate,
    "host_gb_per_second": _rate,
    "nvlink_gb_per_second": _rate_or_zero,
    "network_gb_per_second": _rate,
    "features": _features,
}
_READERS: dict[str, Callable[[Any], Any]] = {
    "based_on": _text,
    "product": _text,
    "kind": _kind,
    "architecture": _architecture,
    **_FIGURES,
    "is_integrated": _flag,
    "price_per_hour": _rate_or_zero,
    "aliases": _texts,
    "sources": _texts,
    "estimated": _texts,
    "note": _text,
}
