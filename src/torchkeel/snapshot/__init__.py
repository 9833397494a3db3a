"""PyTorch's snapshot format, its statistics, and what can be learnt from them."""
