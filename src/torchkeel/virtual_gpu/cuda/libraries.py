"""What PyTorch asks of NVIDIA's libraries outside its kernels: cuDNN and NVTX."""

import enum
from types import SimpleNamespace

from torchkeel.virtual_gpu.bridge import native
from torchkeel.virtual_gpu.gpu import VirtualGpu

_LAST_CUDNN_FOR_VOLTA = (9, 10, 2)  # PyTorch refuses a newer one on it and on older cards


class RNNMode(enum.IntEnum):
    rnn_relu = 0
    rnn_tanh = 1
    lstm = 2
    gru = 3


def bindings(gpu: VirtualGpu) -> dict[str, object]:
    benchmark_limit, empties_cache = [10], [True]
    marks = ("rangePushA", "rangePop", "rangeStartA", "rangeEnd", "markA")

    def version() -> tuple[int, int, int]:
        is_old = (gpu.profile.compute_capability or ()) < (7, 5)
        return _LAST_CUDNN_FOR_VOLTA if is_old else native.CUDNN_VERSION

    return {
        "_has_cudnn": True,
        "_cudnn": SimpleNamespace(
            is_cuda=True,
            RNNMode=RNNMode,
            getVersionInt=lambda: native.version_number(version()),
            getRuntimeVersion=version,
            getCompileVersion=version,
        ),
        "_cuda_get_cudnn_benchmark_limit": lambda: benchmark_limit[0],
        "_cuda_set_cudnn_benchmark_limit": lambda limit: benchmark_limit.__setitem__(0, limit),
        "_cuda_get_conv_benchmark_empty_cache": lambda: empties_cache[0],
        "_cudnn_set_conv_benchmark_empty_cache": lambda on: empties_cache.__setitem__(0, on),
        "_nvtx": SimpleNamespace(**dict.fromkeys(marks, lambda *_: 0)),
        "_is_flash_attention_available": lambda: True,
    }
