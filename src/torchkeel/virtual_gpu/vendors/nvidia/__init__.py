"""NVIDIA's cards. The rules of their kernels are the registry's own, in ops/rules."""
