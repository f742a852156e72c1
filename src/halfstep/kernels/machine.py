"""What this CPU is good at, and how the process should manage its memory."""

import ctypes
import functools
import platform

import torch


def _has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def has_fast_bf16() -> bool:
    return _has("avx512_bf16", "amx_bf16", "bf16") and torch.backends.mkldnn.is_available()


@functools.cache
def onednn_beats_blas() -> bool:
    """MKL leaves AVX-512 unused on AMD's CPUs, and oneDNN does not.

    This is a rule and not a timing, so that a machine always rounds in the same way.
    """
    is_amd = "AMD" in cpu_name()
    return (
        is_amd and torch.backends.cpu.get_cpu_capability() == "AVX512" and torch.backends.mkl.is_available()
    )


def keep_freed_memory() -> None:
    """Stop glibc from giving each step's activations back, only to fault every page in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, most_mappings = -1, -4  # M_TRIM_THRESHOLD and M_MMAP_MAX in malloc.h
        libc = ctypes.CDLL(None)
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(most_mappings, 0)
