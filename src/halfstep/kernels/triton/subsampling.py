"""Subsampling's 3×3 convolutions with a stride of 2 in which an output channel reads one input channel."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels.convolution import ConvAxis
from halfstep.kernels.triton.launch import Kernel, blocks, zeros

_PLACES, _CHANNELS = tl.constexpr(8), tl.constexpr(64)
_PROGRAMS = 2048
"""Each takes many tiles, so that it loads the filters, and adds to their gradient, only once."""


def first_convolution(
    x: Tensor, weight: Tensor, bias: Tensor, axis: ConvAxis, gaps: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    return None if x.requires_grad else _Strided.apply(x, weight, bias, axis, gaps, dtype, True)


def strided_depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor, axis: ConvAxis) -> Tensor:
    return _Strided.apply(x, weight, bias, axis, None, x.dtype, False)


def _launch(kernel: Kernel, x: Tensor, out: Tensor, before: int, *others: Tensor | bool | None) -> None:
    across = blocks(out.shape[2], _CHANNELS.value)
    grid = min(blocks(out.shape[0] * out.shape[1], _PLACES.value), blocks(_PROGRAMS, across)), across
    kernel(grid, x, *others, len(x), len(out), *x.shape[1:], *out.shape[1:], before)


class _Strided(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        axis: ConvAxis,
        gaps: Tensor | None,
        dtype: torch.dtype,
        with_relu: bool,
    ) -> Tensor:
        x, weight = x.contiguous(), weight.contiguous()
        out = x.new_empty(*map(axis.outputs, x.shape[:2]), len(weight), dtype=dtype)
        _launch(_forward, x, out, axis.before, weight, bias, out, with_relu)
        if gaps is not None:
            out.index_fill_(0, gaps, 0)
        ctx.save_for_backward(x, weight, bias if with_relu else None, gaps)
        ctx.before = axis.before
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, bias, gaps), grad, x_grad = ctx.saved_tensors, grad.contiguous(), None
        sums = zeros(x, *weight.shape), zeros(x, len(weight))
        if gaps is not None:
            grad.index_fill_(0, gaps, 0)  # it comes from the next stage alone
        _launch(_filter_gradients, x, grad, ctx.before, grad, weight, bias, *sums)
        if ctx.needs_input_grad[0]:
            _launch(_input_gradient, x_grad := torch.empty_like(x), grad, ctx.before, grad, weight)
        return x_grad, *sums, None, None, None, None


@triton.jit
def _filters(weight: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    taps = ()
    for tap in tl.static_range(9):
        taps += (tl.load(weight + channels * 9 + tap, channels < WIDTH, 0.0).to(tl.float32),)
    return taps


@triton.jit
def _patch(
    x: tl.tensor,
    time: tl.tensor,
    band: tl.tensor,
    channels: tl.tensor,
    frames: tl.tensor,
    BANDS: tl.constexpr,
    INPUTS: tl.constexpr,
) -> tl.tuple:
    """Loads the nine values from this time and band on. A single input channel is shared by all outputs."""
    values = ()
    for tap in tl.static_range(9):
        row, column = time + tap // 3, band + tap % 3
        exists = (row >= 0) & (row < frames) & (column >= 0) & (column < BANDS)
        if INPUTS == 1:
            value = tl.load(x + row * BANDS + column, exists, 0.0)
        else:
            value = tl.load(x + (row * BANDS + column) * INPUTS + channels, exists & (channels < INPUTS), 0.0)
        values += (value.to(tl.float32),)
    return values


@Kernel
def _forward(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    WITH_RELU: tl.constexpr,
    frames: tl.int32,
    out_frames: tl.int32,
    BANDS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BEFORE: tl.constexpr,
) -> None:
    channels = (tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS))[None, :]
    taps, shift = _filters(weight, channels, WIDTH), tl.load(bias + channels, channels < WIDTH).to(tl.float32)
    for first in range(tl.program_id(0) * _PLACES, out_frames * OUT_BANDS, tl.num_programs(0) * _PLACES):
        places = (first + tl.arange(0, _PLACES))[:, None]
        time, band = places // OUT_BANDS, places % OUT_BANDS
        values, y = _patch(x, 2 * time - BEFORE, 2 * band - BEFORE, channels, frames, BANDS, INPUTS), shift
        for tap in tl.static_range(9):
            y += values[tap] * taps[tap]
        if WITH_RELU:
            y = tl.where(y < 0, 0.0, y)
        tl.store(out + places.to(tl.int64) * WIDTH + channels, y, (time < out_frames) & (channels < WIDTH))


@Kernel
def _filter_gradients(
    x: tl.tensor,
    out_grad: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    weight_grad: tl.tensor,
    bias_grad: tl.tensor,
    frames: tl.int32,
    out_frames: tl.int32,
    BANDS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BEFORE: tl.constexpr,
) -> None:
    """The bias is given if the output went through ReLU. Computing that again is faster than reading it."""
    own = tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS)
    channels, bias_sum, sums = own[None, :], tl.zeros([_PLACES, _CHANNELS], tl.float32), ()
    for _ in tl.static_range(9):
        sums += (bias_sum,)
    if bias is not None:
        taps, shift = _filters(weight, channels, WIDTH), tl.load(bias + channels, channels < WIDTH, 0.0)
    for first in range(tl.program_id(0) * _PLACES, out_frames * OUT_BANDS, tl.num_programs(0) * _PLACES):
        places = (first + tl.arange(0, _PLACES))[:, None]
        time, band = places // OUT_BANDS, places % OUT_BANDS
        at, exists = places.to(tl.int64) * WIDTH + channels, (time < out_frames) & (channels < WIDTH)
        grad = tl.load(out_grad + at, exists, 0.0).to(tl.float32)
        values, added = _patch(x, 2 * time - BEFORE, 2 * band - BEFORE, channels, frames, BANDS, INPUTS), ()
        if bias is not None:
            y = shift
            for tap in tl.static_range(9):
                y += values[tap] * taps[tap]
            grad = tl.where(y > 0, grad, 0.0)
        for tap in tl.static_range(9):
            added += (sums[tap] + values[tap] * grad,)
        sums, bias_sum = added, bias_sum + grad
    for tap in tl.static_range(9):
        tl.atomic_add(weight_grad + own * 9 + tap, tl.sum(sums[tap], 0), own < WIDTH, sem="relaxed")
    tl.atomic_add(bias_grad + own, tl.sum(bias_sum, 0), own < WIDTH, sem="relaxed")


@Kernel
def _input_gradient(
    x_grad: tl.tensor,
    out_grad: tl.tensor,
    weight: tl.tensor,
    frames: tl.int32,
    out_frames: tl.int32,
    BANDS: tl.constexpr,
    INPUTS: tl.constexpr,
    OUT_BANDS: tl.constexpr,
    WIDTH: tl.constexpr,
    BEFORE: tl.constexpr,
) -> None:
    channels = (tl.program_id(1) * _CHANNELS + tl.arange(0, _CHANNELS))[None, :]
    taps = _filters(weight, channels, WIDTH)
    for first in range(tl.program_id(0) * _PLACES, frames * BANDS, tl.num_programs(0) * _PLACES):
        places = (first + tl.arange(0, _PLACES))[:, None]
        total = tl.zeros([_PLACES, _CHANNELS], tl.float32)
        for tap in tl.static_range(9):
            row, column = places // BANDS + BEFORE - tap // 3, places % BANDS + BEFORE - tap % 3
            is_row = (row >= 0) & (row % 2 == 0) & (row < 2 * out_frames)
            is_read = is_row & (column >= 0) & (column % 2 == 0) & (column < 2 * OUT_BANDS)
            at = (row // 2 * OUT_BANDS + column // 2) * WIDTH + channels
            total += tl.load(out_grad + at, is_read & (channels < WIDTH), 0.0).to(tl.float32) * taps[tap]
        tl.store(x_grad + places * WIDTH + channels, total, (places < frames * BANDS) & (channels < WIDTH))
