"""The few Python functions of torch that must be replaced, because they go around the bridge."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import Any, NoReturn

import torch

from torchkeel.base import patching
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.gpu import VirtualGpu
from torchkeel.virtual_gpu.seam import is_on_card, platform


def install(gpu: VirtualGpu) -> None:
    """For a card whose type is "cuda"."""
    install_for_any_card()
    if not (torch.version.cuda or torch.version.hip):
        _serve_legacy_types()
    patching.replace("torch.cuda.nccl:is_available", lambda tensors: False)
    _replace_nvml(gpu)
    _refuse_sharing(gpu)


def install_for_any_card() -> None:
    # The fast path of nn.Transformer is built on nested tensors. Its slow path computes the same.
    torch.backends.mha.set_fastpath_enabled(False)
    _serve_storages()
    _withdraw("xpu" if platform().device_type == "cuda" else "cuda")
    _torch.disable_script_fusion()


def sensor_refusal(gpu: VirtualGpu, library: str) -> Callable[..., NoReturn]:
    def refuse(*_args: object) -> NoReturn:
        raise gpu.findings.refuse(f"{library} query", "it has no temperature, clock or utilisation")

    return refuse


def _withdraw(other: str) -> None:
    """The other device type fails as in a build without it, but says what to use instead."""

    def refuse() -> NoReturn:
        raise AssertionError(
            f"Torch not compiled with {other.upper()} enabled. The virtual GPU is an "
            f'{platform().vendor} card: use "{platform().device_type}", or torch.accelerator'
        )

    patching.replace(f"torch.{other}:_is_compiled", lambda: False)
    patching.replace(f"torch.{other}:_lazy_init", refuse)
    patching.define(f"torch._C:_{other}_init", lambda: refuse())


def _replace_nvml(gpu: VirtualGpu) -> None:
    def device_memory_used(device: Any = None) -> int:
        free, total = torch.cuda.mem_get_info(device)
        return total - free

    patching.replace("torch.cuda:_device_count_nvml", lambda: gpu.device_count)
    if not (platform().backend == "cuda" and find_spec("pynvml")):  # which finds our NVML
        patching.replace("torch.cuda:_get_pynvml_handler", sensor_refusal(gpu, "an NVML"))
    patching.replace("torch.cuda:device_memory_used", device_memory_used)


def _serve_storages() -> None:
    """A storage is made and resized by calling CUDA's own allocator, not the registered one."""

    @patching.wrap("torch:UntypedStorage.__new__")
    def new(create: Any, cls: type, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or torch.device(device).type != platform().device_type:
            return create(cls, *args, **kwargs)
        size_or_bytes = args[0] if args else 0
        make = torch.empty if isinstance(size_or_bytes, int) else torch.tensor
        with _torch.without_torch_function(), _torch.without_dispatch_modes():
            return make(size_or_bytes, dtype=torch.uint8, device=device).untyped_storage()

    @patching.wrap("torch:UntypedStorage.resize_")
    def resize_(resize: Any, storage: Any, size: int) -> Any:
        if storage.device.type != platform().device_type:
            return resize(storage, size)
        with _torch.without_dispatch_modes():
            torch.ops.torchkeel_virtual.resize_storage(storage, size)
        return storage


def _refuse_sharing(gpu: VirtualGpu) -> None:
    def share(*_args: object) -> None:
        raise gpu.findings.refuse("sending a GPU tensor to another process", "send `.cpu()` of it")

    patching.replace("torch:UntypedStorage._share_cuda_", share)


class _LegacyType(type):
    """`torch.cuda.FloatTensor` and its kin, which a CPU wheel has but won't construct."""

    dtype: torch.dtype
    is_cuda = True

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=cls.dtype, device="cuda").new(*args, **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, torch.Tensor) and is_on_card(value) and value.dtype == cls.dtype


def _serve_legacy_types() -> None:
    for name, legacy in list(vars(torch.cuda).items()):
        if isinstance(legacy, type(torch.FloatTensor)):
            served = _LegacyType(f"torch.cuda.{name}", (), {"dtype": legacy.dtype})
            patching.replace(f"torch.cuda:{name}", served)
