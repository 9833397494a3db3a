"""Sets and restores float32 precision so that both of PyTorch's APIs for it stay usable.

The older API (`allow_tf32`, `set_float32_matmul_precision`) keeps flags of its own beside the
newer tree of `fp32_precision` settings, and reading a flag raises when the two disagree. So we
write both, in agreement, and afterwards put both back as they were, in agreement or not.
"""

import contextlib
import warnings
from collections.abc import Iterator
from typing import NamedTuple

import torch

from torchkeel.testing import _torch
from torchkeel.testing._torch import Setting

_PARENTS = [("generic", "all"), ("cuda", "all"), ("mkldnn", "all")]
_LEAVES = [(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")]


class _OldFlags(NamedTuple):
    matmul: str
    cudnn: bool
    xpu: bool | None  # None in a build without XPU


@contextlib.contextmanager
def tf32_allowed(allow: bool) -> Iterator[None]:
    """Allow or forbid TF32 on GPUs. The CPU keeps full precision either way, as a reference."""
    in_force = {leaf: _torch.fp32_precision(leaf) for leaf in _LEAVES}
    written = _written_settings()
    with _without_deprecation_notice():
        flags = _take_old_flags()
    try:
        xpu = None if flags.xpu is None else allow
        _set_old_flags(_OldFlags("high" if allow else "highest", allow, xpu))
        for leaf in _LEAVES:
            _torch.set_fp32_precision(leaf, "tf32" if allow and leaf[0] == "cuda" else "ieee")
        yield
    finally:
        _set_old_flags(flags)
        for setting, precision in written.items():
            _torch.set_fp32_precision(setting, precision)
        for leaf, precision in in_force.items():
            # cuDNN starts in a state that can't be written back: its parent's, or else "tf32".
            if _torch.fp32_precision(leaf) != precision:
                _torch.set_fp32_precision(leaf, "none")


def _written_settings() -> dict[Setting, str]:
    """Each setting's own value, which shows only while its parents say "none"."""
    written = {}
    for setting in _PARENTS + _LEAVES:
        written[setting] = _torch.fp32_precision(setting)
        if setting in _PARENTS:
            _torch.set_fp32_precision(setting, "none")
    for parent in _PARENTS:
        _torch.set_fp32_precision(parent, written[parent])
    return written


def _take_old_flags() -> _OldFlags:
    """Read the older API's flags, overwriting the leaves that could make that raise."""
    for leaf in _LEAVES:
        _torch.set_fp32_precision(leaf, "ieee")
    try:
        cudnn = bool(torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # it disagrees with "ieee"
        cudnn = True
    xpu = torch.backends.mkldnn.allow_tf32 if torch.version.xpu else None
    return _OldFlags(
        torch.get_float32_matmul_precision(), cudnn, None if xpu is None else bool(xpu)
    )


def _set_old_flags(flags: _OldFlags) -> None:
    with _without_deprecation_notice():
        torch.set_float32_matmul_precision(flags.matmul)
        _torch.set_cudnn_allow_tf32(flags.cudnn)
        if flags.xpu is not None:
            _torch.set_xpu_allow_tf32(flags.xpu)


@contextlib.contextmanager
def _without_deprecation_notice() -> Iterator[None]:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Please use the new API settings")  # PyTorch 2.9
        yield
