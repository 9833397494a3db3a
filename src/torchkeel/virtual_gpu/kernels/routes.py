"""Chooses who serves each built-in operator: Python, or another of its own kernels."""

from torchkeel import ops
from torchkeel.ops.entries import traits_of
from torchkeel.ops.traits import Traits
from torchkeel.virtual_gpu import _torch
from torchkeel.virtual_gpu.seam import platform

_PLAIN = Traits()


def choose() -> dict[str, str]:
    """How to serve each built-in operator that needs a CUDA kernel or has a real one."""
    cpu = _torch.names_with_kernel("CPU")
    on_card = _torch.names_with_kernel(platform().dispatch_key)
    structured = _torch.names_with_kernel("CompositeExplicitAutogradNonFunctional")
    explicit = _torch.names_with_kernel("CompositeExplicitAutograd")
    composite = structured | explicit | _torch.names_with_kernel("CompositeImplicitAutograd")
    modelled = {entry.qualname for entry in ops.registry if entry.fake_impl.built_in}
    described = {entry.qualname: traits_of(entry.qualname) for entry in ops.registry}
    chosen: dict[str, str] = {}
    for name in _torch.all_operator_names():
        traits = described.get(name, _PLAIN)
        if not name.startswith("aten::") or traits.route == "bridge":
            continue
        if traits.route or traits.foreach:
            chosen[name] = traits.route or "foreach"
        elif name in modelled:
            chosen[name] = "python"
        elif name in structured and name in cpu:
            chosen[name] = "structured"
        elif name in cpu or name not in composite:
            chosen[name] = "python"
        elif name in on_card:  # such as the rarer foreach operators, whose loop allocates the same
            chosen[name] = "composite"
    return chosen
