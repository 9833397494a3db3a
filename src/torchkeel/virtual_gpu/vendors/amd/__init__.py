"""AMD's cards. ROCm builds of PyTorch keep CUDA's device type, module and allocator."""
