"""Tensors that are not dense. A sparse one can be built, moved and taken apart, but not computed
with: its indices and values are dense tensors, which are counted like any others.
"""

import functools
from typing import Any

import torch

from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.seam import platform
from torchkeel.virtual_gpu.state.findings import Findings

# The CPU kernels of these only handle a sparse tensor's parts, on whatever device those are.
_HANDLE_PARTS = {
    *("empty", "empty_like", "clone", "copy_", "copy_sparse_to_sparse_", "zero_"),
    *("_sparse_coo_tensor_with_dims", "_sparse_coo_tensor_with_dims_and_tensors"),
    *("resize_", "resize_as_sparse_", "sparse_resize_", "sparse_resize_and_clear_"),
    *("sparse_dim", "dense_dim", "_dimI", "_dimV", "_nnz", "is_coalesced", "_coalesced_"),
    *("indices", "_indices", "values", "_values"),
    *("crow_indices", "col_indices", "ccol_indices", "row_indices"),
}
# The operators to refuse for each. Any operator may make a nested tensor from dense ones.
_PREFIXES: dict[str, str | tuple[str, ...]] = {
    **dict.fromkeys(("Sparse", "SparseCsr", "NestedTensor"), "aten::"),
    "Quantized": ("aten::empty", "aten::_empty"),
}


def install(aten: torch.library.Library, findings: Findings) -> None:
    def refuse(name: str, reason: str, /, *_args: object, **_kwargs: object) -> None:
        raise findings.refuse(name, reason)

    for layout, prefixes in _PREFIXES.items():
        on_host = _torch.names_with_kernel(f"{layout}CPU")
        on_card = layout + platform().dispatch_key
        is_sparse = layout.startswith("Sparse")
        reason = "only dense tensors are modelled" + "; sparse ones can just be stored" * is_sparse
        for name in on_host | _torch.names_with_kernel(on_card):
            family = name.removeprefix("aten::").partition(".")[0]
            if is_sparse and family in _HANDLE_PARTS and name in on_host:
                kernel = functools.partial(_as_on_host, name, f"{layout}CPU")
            elif name.startswith(prefixes):
                kernel = functools.partial(refuse, name, reason)
            else:
                continue
            aten.impl(name, kernel, on_card, allow_override=True)


def _as_on_host(name: str, key: str, /, *args: Any, **kwargs: Any) -> Any:
    with _torch.without_torch_function():
        return _torch.call_kernel(_torch.find_overload(name), key, args, kwargs)
