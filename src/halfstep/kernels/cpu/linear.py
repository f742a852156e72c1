"""Matmuls on the C kernel, where it is faster than PyTorch's libraries."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import backend
from halfstep.kernels.cpu import machine, native
from halfstep.kernels.layout import round_size

_MIN_ROWS = 64
"""With fewer rows in fp32, packing the weight for the kernel costs more than the kernel saves."""
_MOST_THREADS = 8
"""More threads each get so small a part of a weight gradient that packing takes a third of their time."""


def beats_blas(x: Tensor) -> bool:
    """Returns whether matmuls with this input should use the C kernel."""
    if x.dtype == torch.bfloat16:
        return not machine.has_bf16_matrix_units() and x.numel() > 0
    if x.shape[0] < _MIN_ROWS:
        return False
    return machine.has_slow_blas() or (
        backend.in_use() == "avx512" and torch.get_num_threads() <= _MOST_THREADS
    )


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    if x.shape[1:] != weight.shape[1:]:
        return None
    if beats_blas(x):
        weight = weight if weight.dtype == x.dtype else weight.float()
        return _LinearFunction.apply(x, weight, None if bias is None else bias.float())
    if x.dtype == torch.bfloat16:
        return F.linear(_round_rows(x), weight.to(x.dtype), bias if bias is None else bias.to(x.dtype))[
            : len(x)
        ]
    return None


def linear_gradients(
    grad: Tensor, x: Tensor, weight: Tensor, for_x: bool
) -> tuple[Tensor | None, Tensor] | None:
    if beats_blas(x):
        x_grad, weight_grad, _ = _gradients(grad, _in_pairs(x), weight.contiguous(), for_x, True, False)
        assert weight_grad is not None
        return x_grad, weight_grad
    if x.dtype == torch.bfloat16:
        grad = _round_rows(grad)
        return (grad @ weight.to(x.dtype))[: len(x)] if for_x else None, grad.T @ _round_rows(x)
    return None


def input_gradient(grad: Tensor, weight: Tensor) -> Tensor | None:
    if grad.shape[1:] != weight.shape[:1]:
        return None
    if beats_blas(grad):
        weight = weight if weight.dtype == grad.dtype else weight.float()
        x_grad = grad.new_empty(grad.shape[0], weight.shape[1])
        _linear_backward(_in_pairs(grad), x_grad, weight.contiguous(), x_grad, None, None)
        return x_grad
    return (_round_rows(grad) @ weight.to(grad.dtype))[: len(grad)] if grad.dtype == torch.bfloat16 else None


def add_linear(out: Tensor, x: Tensor, weight: Tensor) -> Tensor | None:
    product = linear(x, weight) if out.dtype == torch.bfloat16 else None
    return None if product is None else out.add_(product)


def batched_matmul(
    a: Tensor, b: Tensor, start: Tensor | None = None, beta: float = 1.0, alpha: float = 1.0
) -> Tensor | None:
    if not (a.dtype == b.dtype == torch.float32 and a.numel() and b.numel() and beats_blas(a[0])):
        return None
    assert (len(a), a.shape[2]) == b.shape[:2]
    is_transposed = b.mT.is_contiguous()
    out = _batched_matmul(a.contiguous(), b.mT if is_transposed else b.contiguous(), is_transposed)
    return out if start is None else out.mul_(alpha).add_(start, alpha=beta)


@native.operator(flops=lambda a, b, _: 2 * a.shape[1] * b.numel())
def _batched_matmul(a: Tensor, b: Tensor, is_transposed: bool) -> Tensor:
    out = a.new_empty(*a.shape[:2], b.shape[1 if is_transposed else 2])
    native.call("batched_matmul", a, b, out, *a.shape, out.shape[2], is_transposed)
    return out


def _round_rows(x: Tensor) -> Tensor:
    """oneDNN makes and keeps a plan for each shape, and packed batches would never repeat one."""
    return F.pad(x, (0, 0, 0, spare)) if (spare := round_size(len(x)) - len(x)) else x


def _in_pairs(x: Tensor) -> Tensor:
    """The kernel reads bf16 values two at a time, so it needs rows of an even length."""
    return F.pad(x, (0, 1)) if x.dtype == torch.bfloat16 and x.shape[1] % 2 else x.contiguous()


def _gradients(
    grad: Tensor, x: Tensor, weight: Tensor, for_x: bool, for_weight: bool, for_bias: bool
) -> tuple[Tensor | None, ...]:
    x_grad = x.new_empty(x.shape[0], weight.shape[1]) if for_x else None
    weight_grad = torch.empty_like(weight, dtype=torch.float32) if for_weight else None
    bias_grad = weight_grad.new_empty(weight.shape[0]) if for_bias and weight_grad is not None else None
    _linear_backward(_in_pairs(grad), x, weight, x_grad, weight_grad, bias_grad)
    return x_grad, weight_grad, grad.sum(0, dtype=torch.float32) if for_bias and not for_weight else bias_grad


def _geometry(x: Tensor, weight: Tensor) -> tuple[int, int, int, int, torch.dtype, torch.dtype]:
    """A weight several times as wide as `x` reads that many consecutive rows, as a convolution does."""
    (length, width), (outputs, inputs) = x.shape, weight.shape
    return length - (inputs - 1) // width, inputs, outputs, width, x.dtype, weight.dtype


def _flops(x: Tensor, weight: Tensor) -> int:
    return 2 * _geometry(x, weight)[0] * weight.numel()


@native.operator(flops=lambda x, weight, _: _flops(x, weight))
def _linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    geometry = _geometry(x, weight)
    out = x.new_empty(geometry[0], weight.shape[0])
    native.call("linear", x, weight, bias, out, *geometry)
    return out


@native.operator(
    "x_grad",
    "weight_grad",
    "bias_grad",
    flops=lambda _, x, weight, *grads: _flops(x, weight) * sum(g is not None for g in grads[:2]),
)
def _linear_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    x_grad: Tensor | None,
    weight_grad: Tensor | None,
    bias_grad: Tensor | None,
) -> None:
    native.call("linear_backward", grad, x, weight, x_grad, weight_grad, bias_grad, *_geometry(x, weight))


class _LinearFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        x, weight = _in_pairs(x), weight.contiguous()
        ctx.save_for_backward(x, weight)
        return _linear(x, weight, None if bias is None else bias.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        return _gradients(grad, x, weight, *ctx.needs_input_grad)


def sliding_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Multiplies each run of consecutive rows by a weight of shape [out, taps, in], without autograd."""
    return _linear(x, weight.contiguous().flatten(1), None)


def sliding_weight_gradient(grad: Tensor, x: Tensor, out: Tensor) -> None:
    """Fills `out` with the gradient of `sliding_linear`'s weight."""
    matrix = out.view(out.shape[0], -1)
    _linear_backward(grad, x, torch.empty_like(matrix), None, matrix, None)  # the weight gives only its shape
