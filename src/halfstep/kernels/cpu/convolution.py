"""Convolutions on the C kernels: a depthwise one of its own, and dense ones through im2col."""

from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.convolution import ConvAxis
from halfstep.kernels.cpu import native
from halfstep.kernels.cpu.im2col import Im2col
from halfstep.kernels.cpu.linear import beats_blas
from halfstep.kernels.cpu.norm import ACTIVATIONS
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.norm import Affine


def depthwise_convolution(x: Tensor, weight: Tensor, layout: Layout, axis: ConvAxis) -> Tensor | None:
    if not isinstance(layout, PackedLayout):
        return None
    settings = (layout.offsets, axis.dilation, axis.before, 0)
    return layout.subsample(_Depthwise.apply(settings, x, weight, None, None), axis.stride)


def activated_depthwise_convolution(
    like: Tensor, normed: Affine, activation: str, weight: Tensor, layout: Layout, axis: ConvAxis
) -> Tensor | None:
    is_shared = normed.scale.ndim == normed.shift.ndim == 1 and not normed.statistics
    if not (isinstance(layout, PackedLayout) and is_shared and activation in ACTIVATIONS):
        return None
    settings = (layout.offsets, axis.dilation, axis.before, ACTIVATIONS.index(activation))
    return layout.subsample(_Depthwise.apply(settings, like, weight, normed.scale, normed.shift), axis.stride)


def convolve_sequence(x: Tensor, weight: Tensor, axis: ConvAxis) -> Tensor | None:
    if weight.shape[1] != x.shape[1] or not beats_blas(x):
        return None
    return Im2col.apply(x[:, None], weight[..., None], None, axis, ConvAxis(), None, x.dtype, False)[:, 0]


def convolution_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    time: ConvAxis,
    band: ConvAxis,
    gaps: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    return Im2col.apply(x, weight, bias, time, band, gaps, dtype, True)


def _parts(x: Tensor) -> int:
    """Returns the number of time segments to work on. It must not depend on the thread count."""
    return min(x.shape[0] // 512 + 1, 8)


@native.operator(flops=lambda x, weight, *_: 2 * len(x) * weight.numel())
def _depthwise(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    offsets: Tensor,
    dilation: int,
    left: int,
    activation: int,
) -> Tensor:
    out = torch.empty_like(x)
    sizes = (offsets.shape[0] - 1, x.shape[1], weight.shape[2], dilation, left, activation, _parts(x))
    native.call("depthwise", x, scale, shift, weight, out, None, None, offsets, *sizes, x.dtype)
    return out


@native.operator(
    "x_grad", flops=lambda _, x_grad, x, weight, *__: 2 * len(x) * weight.numel() * (1 + (x_grad is not None))
)
def _depthwise_backward(
    grad: Tensor,
    x_grad: Tensor | None,
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    offsets: Tensor,
    dilation: int,
    left: int,
    activation: int,
) -> Tensor:
    """Returns a row for the gradient of each tap, then those of the scale and the shift."""
    grads = weight.new_empty(_parts(x), weight.shape[2] + 2, x.shape[1])
    sizes = (offsets.shape[0] - 1, x.shape[1], weight.shape[2], dilation, left, activation, _parts(x))
    native.call("depthwise", x, scale, shift, weight, grad, x_grad, grads, offsets, *sizes, x.dtype)
    return grads.sum(0)


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, settings: tuple[Tensor, int, int, int], x: Tensor, *others: Tensor | None) -> Tensor:
        tensors: list[Any] = [x.contiguous(), *(each if each is None else each.float().contiguous() for each in others)]
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        return _depthwise(*tensors, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, _, scale, _ = tensors = ctx.saved_tensors
        x_grad = torch.empty_like(x) if ctx.needs_input_grad[1] or scale is not None else None
        grads = _depthwise_backward(grad.contiguous(), x_grad, *tensors, *ctx.settings)
        return None, x_grad, grads[:-2].T[:, None], *((None, None) if scale is None else grads[-2:])
