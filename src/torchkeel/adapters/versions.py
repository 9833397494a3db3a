"""The libraries whose version can change how much memory a program needs."""

import sys

_LIBRARIES = (
    *("torch", "triton", "torchvision", "transformers", "diffusers", "timm", "trl", "peft"),
    *("accelerate", "lightning", "pytorch_lightning", "deepspeed", "bitsandbytes", "torchao"),
    *("liger_kernel", "sentence_transformers", "torchtune", "ultralytics", "unsloth", "vllm"),
)


def imported_versions() -> dict[str, str]:
    return {name: version for name in _LIBRARIES if (version := _version(name))}


def _version(name: str) -> str | None:
    if (module := sys.modules.get(name)) is None:
        return None
    if version := vars(module).get("__version__"):
        return str(version)
    from importlib.metadata import distributions

    return next((each.version for each in distributions(name=name)), None)
