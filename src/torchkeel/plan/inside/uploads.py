"""Switches off experiment trackers and uploads, which would publish a run that never was."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torchkeel.base.import_hook import when_imported

# The methods of HfApi that change something on the hub start with one of these.
_HUB_WRITES = (
    *("create_", "upload_", "preupload_", "delete_", "permanently_delete_", "update_", "move_"),
    *("super_squash_", "merge_", "duplicate_", "copy_files", "batch_bucket_", "sync_"),
)


def tracker_settings(scratch: str) -> dict[str, str]:
    """Each tracker's own switch. One that has none logs to `scratch`, which is thrown away."""
    return {
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_START_ONLINE": "0",
        "COMET_OFFLINE_DIRECTORY": os.path.join(scratch, "comet"),
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{scratch}/mlflow.db",
        "TRACKIO_DIR": os.path.join(scratch, "trackio"),
        "HF_HUB_DISABLE_TELEMETRY": "1",
    }


def install(note: Callable[[str], object]) -> None:
    """What the environment can't switch off, or a program's arguments would switch on again."""
    mlflow_uri = os.environ.get("MLFLOW_TRACKING_URI")
    when_imported("huggingface_hub.hf_api", lambda: _withhold_hub_writes(note))
    when_imported("wandb", lambda: _force(sys.modules["wandb"], "init", "mode", "disabled"))
    when_imported("swanlab", lambda: _force(sys.modules["swanlab"], "init", "mode", "disabled"))
    when_imported("mlflow", lambda: _redirect_mlflow(mlflow_uri))


def _force(owner: Any, name: str, parameter: str, value: object) -> None:
    """Make every call of a function pass `value`, whatever its caller asks for."""
    function = getattr(owner, name, None)
    if function is None or parameter not in inspect.signature(function).parameters:
        return

    @functools.wraps(function)
    def forced(*args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(function).bind_partial(*args, **kwargs)
        call.arguments[parameter] = value
        return function(*call.args, **call.kwargs)

    setattr(owner, name, forced)


def _redirect_mlflow(uri: str | None) -> None:
    mlflow = sys.modules["mlflow"]
    _force(mlflow, "set_tracking_uri", "uri", uri)
    if hasattr(mlflow, "MlflowClient"):
        _force(mlflow.MlflowClient, "__init__", "tracking_uri", uri)


def _withhold_hub_writes(note: Callable[[str], object]) -> None:
    module = sys.modules["huggingface_hub.hf_api"]
    for name, method in list(vars(module.HfApi).items()):
        if name.startswith(_HUB_WRITES):
            setattr(module.HfApi, name, _withheld(module, method, note))
            if hasattr(module, name):  # the functions of the package are bound methods
                setattr(module, name, getattr(module.api, name))


def _withheld(module: Any, method: Any, note: Callable[[str], object]) -> Callable[..., Any]:
    """Does nothing, and returns enough for the caller to go on."""

    @functools.wraps(method)
    def pretend(api: Any, *args: Any, **kwargs: Any) -> Any:
        note(f"huggingface_hub.{method.__name__}")
        repository = kwargs.get("repo_id") or (args[0] if args else "")
        owned = repository if "/" in str(repository) else f"nobody/{repository}"
        result = None
        if method.__name__ == "create_repo":
            result = module.RepoUrl(f"{api.endpoint}/{owned}", endpoint=api.endpoint)
        elif method.__name__ in ("create_commit", "upload_file", "upload_folder"):
            url = f"{module.api.endpoint}/nobody/nothing/commit/0"
            result = module.CommitInfo(url, commit_message="", commit_description="", oid="0")
        if not kwargs.get("run_as_future"):
            return result
        future: Future[Any] = Future()
        future.set_result(result)
        return future

    return pretend
