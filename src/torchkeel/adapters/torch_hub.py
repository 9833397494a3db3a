"""In a plan, the weights and repositories that `torch.hub` has downloaded whole stay."""

import contextvars
import os
import sys
from typing import Any

from torchkeel.base import guard, patching
from torchkeel.virtual_gpu import VirtualGpu

_is_loading_weights = contextvars.ContextVar("is_loading_weights", default=False)


def install(gpu: VirtualGpu) -> None:
    guard.allow_requests(r"(?s)GET .*\r\nUser-Agent: torch\.hub|GET /repos/[^ ]+/(branches|tags)\?")

    @patching.wrap("torch.hub:load_state_dict_from_url")
    def load_weights(original: Any, *args: Any, **kwargs: Any) -> Any:
        token = _is_loading_weights.set(True)
        try:
            return original(*args, **kwargs)
        finally:
            _is_loading_weights.reset(token)

    @patching.wrap("torch.hub:download_url_to_file")
    def download(original: Any, url: str, dst: Any, *args: Any, **kwargs: Any) -> None:
        original(url, dst, *args, **kwargs)
        path = os.path.abspath(os.path.expanduser(dst))
        cache = os.path.abspath(os.path.join(sys.modules["torch.hub"].get_dir(), "checkpoints"))
        # Elsewhere, a program may take the file for a sign that it has also been unpacked.
        if _is_loading_weights.get() or os.path.dirname(path) == cache:
            guard.keep_download(path)

    @patching.wrap("torch.hub:_get_cache_or_reload")
    def get_repository(original: Any, *args: Any, **kwargs: Any) -> Any:
        guard.keep_download(folder := original(*args, **kwargs))
        return folder
