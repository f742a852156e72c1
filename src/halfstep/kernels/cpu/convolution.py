"""Convolutions on the C kernels: a depthwise one of its own, grouped ones, and dense ones through im2col."""

from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.convolution import ConvAxis
from halfstep.kernels.cpu import native
from halfstep.kernels.cpu.gating import glu
from halfstep.kernels.cpu.grouped import GroupedConvolution
from halfstep.kernels.cpu.im2col import Im2col
from halfstep.kernels.cpu.linear import beats_blas
from halfstep.kernels.cpu.norm import ACTIVATIONS
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.norm import Affine


def depthwise_convolution(x: Tensor, weight: Tensor, layout: Layout, axis: ConvAxis) -> Tensor | None:
    return _convolve_channels(layout, axis, "identity", x, weight, None, None, None)


def gated_depthwise_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, layout: Layout, axis: ConvAxis
) -> Tensor | None:
    if not isinstance(layout, PackedLayout):
        return None
    return _convolve_channels(layout, axis, "identity", glu(x), weight, None, None, bias)


def activated_depthwise_convolution(
    like: Tensor, normed: Affine, activation: str, weight: Tensor, layout: Layout, axis: ConvAxis
) -> Tensor | None:
    if normed.scale.ndim > 1 or normed.shift.ndim > 1 or normed.statistics or activation not in ACTIVATIONS:
        return None
    return _convolve_channels(layout, axis, activation, like, weight, normed.scale, normed.shift, None)


def _convolve_channels(
    layout: Layout, axis: ConvAxis, activation: str, *tensors: Tensor | None
) -> Tensor | None:
    if not isinstance(layout, PackedLayout):
        return None
    settings = (layout.offsets, axis.dilation, axis.before, ACTIVATIONS.index(activation))
    return layout.subsample(_Depthwise.apply(settings, *tensors), axis.stride)


def convolve_sequence(x: Tensor, weight: Tensor, axis: ConvAxis) -> Tensor | None:
    if x.shape[1] % weight.shape[1] or not beats_blas(x):
        return None
    if (groups := x.shape[1] // weight.shape[1]) > 1:
        widths = (weight.shape[1], len(weight) // groups)
        is_supported = axis.stride == axis.dilation == 1 and axis.outputs(len(x)) > 0
        is_supported &= all(n >= 16 and n % 2 == 0 for n in widths)
        return GroupedConvolution.apply(x, weight, axis.before, axis.after) if is_supported else None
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


def _sizes(x: Tensor, weight: Tensor, offsets: Tensor) -> tuple[int, int, int, torch.dtype, bool]:
    return offsets.shape[0] - 1, x.shape[1], weight.shape[2], x.dtype, native.in_pairs(x.dtype)


@native.operator(flops=lambda x, weight, *_: 2 * len(x) * weight.numel())
def _depthwise(
    x: Tensor,
    weight: Tensor,
    scale: Tensor | None,
    shift: Tensor | None,
    bias: Tensor | None,
    offsets: Tensor,
    dilation: int,
    left: int,
    activation: int,
) -> Tensor:
    out, settings = torch.empty_like(x), (offsets, dilation, left, activation, *_sizes(x, weight, offsets))
    native.call("depthwise", x, weight, scale, shift, bias, out, None, None, None, *settings)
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
    bias: Tensor | None,
    offsets: Tensor,
    dilation: int,
    left: int,
    activation: int,
) -> tuple[Tensor, Tensor]:
    """Returns the gradient of the weight, and those of the scale, the shift and the bias as rows."""
    grads = torch.empty_like(weight), weight.new_empty(3, x.shape[1])
    settings = (offsets, dilation, left, activation, *_sizes(x, weight, offsets))
    native.call("depthwise", x, weight, scale, shift, bias, grad, x_grad, *grads, *settings)
    return grads


class _Depthwise(torch.autograd.Function):
    """Takes the values and the weight, and then a scale, a shift and a bias, which may be None."""

    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Tensor, int, int, int], x: Tensor, *others: Tensor | None
    ) -> Tensor:
        arguments: list[Any] = [
            x.contiguous(),
            *(each if each is None else each.float().contiguous() for each in others),
        ]
        ctx.save_for_backward(*arguments)
        ctx.settings = settings
        arguments += settings
        return _depthwise(*arguments)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, (_, for_x, _, *for_vectors) = ctx.saved_tensors, ctx.needs_input_grad
        # The gradients of the scale and the shift come with that of the values.
        x_grad = torch.empty_like(tensors[0]) if for_x or any(for_vectors[:2]) else None
        weight_grad, rows = _depthwise_backward(grad.contiguous(), x_grad, *tensors, *ctx.settings)
        vector_grads = (
            row if is_needed else None for row, is_needed in zip(rows.unbind(), for_vectors, strict=True)
        )
        return None, x_grad, weight_grad, *vector_grads
