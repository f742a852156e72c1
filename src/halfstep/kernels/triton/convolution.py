"""Depthwise convolution along time, fused with a bias after it, and a GLU or a batch norm before it.

A thread keeps 16 consecutive frames of its channels in registers, as a tuple, and takes the taps in groups.
So it loads a value once for each group of taps, and not once for each tap.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels.convolution import ConvAxis
from halfstep.kernels.layout import DeviceLayout, Layout, PackedLayout
from halfstep.kernels.norm import Affine, Statistics
from halfstep.kernels.operators import operator
from halfstep.kernels.triton.functions import activated
from halfstep.kernels.triton.launch import Kernel, blocks, with_warps, zeros
from halfstep.kernels.triton.norm import input_gradient

_FRAMES, _CHANNELS = tl.constexpr(16), tl.constexpr(128)
_PARTS = 32
"""The weight's gradient is summed over this many parts of the batch."""


def depthwise_convolution(x: Tensor, weight: Tensor, layout: Layout, axis: ConvAxis) -> Tensor | None:
    if not isinstance(layout, PackedLayout | DeviceLayout):
        return None
    out = _Depthwise.apply(x, weight, None, layout.bounds, axis.dilation, axis.before)
    return layout.subsample(out, axis.stride)


def gated_depthwise_convolution(
    x: Tensor, weight: Tensor, bias: Tensor | None, layout: Layout, axis: ConvAxis
) -> Tensor | None:
    if not isinstance(layout, PackedLayout | DeviceLayout):
        return None
    return _Depthwise.apply(x, weight, bias, layout.bounds, axis.dilation, axis.before)


def activated_depthwise_convolution(
    like: Tensor, normed: Affine, activation: str, weight: Tensor, layout: Layout, axis: ConvAxis
) -> Tensor | None:
    if not (isinstance(layout, PackedLayout) and normed.statistics and activation in ("relu", "silu")):
        return None
    settings = normed.statistics, activation, layout.bounds, axis.dilation, axis.before
    return layout.subsample(
        _NormedDepthwise.apply(like, normed.scale, normed.shift, weight, *settings), axis.stride
    )


class _NormedDepthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        scale: Tensor,
        shift: Tensor,
        weight: Tensor,
        statistics: Statistics,
        activation: str,
        bounds: Tensor,
        *geometry: int,
    ) -> Tensor:
        x, taps = x.contiguous(), weight[:, 0].T.contiguous()
        ctx.save_for_backward(x, scale, shift, taps, bounds)
        ctx.statistics, ctx.settings = statistics, (*geometry, statistics.eps, activation)
        return _triton_depthwise(x, taps, None, bounds, [scale, shift, *statistics[:2]], *ctx.settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, shift, taps, bounds = ctx.saved_tensors
        weight_grad, sums = zeros(x, taps.shape[1], 1, taps.shape[0]), zeros(x, 2, x.shape[1])
        norm = [scale, shift, *ctx.statistics[:2]]
        grad = _triton_depthwise_backward(
            grad.contiguous(), x, taps, bounds, weight_grad, sums, norm, *ctx.settings
        )
        x_grad = input_gradient(grad, (x, scale, shift, ctx.statistics), sums)
        return x_grad, *sums, weight_grad, None, None, None, None, None


class _Depthwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, bounds: Tensor, dilation: int, before: int
    ) -> Tensor:
        x, taps = x.contiguous(), weight[:, 0].T.contiguous()
        ctx.save_for_backward(x, taps, bounds)
        ctx.geometry, ctx.has_bias = (dilation, before, 0.0, "identity"), bias is not None
        return _triton_depthwise(x, taps, bias, bounds, [], dilation, before, 0.0, "identity")

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, taps, bounds = ctx.saved_tensors
        weight_grad = zeros(x, taps.shape[1], 1, taps.shape[0])
        bias_grad = zeros(x, taps.shape[1]) if ctx.has_bias else None
        x_grad = _triton_depthwise_backward(
            grad.contiguous(), x, taps, bounds, weight_grad, bias_grad, [], *ctx.geometry
        )
        return x_grad, weight_grad, bias_grad, None, None, None


def _settings(x: Tensor, taps: Tensor, dilation: int, before: int) -> dict[str, int]:
    kernel, width = taps.shape
    group = blocks(kernel, blocks(kernel, max(16 // dilation, 1)))
    sizes = {"WIDTH": width, "KERNEL": kernel, "GROUP": group, "DILATION": dilation, "BEFORE": before}
    return sizes | {"IS_GATED": x.shape[1] > width, "num_stages": 1, **with_warps(x.element_size())}


@operator("CompositeExplicitAutograd", flops=lambda x, taps, *_: 2 * len(x) * taps.numel())
def _triton_depthwise(
    x: Tensor,
    taps: Tensor,
    bias: Tensor | None,
    bounds: Tensor,
    norm: list[Tensor],
    dilation: int,
    before: int,
    eps: float,
    activation: str,
) -> Tensor:
    """`norm` is empty, or has the scale, shift, mean and variance that `x` passes before the activation."""
    out = x.new_empty(x.shape[0], taps.shape[1])
    grid = blocks(x.shape[0], _FRAMES.value), blocks(taps.shape[1], _CHANNELS.value)
    settings = _settings(x, taps, dilation, before)
    _forward(
        grid, x, taps, bias, bounds, out, x.shape[0], (*norm, eps) if norm else None, activation, **settings
    )
    return out


@operator(
    "CompositeExplicitAutograd",
    "weight_grad",
    "sums",
    flops=lambda _, x, taps, *__: 4 * len(x) * taps.numel(),
)
def _triton_depthwise_backward(
    grad: Tensor,
    x: Tensor,
    taps: Tensor,
    bounds: Tensor,
    weight_grad: Tensor,
    sums: Tensor | None,
    norm: list[Tensor],
    dilation: int,
    before: int,
    eps: float,
    activation: str,
) -> Tensor:
    """`sums` gets the bias's gradient. With a norm, it gets those of the scale and the shift instead, and the
    result is the gradient of the norm's output."""
    x_grad, settings, frames = torch.empty_like(x), _settings(x, taps, dilation, before), x.shape[0]
    part = blocks(frames, _PARTS * _FRAMES.value) * _FRAMES.value
    programs = blocks(frames, part) * blocks(settings["KERNEL"], settings["GROUP"])
    grid = programs + blocks(frames, _FRAMES.value), blocks(taps.shape[1], _CHANNELS.value)
    tensors, norm_and_eps = (grad, x, taps, bounds, x_grad, weight_grad, sums), (*norm, eps) if norm else None
    _backward(grid, *tensors, frames, part, programs, norm_and_eps, activation, **settings)
    return x_grad


@triton.jit
def _window(
    x: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
    WIDTH: tl.constexpr,
    IS_GATED: tl.constexpr,
    factors: tl.tuple = None,
    ACTIVATION: tl.constexpr = "identity",
) -> tl.tuple:
    """Loads COUNT rows of this program's channels, with zeros for those outside begin to end."""
    PITCH: tl.constexpr = 2 * WIDTH if IS_GATED else WIDTH
    channels = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    x, is_channel, rows = x + first * PITCH + channels, channels < WIDTH, ()
    for i in tl.static_range(COUNT):
        exists = is_channel & ((first + i >= begin) & (first + i < end))
        row = tl.load(x + i * PITCH, exists, 0.0).to(tl.float32)
        if IS_GATED:
            row /= 1 + tl.exp(-tl.load(x + (i * PITCH + WIDTH), exists, 0.0).to(tl.float32))
        if factors is not None:
            row = tl.where(
                exists, activated((row - factors[0]) * factors[2] + factors[3], ACTIVATION)[0], 0.0
            )
        rows += (row,)
    return rows


@triton.jit
def _factors(norm: tl.tuple, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """Returns the mean, the inverse deviation, that times the scale, and the shift."""
    exists = channels < WIDTH
    inverse = tl.rsqrt(tl.load(norm[3] + channels, exists, 1.0) + norm[4])
    scale, shift = tl.load(norm[0] + channels, exists, 0.0), tl.load(norm[1] + channels, exists, 0.0)
    return tl.load(norm[2] + channels, exists, 0.0), inverse, inverse * scale, shift


@triton.jit
def _zeros(COUNT: tl.constexpr) -> tl.tuple:
    rows, row = (), tl.zeros([_CHANNELS], tl.float32)
    for _ in tl.static_range(COUNT):
        rows += (row,)
    return rows


@triton.jit
def _correlated(
    x: tl.tensor,
    taps: tl.tensor,
    first: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    WIDTH: tl.constexpr,
    KERNEL: tl.constexpr,
    GROUP: tl.constexpr,
    DILATION: tl.constexpr,
    IS_GATED: tl.constexpr,
    IS_FLIPPED: tl.constexpr,
    factors: tl.tuple = None,
    ACTIVATION: tl.constexpr = "identity",
) -> tl.tuple:
    """Returns the outputs whose first taps lie at the rows from `first` on."""
    sums = _zeros(_FRAMES)
    for tap in range(0, KERNEL, GROUP):
        rows = _window(
            x,
            first + tap * DILATION,
            begin,
            end,
            _FRAMES + (GROUP - 1) * DILATION,
            WIDTH,
            IS_GATED,
            factors,
            ACTIVATION,
        )
        weights = _window(taps, KERNEL - GROUP - tap if IS_FLIPPED else tap, 0, KERNEL, GROUP, WIDTH, False)
        added = ()
        for i in tl.static_range(_FRAMES):
            total = sums[i]
            for k in tl.static_range(GROUP):
                total += rows[i + k * DILATION] * weights[GROUP - 1 - k if IS_FLIPPED else k]
            added += (total,)
        sums = added
    return sums


@Kernel
def _forward(
    x: tl.tensor,
    taps: tl.tensor,
    bias: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    frames: tl.int32,
    norm: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    KERNEL: tl.constexpr,
    GROUP: tl.constexpr,
    DILATION: tl.constexpr,
    BEFORE: tl.constexpr,
    IS_GATED: tl.constexpr,
) -> None:
    channels = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    factors = None if norm is None else _factors(norm, channels, WIDTH)
    row = tl.program_id(0) * _FRAMES
    last = tl.minimum(row + _FRAMES, frames)
    while row < last:  # once for each utterance in the tile
        begin, end = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
        sums = _correlated(
            x,
            taps,
            row - BEFORE,
            begin,
            end,
            WIDTH,
            KERNEL,
            GROUP,
            DILATION,
            IS_GATED,
            False,
            factors,
            ACTIVATION,
        )
        shift = 0.0 if bias is None else tl.load(bias + channels, channels < WIDTH).to(tl.float32)
        end = tl.minimum(end, last)
        for i in tl.static_range(_FRAMES):
            tl.store(
                out + (row + i) * WIDTH + channels, sums[i] + shift, (channels < WIDTH) & (row + i < end)
            )
        row = end


@Kernel
def _backward(
    grad: tl.tensor,
    x: tl.tensor,
    taps: tl.tensor,
    bounds: tl.tensor,
    x_grad: tl.tensor,
    weight_grad: tl.tensor,
    small_grads: tl.tensor,
    frames: tl.int32,
    part: tl.int32,
    programs: tl.int32,
    norm: tl.tuple,
    ACTIVATION: tl.constexpr,
    WIDTH: tl.constexpr,
    KERNEL: tl.constexpr,
    GROUP: tl.constexpr,
    DILATION: tl.constexpr,
    BEFORE: tl.constexpr,
    IS_GATED: tl.constexpr,
) -> None:
    """The first `programs` each take a group of taps through `part` frames. The others give `x_grad`."""
    GROUPS: tl.constexpr = (KERNEL + GROUP - 1) // GROUP
    channels, program = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS), tl.program_id(0)
    factors = None if norm is None else _factors(norm, channels, WIDTH)
    if program < programs:
        tap, row = program % GROUPS * GROUP, program // GROUPS * part
        last, sums, bias_sum = (
            tl.minimum(row + part, frames),
            _zeros(GROUP),
            tl.zeros([_CHANNELS], tl.float32),
        )
        while row < last:
            begin, end = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
            grads = _window(grad, row, row, tl.minimum(end, last), _FRAMES, WIDTH, False)
            first = row - BEFORE + tap * DILATION
            rows, added = (
                _window(
                    x,
                    first,
                    begin,
                    end,
                    _FRAMES + (GROUP - 1) * DILATION,
                    WIDTH,
                    IS_GATED,
                    factors,
                    ACTIVATION,
                ),
                (),
            )
            for k in tl.static_range(GROUP):
                total = sums[k]
                for i in tl.static_range(_FRAMES):
                    total += rows[i + k * DILATION] * grads[i]
                added += (total,)
            for i in tl.static_range(_FRAMES):
                bias_sum += grads[i]
            sums, row = added, tl.minimum(row + _FRAMES, end)
        for k in tl.static_range(GROUP):
            exists = (channels < WIDTH) & (tap + k < KERNEL)
            tl.atomic_add(weight_grad + channels * KERNEL + tap + k, sums[k], exists, sem="relaxed")
        if small_grads is not None and norm is None:
            tl.atomic_add(small_grads + channels, bias_sum, (channels < WIDTH) & (tap == 0), sem="relaxed")
    else:
        row, scale_sum, shift_sum = (program - programs) * _FRAMES, _zeros(1)[0], _zeros(1)[0]
        last = tl.minimum(row + _FRAMES, frames)
        while row < last:
            begin, end = tl.load(bounds + 2 * row), tl.load(bounds + 2 * row + 1)
            first = row + BEFORE - (KERNEL - 1) * DILATION
            results = _correlated(grad, taps, first, begin, end, WIDTH, KERNEL, GROUP, DILATION, False, True)
            end = tl.minimum(end, last)
            for i in tl.static_range(_FRAMES):
                exists = (channels < WIDTH) & (row + i < end)
                if IS_GATED:
                    at = (row + i) * (2 * WIDTH) + channels
                    value = tl.load(x + at, exists).to(tl.float32)
                    gate = 1 / (1 + tl.exp(-tl.load(x + at + WIDTH, exists).to(tl.float32)))
                    tl.store(x_grad + at, results[i] * gate, exists)
                    tl.store(x_grad + at + WIDTH, results[i] * value * gate * (1 - gate), exists)
                elif norm is not None:
                    centered = (
                        tl.load(x + (row + i) * WIDTH + channels, exists, 0.0).to(tl.float32) - factors[0]
                    )
                    slope = activated(centered * factors[2] + factors[3], ACTIVATION)[1]
                    normed_grad = tl.where(exists, results[i] * slope, 0.0)
                    scale_sum, shift_sum = scale_sum + normed_grad * centered, shift_sum + normed_grad
                    tl.store(x_grad + (row + i) * WIDTH + channels, normed_grad, exists)
                else:
                    tl.store(x_grad + (row + i) * WIDTH + channels, results[i], exists)
            row = end
        if norm is not None:
            tl.atomic_add(small_grads + channels, scale_sum * factors[1], channels < WIDTH, sem="relaxed")
            tl.atomic_add(small_grads + WIDTH + channels, shift_sum, channels < WIDTH, sem="relaxed")
