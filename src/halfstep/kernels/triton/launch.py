"""Launches kernels, and provides the zeros that they add their sums to."""

import inspect
import math
import threading
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels.operators import is_fake

_ZEROS_AT_ONCE = 2**22


class Kernel:
    """Decorates a kernel. Arguments that change from batch to batch must not cause a new compilation."""

    def __init__(self, function: Callable[..., None]) -> None:
        parameters = inspect.signature(function).parameters
        varying = [name for name, each in parameters.items() if each.annotation is tl.int32 or name == "seed"]
        self.jit = triton.jit(function, do_not_specialize=varying)

    def __call__(self, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
        if not is_fake():
            self.jit[grid](*arguments, **options)


def blocks(size: int, block: int) -> int:
    return -(-size // block)


def power_of_two(size: int) -> int:
    """Returns the smallest power of two that is at least `size`, as the sides of a tile must be."""
    return 1 << (size - 1).bit_length()


def with_warps(warps: int) -> dict[str, int]:
    """Also allows all the registers that so many warps can have, or the assembler may spill to use fewer."""
    return {"num_warps": warps, "maxnreg": min(2048 // warps, 255)}


class _Spare(threading.local):
    zeros = torch.empty(0)


_spare = _Spare()


def zeros(like: Tensor, *shape: int) -> Tensor:
    """Returns fp32 zeros. They are cut from a larger block, so that one launch clears those of many calls."""
    if torch.compiler.is_compiling() or (size := math.prod(shape)) > _ZEROS_AT_ONCE // 2:
        return like.new_zeros(shape, dtype=torch.float32)
    if len(_spare.zeros) < size or _spare.zeros.device != like.device:
        with torch.inference_mode(False):
            _spare.zeros = like.new_zeros(_ZEROS_AT_ONCE, dtype=torch.float32)
    own, _spare.zeros = _spare.zeros[:size], _spare.zeros[blocks(size, 32) * 32 :]
    return own.view(shape).data  # with a version counter of its own
