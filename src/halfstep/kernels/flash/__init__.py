"""PyTorch's variable-length flash attention, for NVIDIA GPUs."""
