"""Transformers: in a plan, a folder that has a model's config and no weights loads all the same.

The library builds the model from the config, and then loads unknown tensors of the model's own
shapes in place of a checkpoint. So device maps and quantization work as they do with one.
"""

import inspect
import mmap
from collections.abc import Callable
from pathlib import Path
from typing import Any

from torchkeel.adapters.safetensors_loading import MAP_NORESERVE
from torchkeel.base import patching
from torchkeel.virtual_gpu import VirtualGpu

_MODELING = "transformers.modeling_utils"
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "*.gguf")
_LFS_POINTER = b"version https://git-lfs"  # what a clone without Git LFS holds for a large file


def install(gpu: VirtualGpu) -> None:

    @patching.wrap(f"{_MODELING}:_get_resolved_checkpoint_files", optional=True)
    def find_files(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = kwargs | (kwargs.get("download_kwargs") or {})
        name = options.get("pretrained_model_name_or_path")
        if not name or not _lacks_weights(folder := Path(name, options.get("subfolder") or "")):
            return original(*args, **kwargs)
        gpu.findings.note(
            f"no_weights:{folder}",
            f"{folder} holds no weights, so the model was planned from its config.json. "
            "The GPU machine needs to have them.",
        )
        return None, None

    @patching.wrap(f"{_MODELING}:_get_dtype", optional=True)
    def find_dtype(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        import torch

        call = inspect.signature(original).bind(*args, **kwargs)
        if _has_nothing_to_load(call):
            call.arguments["state_dict"] = {"": torch.empty(0)}
            if call.arguments.get("dtype") == "auto" and not call.arguments["config"].dtype:
                text = "A model has no weights and no dtype in its config, so float32 was assumed."
                gpu.findings.note("no_dtype", text, overestimates=True)
            quantizer = call.arguments.get("hf_quantizer")
            if quantizer and quantizer.quantization_config.quant_method == "bitsandbytes":
                quantizer.pre_quantized = False  # its layers don't show the shapes that it saves
        return original(*call.args, **call.kwargs)

    @patching.wrap(f"{_MODELING}:PreTrainedModel._load_pretrained_model", optional=True)
    def load(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        if _has_nothing_to_load(call):
            call.arguments["state_dict"] = _unknown_weights(gpu, call.arguments["model"])
        return original(*call.args, **call.kwargs)


def _lacks_weights(folder: Path) -> bool:
    files = (file for pattern in _WEIGHTS for file in folder.glob(pattern) if file.is_file())
    return (folder / "config.json").is_file() and all(map(_is_lfs_pointer, files))


def _is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_POINTER)) == _LFS_POINTER


def _has_nothing_to_load(call: inspect.BoundArguments) -> bool:
    return all(call.arguments.get(name, ()) is None for name in ("checkpoint_files", "state_dict"))


def _unknown_weights(gpu: VirtualGpu, model: Any) -> dict[str, Any]:
    """Like those of a mapped file, they don't count as the host's RAM."""
    import torch

    from torchkeel.virtual_gpu.state.values import BLANK

    assert gpu.values
    weights, tied = {}, getattr(model, "all_tied_weights_keys", ())
    for name, like in model.state_dict(keep_vars=True).items():
        if name in tied or not torch.is_tensor(like):
            continue
        is_quantized_later = type(like).__module__.startswith("bitsandbytes")
        dtype = model.config.dtype if is_quantized_later else like.dtype
        shape = getattr(like, "ds_shape", like.shape)  # ZeRO-3 has partitioned it already
        count = shape.numel()
        pages = mmap.mmap(-1, (count or 1) * dtype.itemsize, mmap.MAP_PRIVATE | MAP_NORESERVE)
        weights[name] = torch.frombuffer(pages, dtype=dtype)[:count].view(shape)
        gpu.values.mark(weights[name], BLANK)
    return weights
