"""PyTorch's snapshot format: the type, safe loading, saving, and statistics."""
