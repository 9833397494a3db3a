"""Test support: hardware gates, TF32 modes and GradScaler fixtures, for pytest and unittest.

pytest imports this package in every session, so its names load on first use.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torchkeel.hardware.software import cuda_version, cudnn_version, magma_version, rocm_version
    from torchkeel.testing.decorators import requires, xfail_on
    from torchkeel.testing.devices import capabilities, initialize_cuda_context_rng
    from torchkeel.testing.scaling import create_scaling_case, create_scaling_models_optimizers
    from torchkeel.testing.tf32 import (
        Tf32Mode,
        tf32_enabled,
        tf32_off,
        tf32_on,
        tf32_on_and_off,
        with_tf32_off,
    )

__all__ = [
    "Tf32Mode",
    "capabilities",
    "create_scaling_case",
    "create_scaling_models_optimizers",
    "cuda_version",
    "cudnn_version",
    "initialize_cuda_context_rng",
    "magma_version",
    "requires",
    "rocm_version",
    "tf32_enabled",
    "tf32_off",
    "tf32_on",
    "tf32_on_and_off",
    "with_tf32_off",
    "xfail_on",
]

_HOMES = {
    "hardware.software": "cuda_version cudnn_version magma_version rocm_version",
    "testing.decorators": "requires xfail_on",
    "testing.devices": "capabilities initialize_cuda_context_rng",
    "testing.scaling": "create_scaling_case create_scaling_models_optimizers",
    "testing.tf32": "Tf32Mode tf32_enabled tf32_off tf32_on tf32_on_and_off with_tf32_off",
}


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            return getattr(importlib.import_module(f"torchkeel.{module}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
