"""Dropout. It uses only PyTorch's generators, which the engine seeds for each micro-batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation

_is_hashed = True


@contextmanager
def hashed_masks(is_hashed: bool) -> Iterator[None]:
    """Without them, `dropout` on a CPU draws the masks of runs with checkpoints of format 1 or 2."""
    global _is_hashed
    previous, _is_hashed = _is_hashed, is_hashed
    try:
        yield
    finally:
        _is_hashed = previous


def has_hashed_masks() -> bool:
    return _is_hashed


def draw_seed(rate: float) -> int:
    """Returns the seed of a fused kernel's dropout mask. Without dropout, the generator is left alone."""
    return int(torch.randint(2**62, (), device="cpu")) if rate else 0


def dropout(x: Tensor, rate: float) -> Tensor:
    return (masked if _is_hashed or not x.is_cpu else _drawn)(x, rate) if rate else x


@operation("cpu", "triton")
def masked(x: Tensor, rate: float) -> Tensor:
    """Applies dropout to a tensor of two or more dimensions, at a rate above 0."""
    return _drawn(x, rate)


def _drawn(x: Tensor, rate: float) -> Tensor:
    if not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, rate)
    # The CPU's generator is serial and slow, so each 64-bit random number masks four values.
    draws = torch.empty(x.numel() // 4 + 1, dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    dropped = min(round(rate * 2**16), 2**16 - 1)
    kept = draws[: x.numel()].view(x.shape) >= dropped - 2**15
    return x * kept * (2**16 / (2**16 - dropped))
