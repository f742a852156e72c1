"""Convolutions on packed frames. Weights have PyTorch's shape, [out, in / groups, kernel]."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.gating import glu
from halfstep.kernels.layout import Layout
from halfstep.kernels.linear import linear
from halfstep.kernels.norm import Affine, activate

_NARROW_CHANNELS = 16
"""With AVX-512, oneDNN (PyTorch 2.13) never finishes setting up a channels-last bf16 depthwise convolution
of at most this many channels and 15 or more taps. So few channels cost little in fp32."""


@dataclass(frozen=True)
class ConvAxis:
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    before: int = 0
    after: int = 0
    """`before` and `after` are the numbers of zeros that pad the input."""

    @staticmethod
    def padded(kernel: int, stride: int, dilation: int, lookahead: int | None) -> "ConvAxis":
        """Returns the axis on which `lookahead` of the taps lie in the future, by default half of them."""
        after = dilation * (kernel // 2 if lookahead is None else lookahead)
        return ConvAxis(kernel, stride, dilation, dilation * (kernel - 1) - after, after)

    def outputs(self, inputs: int) -> int:
        return (inputs + self.before + self.after - (self.kernel - 1) * self.dilation - 1) // self.stride + 1


def convolve(
    x: Tensor,
    weight: Tensor,
    layout: Layout,
    *,
    stride: int = 1,
    dilation: int = 1,
    lookahead: int | None = None,
) -> Tensor:
    """Maps [frames, in] to [frames / stride, out]. Each utterance is zero-padded separately."""
    out_channels, group_channels, kernel = weight.shape
    if kernel == 1 and group_channels == x.shape[1]:
        return linear(layout.subsample(x, stride), weight.squeeze(2))
    axis = ConvAxis.padded(kernel, stride, dilation, lookahead)
    if group_channels == 1 and out_channels == x.shape[1]:
        return depthwise_convolution(x, weight, layout, axis)
    return layout.along_time(
        lambda x: convolve_sequence(x, weight, axis), x, max(axis.before, axis.after), stride
    )


@operation("cpu", "triton")
def depthwise_convolution(x: Tensor, weight: Tensor, layout: Layout, axis: ConvAxis) -> Tensor:
    gap = max(axis.before, axis.after)
    if not x.is_cpu or not torch.is_grad_enabled() or torch.compiler.is_compiling():
        return layout.along_time(lambda x: convolve_sequence(x, weight, axis), x, gap, axis.stride)
    weight, geometry = weight.to(x.dtype), (axis.dilation, axis.before, axis.after)
    out = layout.along_time(lambda x: _ReferenceDepthwise.apply(x, weight, *geometry), x, gap, 1)
    return layout.subsample(out, axis.stride)


@operation("cpu", "triton")
def gated_depthwise_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, layout: Layout, axis: ConvAxis
) -> Tensor:
    """Maps [frames, 2 × channels] through a GLU, a depthwise convolution without a stride, and a bias."""
    out = depthwise_convolution(glu(x), weight, layout, axis)
    return out if bias is None else out + bias.to(out.dtype)


@operation("cpu", "triton")
def activated_depthwise_convolution(
    like: Tensor, normed: Affine, activation: str, weight: Tensor, layout: Layout, axis: ConvAxis
) -> Tensor:
    """Convolves the activation of an unapplied norm, whose values are `like`."""
    return depthwise_convolution(activate([normed], layout, activation), weight, layout, axis)


def convolve_unpadded(x: Tensor, weight: Tensor, bias: Tensor | None, stride: int) -> Tensor:
    """Convolves one sequence without padding: [time, in] -> [(time - kernel) / stride + 1, out]."""
    out = convolve_sequence(x, weight, ConvAxis(weight.shape[2], stride))
    return out if bias is None else out + bias.to(out.dtype)


@operation("cpu")
def convolve_sequence(x: Tensor, weight: Tensor, axis: ConvAxis) -> Tensor:
    """Convolves one sequence, [time, in] -> [time / stride, out]."""
    return _convolve_as_image(x, weight, axis)


def _convolve_as_image(x: Tensor, weight: Tensor, axis: ConvAxis) -> Tensor:
    """Convolves a sequence as an image one pixel high, since libraries are fastest along the last axis."""
    return reference_convolution(x[None], weight[:, :, None], None, ConvAxis(), axis).squeeze(0)


class _ReferenceDepthwise(torch.autograd.Function):
    """A depthwise convolution. PyTorch's CPU backward pass for long kernels takes 50 times its forward."""

    BLOCK = 32

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, dilation: int, left: int, right: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.geometry = (dilation, left, right)
        return _convolve_as_image(x, weight, ConvAxis(weight.shape[2], 1, dilation, left, right))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), (dilation, left, right), block = (
            ctx.saved_tensors,
            ctx.geometry,
            _ReferenceDepthwise.BLOCK,
        )
        x_grad = _convolve_as_image(grad, weight.flip(2), ConvAxis(weight.shape[2], 1, dilation, right, left))
        # For each channel, multiply every frame of a block of the gradient with every frame of x near
        # that block. A tap's gradient is then the sum of one diagonal.
        spare, span = -len(x) % block, block + left + right
        blocks = (
            F.pad(grad, (0, 0, 0, spare)).unflatten(0, (-1, block)).mT.contiguous()
        )  # [n, channels, block]
        near = (
            F.pad(x, (0, 0, left, right + spare)).unfold(0, span, block).contiguous()
        )  # [n, channels, span]
        products = blocks.permute(1, 2, 0) @ near.transpose(0, 1)  # [channels, block, span]
        diagonals = products.as_strided(
            (len(weight), block, weight.shape[2]), (block * span, span + 1, dilation)
        )
        return x_grad, diagonals.sum(1)[:, None], None, None, None


def reference_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, time: ConvAxis, band: ConvAxis
) -> Tensor:
    """Convolves [time, bands, in] with [out, in / groups, time, bands], in the dtype of `x`."""
    padding = (time.before, band.before)
    # If oneDNN pads an input that is shorter than the stride, its bf16 weight gradient is garbage.
    if padding != (time.after, band.after) or x.shape[0] < time.stride or x.shape[1] < band.stride:
        x, padding = F.pad(x, (0, 0, band.before, band.after, time.before, time.after)), (0, 0)
    # Such a tensor is already a channels-last image, the fastest form there is.
    image, groups = x[None].permute(0, 3, 1, 2), x.shape[2] // weight.shape[1]
    is_narrow_depthwise = weight.shape[1] == 1 and 1 < groups <= _NARROW_CHANNELS
    dtype = torch.promote_types(x.dtype, torch.float32) if is_narrow_depthwise else x.dtype
    bias = None if bias is None else bias.to(dtype)
    strides, dilations = (time.stride, band.stride), (time.dilation, band.dilation)
    out = F.conv2d(image.to(dtype), weight.to(dtype), bias, strides, padding, dilations, groups).to(x.dtype)
    return out.permute(0, 2, 3, 1).squeeze(0)  # the gradient of an index would be a copy


@operation("cpu")
def convolution_relu(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    time: ConvAxis,
    band: ConvAxis,
    gaps: Tensor | None,
    dtype: torch.dtype,
) -> Tensor:
    """Applies a dense `reference_convolution` and ReLU, in `dtype`, and zeroes the times in `gaps`."""
    return masked_relu_(reference_convolution(x, weight, bias, time, band).to(dtype), gaps)


def masked_relu_(x: Tensor, gaps: Tensor | None) -> Tensor:
    """Applies ReLU and zeroes the times in `gaps`, in place."""
    is_trained = x.requires_grad and not torch.compiler.is_compiling()
    return _MaskedRelu.apply(x, gaps) if is_trained else _masked_relu_(x, gaps)


def _masked_relu_(x: Tensor, gaps: Tensor | None) -> Tensor:
    return (x if gaps is None else x.index_fill_(0, gaps, 0)).relu_()


class _MaskedRelu(torch.autograd.Function):
    """Hides that it overwrites a convolution's output. That is a view, whose gradient autograd would copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, gaps: Tensor | None) -> Tensor:
        ctx.save_for_backward(out := _masked_relu_(x.data, gaps))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return torch.ops.aten.threshold_backward(grad, *ctx.saved_tensors, 0), None
