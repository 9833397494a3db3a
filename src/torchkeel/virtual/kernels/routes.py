"""Chooses who serves each built-in operator: Python, or another of its own kernels."""

from torchkeel import ops
from torchkeel.virtual import _torch

_IN_THE_BRIDGE = {"aten::empty.memory_format", "aten::empty_strided", "aten::resize_"}
# The CPU kernels of these touch no data: they make views, or call other operators.
_DEVICE_AGNOSTIC = {
    f"aten::{name}"
    for name in (
        *("view", "as_strided", "_reshape_alias", "unfold", "view_as_real", "view_as_complex"),
        *("set_.source_Storage", "set_.source_Storage_storage_offset", "set_.source_Tensor"),
        *("is_set_to", "relu", "relu_", "isnan", "rsub.Tensor", "remainder.Scalar_Tensor"),
        *("_ctc_loss.Tensor", "_ctc_loss_backward.Tensor"),
    )
}
# Composite in name, but on a CUDA wheel they launch a kernel without the dispatcher.
_LAUNCH_DIRECTLY = {"aten::ldexp.Tensor", "aten::ldexp_", "aten::ldexp.out"}


def choose() -> dict[str, str]:
    """How to serve each built-in operator that needs a CUDA kernel or has a real one."""
    cpu, cuda = _torch.names_with_kernel("CPU"), _torch.names_with_kernel("CUDA")
    structured = _torch.names_with_kernel("CompositeExplicitAutogradNonFunctional")
    explicit = _torch.names_with_kernel("CompositeExplicitAutograd")
    composite = structured | explicit | _torch.names_with_kernel("CompositeImplicitAutograd")
    modelled = {entry.qualname for entry in ops.registry if entry.fake_impl.built_in}
    chosen = {}
    for name in _torch.all_operator_names():
        if not name.startswith("aten::") or name in _IN_THE_BRIDGE:
            continue
        if name in _DEVICE_AGNOSTIC:
            chosen[name] = "cpu"
        elif name in modelled or name in _LAUNCH_DIRECTLY:
            chosen[name] = "python"
        elif name in structured and name in cpu:
            chosen[name] = "structured"
        elif name in cpu or name not in composite:
            chosen[name] = "python"
        elif name in cuda:  # chiefly foreach, whose loop allocates what its fused kernel does
            chosen[name] = "composite"
    return chosen
