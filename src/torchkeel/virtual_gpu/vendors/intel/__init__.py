"""Intel's cards, which PyTorch calls XPUs. Paths are under aten/src/ATen/native."""
