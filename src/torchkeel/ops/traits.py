"""The private part of an entry: how the virtual GPU has to treat a built-in operator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from torchkeel.timing.work import Pattern


@dataclass(slots=True)
class Traits:
    is_copy: bool = False
    """It writes `src` to `self`, which may be on another device."""
    route: Literal["bridge", "cpu", "python"] | None = None
    """What serves its CUDA key, where that doesn't follow from the kernels that it has."""
    foreach: Literal["map", "reduce"] | None = None
    """One kernel handles lists of tensors. Each result is shaped like its input, or is a scalar."""

    # What its schema leaves out.
    mixes_devices: bool = False
    """It takes some tensors on the host. Others need all of them on one device, scalars aside."""
    overwrites_self: bool = False
    """It works in place, and does not read what it replaces."""
    updates_statistics: bool = False
    """In training, it writes `running_mean` and `running_var`."""
    uses_cudnn_workspace: bool = False
    check_limits: Callable[[Any], None] | None = None
    """Given the arguments by name, it raises the card's error if they are too large to launch."""

    # How it is timed, if it has no cost rule.
    pattern: Pattern | None = None
    """The kind of memory-bound kernel that it is, if not an elementwise one."""
    has_unknown_cost: bool = False

    # How its values are computed.
    cpu_kernel: Callable[..., Any] | None = None
    """Our own, for an operator that only CUDA has, or whose CUDA kernel accepts more."""
    mixes_precisions: bool = False
    """CUDA mixes halves with float statistics where the CPU doesn't, so the CPU gets floats."""
    is_check: bool = False
    """Its purpose is to raise an error on bad values."""

    # How its values are invented.
    typical_value: Callable[[Any], Any] | None = None
    """For a fill, what a typical element is afterwards, given the arguments by name."""
    chooses_positions: bool = False
    """It chooses positions by the values of `self`, and returns them last."""
    rounds: bool = False
    """Its results are whole numbers, which programs use as they use integers."""
    selects_branch: bool = False
    """It takes each element from `self` or from `other`, by `condition`."""
    flags_overflow: bool = False
    """The last tensor that it writes is a flag, which stays zero while values are finite."""
    returns_error_codes: bool = False
    """It is a solver, whose integer results are zero when it succeeds."""
    keeps_uniform: bool = False
    """Like a pointwise operator, it gives for a uniform tensor what it gives for one element."""
    takes_masks: bool = False
    """Its `indices` may be masks, which it turns into positions."""
    upper_bound: Callable[..., Any] | None = None
    """Where the sizes of its results depend on data, this gives the largest results possible."""
