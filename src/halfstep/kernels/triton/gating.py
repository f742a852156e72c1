"""Gated activations as one kernel."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from halfstep.kernels.triton.functions import activated
from halfstep.kernels.triton.launch import Kernel, blocks

_VALUES = 1024


def gated(x: Tensor, activation: str, factor: Tensor | None = None) -> Tensor | None:
    if factor is None:  # PyTorch's activations are one kernel already
        return None
    assert (factor.shape, factor.dtype) == (x.shape, x.dtype)
    return _Gated.apply(x.contiguous(), factor.contiguous(), activation)


def _launch(x: Tensor, activation: str, *others: Tensor | None) -> None:
    _gate(
        (blocks(x.numel(), _VALUES),), x, *others, x.numel() // x.shape[-1], x.shape[-1], activation, _VALUES
    )


class _Gated(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, factor: Tensor, activation: str) -> Tensor:
        ctx.save_for_backward(x, factor)
        ctx.activation = activation
        _launch(x, activation, factor, out := torch.empty_like(x), None, None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, factor = ctx.saved_tensors
        grads = torch.empty_like(x), torch.empty_like(x)
        _launch(x, ctx.activation, factor, grad.contiguous(), *grads)
        return *grads, None


@Kernel
def _gate(
    x: tl.tensor,
    factor: tl.tensor,
    out: tl.tensor,
    x_grad: tl.tensor,
    factor_grad: tl.tensor,
    rows: tl.int32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    VALUES: tl.constexpr,
) -> None:
    """With `x_grad` this is the backward pass, and `out` holds the output's gradient."""
    at = tl.program_id(0) * VALUES + tl.arange(0, VALUES)
    exists = at < rows * WIDTH
    y, slope = activated(tl.load(x + at, exists).to(tl.float32), ACTIVATION)
    gain = tl.load(factor + at, exists).to(tl.float32)
    if x_grad is None:
        tl.store(out + at, y * gain, exists)
    else:
        grad = tl.load(out + at, exists).to(tl.float32)
        tl.store(x_grad + at, grad * gain * slope, exists)
        tl.store(factor_grad + at, grad * y, exists)
