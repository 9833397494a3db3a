"""The CPU as a device: the native heap under PyTorch's tensors."""
