"""Kernels for NVIDIA GPUs, in Triton. docs/gpu.md says how they are checked without a GPU."""
