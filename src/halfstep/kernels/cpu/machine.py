"""Detects the CPU's features, and which builds of the C kernels it can run."""

import functools
import platform
from pathlib import Path

import torch


def _has(*features: str) -> bool:
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(feature) for feature in features)


def cpu_name() -> str:
    return str(torch.cpu.get_capabilities().get("cpu_name") or platform.machine())


def has_fast_bf16() -> bool:
    return _has("avx512_bf16", "amx_bf16", "bf16") and torch.backends.mkldnn.is_available()


def has_bf16_dot() -> bool:
    return _has("avx512_bf16")


@functools.cache
def has_bf16_matrix_units() -> bool:
    """Returns whether the CPU has AMX or Arm's bf16 matmul instructions, which only oneDNN uses."""
    return _has("amx_bf16", "bf16")


@functools.cache
def has_fast_bf16_dot() -> bool:
    return has_bf16_dot() and not has_bf16_matrix_units()


def has_vnni() -> bool:
    return _has("avx512_vnni")


@functools.cache
def has_slow_blas() -> bool:
    """Returns whether BLAS is slow here. MKL runs its best code on Intel's CPUs only.

    This is a rule and not a timing, so that a machine always rounds in the same way.
    """
    return "AMD" in cpu_name() and torch.backends.mkl.is_available() and _has("avx2")


def library_path(name: str) -> Path | None:
    return next(Path(__file__).parent.glob(f"_{name}.*so"), None)


def supported_instruction_sets() -> list[str]:
    wide = {"AVX512": ["avx512", "avx2"], "AVX2": ["avx2"]}.get(torch.backends.cpu.get_cpu_capability(), [])
    return [*wide, "portable"]


def instruction_sets() -> list[str]:
    """Returns the builds that exist and that this CPU can run, the fastest first."""
    return [name for name in supported_instruction_sets() if library_path(name)]
