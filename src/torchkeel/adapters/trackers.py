"""In a plan, experiment trackers are off: they would publish a run that never happened."""

import inspect
import os
from collections.abc import Callable
from typing import Any

from torchkeel.base import patching
from torchkeel.virtual_gpu import VirtualGpu

SCRATCH = "TORCHKEEL_SCRATCH"
"""Names the plan's own folder, which is removed when it ends."""


def tracker_settings(scratch: str) -> dict[str, str]:
    """Each tracker's own switch. One that has none logs to `scratch`."""
    return {
        SCRATCH: scratch,
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_START_ONLINE": "0",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_OFFLINE_DIRECTORY": os.path.join(scratch, "comet"),
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": _mlflow_store(scratch),
        "MLFLOW_REGISTRY_URI": _mlflow_store(scratch),
        "_MLFLOW_SERVER_ARTIFACT_ROOT": os.path.join(scratch, "mlruns"),
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "TRACKIO_DIR": os.path.join(scratch, "trackio"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "DISABLE_SAFETENSORS_CONVERSION": "1",  # or transformers asks the hub for a pull request
    }


def install(gpu: VirtualGpu) -> None:
    """Overrules the arguments with which a program would switch a tracker on again."""
    if SCRATCH not in os.environ:
        return
    _force("wandb:init", mode="disabled")
    _force("swanlab:init", mode="disabled")
    patching.replace("swanlab:login", lambda *args, **kwargs: True, optional=True)
    _force("neptune:Run.__init__", mode="debug")
    _force("comet_ml:start", online=False)
    _force("comet_ml:Experiment.__init__", disabled=True)
    # ClearML asks its makers' server for updates, even offline.
    updates = "clearml.utilities.check_updates:CheckPackageUpdates.check_new_package_available"
    patching.replace(updates, lambda *args, **kwargs: None, optional=True)

    store = _mlflow_store(os.environ[SCRATCH])
    _force("mlflow:set_tracking_uri", uri=store)
    _force("mlflow:set_registry_uri", uri=store)
    _force("mlflow:MlflowClient.__init__", tracking_uri=store, registry_uri=store)

    remote = ("space_id", "server_url", "dataset_id", "bucket_id", "webhook_url")
    _force("trackio:init", **dict.fromkeys(remote))
    for name in remote:
        os.environ.pop(f"TRACKIO_{name.upper()}", None)


def _mlflow_store(scratch: str) -> str:
    return f"sqlite:///{scratch}/mlflow.db"


def _force(target: str, **forced: object) -> None:
    """Make every call of a function pass these arguments, where its version takes them."""

    @patching.wrap(target, optional=True)
    def call(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        signature = inspect.signature(original)
        bound = signature.bind_partial(*args, **kwargs)
        bound.arguments |= {name: forced[name] for name in forced if name in signature.parameters}
        return original(*bound.args, **bound.kwargs)
