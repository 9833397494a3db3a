"""The private names of PyTorch that this package uses."""

_CPU_PROBES = {
    "avx2": "_is_avx2_supported",
    "avx512": "_is_avx512_supported",
    "avx512_bf16": "_is_avx512_bf16_supported",
    "vnni": "_is_vnni_supported",
    "amx_tile": "_is_amx_tile_supported",
    "amx_fp16": "_is_amx_fp16_supported",
}


def x86_instruction_sets() -> set[str]:
    import torch

    return {name for name, probe in _CPU_PROBES.items() if getattr(torch.cpu, probe)()}


def initialize_amx() -> bool:
    """Ask the kernel to let this process use the AMX registers."""
    import torch

    return torch.cpu._init_amx()
