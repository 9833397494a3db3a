"""The private names of PyTorch that this package uses.

The public TF32 properties refuse to be set once torch.testing._internal has been imported, and one
of them (mkldnn.fp32_precision) writes another setting than it reads.
"""

import torch

Setting = tuple[str, str]
"""A node of the tree of precisions: a back end and an operation, such as ("cuda", "conv")."""


def fp32_precision(setting: Setting) -> str:
    """The precision in force: a setting of "none" reads as its parent's."""
    return str(torch._C._get_fp32_precision_getter(*setting))


def set_fp32_precision(setting: Setting, precision: str) -> None:
    torch._C._set_fp32_precision_setter(*setting, precision)


def set_cudnn_allow_tf32(allow: bool) -> None:
    torch._C._set_cudnn_allow_tf32(allow)


def set_xpu_allow_tf32(allow: bool) -> None:
    torch._C._set_onednn_allow_tf32(allow)


def is_recording_history(device_type: str) -> bool:
    """False also where PyTorch can't say."""
    return bool(getattr(torch._C, f"_{device_type}_isHistoryEnabled", bool)())


def free_cublas_workspaces() -> None:
    """They are kept after a first matrix product, and would look like its leak."""
    getattr(torch._C, "_cuda_clearCublasWorkspaces", lambda: None)()
