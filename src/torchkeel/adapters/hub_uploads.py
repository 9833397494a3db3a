"""In a plan, calls that would change the Hugging Face hub do nothing."""

import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torchkeel.base import patching
from torchkeel.base.import_hook import when_imported
from torchkeel.virtual_gpu import VirtualGpu

_MODULE = "huggingface_hub.hf_api"
# The methods of HfApi that change something on the hub start with one of these.
_WRITES = (
    *("create_", "upload_", "preupload_", "delete_", "permanently_delete_", "update_", "move_"),
    *("super_squash_", "merge_", "duplicate_", "copy_files", "batch_bucket_", "sync_"),
)

withheld: set[str] = set()
"""The calls that this process has made in vain, for the verdict."""


def install(gpu: VirtualGpu) -> None:
    when_imported(_MODULE, _withhold_writes)


def _withhold_writes() -> None:
    module = sys.modules[_MODULE]
    for name in [name for name in vars(module.HfApi) if name.startswith(_WRITES)]:
        patching.wrap(f"{_MODULE}:HfApi.{name}")(_pretend)
        # The functions of the package are bound methods.
        patching.replace(f"{_MODULE}:{name}", getattr(module.api, name), optional=True)


def _pretend(original: Callable[..., Any], api: Any, *args: Any, **kwargs: Any) -> Any:
    """Does nothing, and returns enough for the caller to go on."""
    module, name = sys.modules[_MODULE], original.__name__
    withheld.add(f"huggingface_hub.{name}")
    repository = kwargs.get("repo_id") or (args[0] if args else "")
    owned = repository if "/" in str(repository) else f"nobody/{repository}"
    result = None
    if name == "create_repo":
        result = module.RepoUrl(f"{api.endpoint}/{owned}", endpoint=api.endpoint)
    elif name in ("create_commit", "upload_file", "upload_folder"):
        url = f"{module.api.endpoint}/nobody/nothing/commit/0"
        result = module.CommitInfo(url, commit_message="", commit_description="", oid="0")
    if not kwargs.get("run_as_future"):
        return result
    future: Future[Any] = Future()
    future.set_result(result)
    return future
