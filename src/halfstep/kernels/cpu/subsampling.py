"""C kernels for subsampling: a Conformer's two dense convolutions, and a FastConformer's depthwise ones."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.kernels.cpu import native
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.subsampling import SubsamplingStage, subsampled_sizes

_TILE, _TILE_IN_PAIRS, _PARTS = 4, 3, 21
"""These equal the two values of OUTPUTS, and CHUNK_TASKS in subsampling.c."""


def subsample(
    x: Tensor,
    layout: Layout,
    stages: Sequence[SubsamplingStage],
    dtype: torch.dtype,
    project: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, PackedLayout] | None:
    if x.dtype != torch.float32 or dtype not in (torch.float32, torch.bfloat16) or x.requires_grad:
        return None
    if len(stages) < 2 or not isinstance(layout, PackedLayout):
        return None
    if stages[1].is_separable:
        for number, stage in enumerate(stages[1:]):
            x, layout = _depthwise(x, layout, None if number else stages[0], stage, dtype)
            x = stage.mix_channels(x, None)
        return project(x) if project else x, layout
    if len(stages) > 2:
        return None
    (second, bias), before = stages[1].filters, stages[0].axis.before
    out = PackedLayout(subsampled_sizes(layout.lengths, stages)[-1])
    side = _TILE_IN_PAIRS if native.in_pairs(dtype) else _TILE
    tiles = out.strided(side)
    sequence_ids, times = tiles.host_rows(np.arange(len(out)), step=0), tiles.host_rows(0 * out.starts, side)
    spans = np.stack(
        [layout.starts[sequence_ids], layout.lengths[sequence_ids], times, out.starts[sequence_ids]], axis=1
    )
    settings = (torch.from_numpy(spans), out.frames, dtype, before)
    x = _Subsample.apply(x.contiguous(), _taps_and_bias(stages[0]), second.flatten(2), bias, *settings)
    return project(x) if project else x, out


def depthwise_stage(
    x: Tensor, layout: PackedLayout, first: SubsamplingStage | None, stage: SubsamplingStage
) -> tuple[Tensor, PackedLayout]:
    return _depthwise(x, layout, first, stage, x.dtype)


def _depthwise(
    x: Tensor,
    layout: PackedLayout,
    first: SubsamplingStage | None,
    stage: SubsamplingStage,
    dtype: torch.dtype,
) -> tuple[Tensor, PackedLayout]:
    stages = [first, stage] if first else [stage]
    out, bands = (
        PackedLayout(subsampled_sizes(layout.lengths, stages)[-1]),
        subsampled_sizes(x.shape[1], stages)[-1],
    )
    weights = (_taps_and_bias(first) if first else None, _taps_and_bias(stage))
    settings = layout.offsets, out.offsets, out.frames, bands, stage.axis.before, dtype
    return _DepthwiseStage.apply(x.contiguous(), *weights, settings), out


def _taps_and_bias(stage: SubsamplingStage) -> Tensor:
    weight, bias = stage.filters
    return torch.cat([weight.flatten(1).T, bias[None]])


def _depthwise_flops(x: Tensor, first: Tensor | None, weights: Tensor, *others: Any) -> int:
    return 18 * weights.shape[1] * others[2] * others[3] * (1 if first is None else 5)


@native.operator(flops=_depthwise_flops)
def _depthwise_stage(
    x: Tensor,
    first: Tensor | None,
    weights: Tensor,
    offsets: Tensor,
    out_offsets: Tensor,
    frames: int,
    bands: int,
    before: int,
    dtype: torch.dtype,
) -> Tensor:
    out = x.new_empty(frames, bands, weights.shape[1], dtype=dtype)
    sizes = offsets.shape[0] - 1, x.shape[1], weights.shape[1], before, 0
    native.call(
        "separable_subsampling", x, first, weights, out, None, None, offsets, out_offsets, *sizes, dtype
    )
    return out


@native.operator(
    "x_grad",
    flops=lambda grad, _, x, first, *__: 18 * grad.numel() * (2 if first is None else 10),
    recomputed=lambda grad, _, x, first, *__: 18 * grad.numel() * (0 if first is None else 4),
)
def _depthwise_stage_backward(
    grad: Tensor,
    x_grad: Tensor | None,
    x: Tensor,
    first: Tensor | None,
    weights: Tensor,
    offsets: Tensor,
    out_offsets: Tensor,
    before: int,
) -> Tensor:
    """Returns the gradients of `first` and of `weights`."""
    sums = weights.new_zeros(min(grad.shape[0] // 64 + 1, 16), 2, *weights.shape)
    sizes = offsets.shape[0] - 1, x.shape[1], weights.shape[1], before, sums.shape[0]
    native.call(
        "separable_subsampling",
        x,
        first,
        weights,
        grad,
        x_grad,
        sums,
        offsets,
        out_offsets,
        *sizes,
        grad.dtype,
    )
    return sums.sum(0)


class _DepthwiseStage(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, first: Tensor | None, weights: Tensor, settings: tuple[Any, ...]
    ) -> Tensor:
        ctx.save_for_backward(x, first, weights, *settings[:2])
        ctx.before = settings[4]
        return _depthwise_stage(x, first, weights, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, first, weights, offsets, out_offsets = ctx.saved_tensors
        x_grad = torch.empty_like(x) if first is None else None
        sums = _depthwise_stage_backward(
            grad.contiguous(), x_grad, x, first, weights, offsets, out_offsets, ctx.before
        )
        return x_grad, None if first is None else sums[0], sums[1], None


def _halved(size: Any, before: int) -> Any:
    return (size + before) // 2


def _flops(x: Tensor, channels: int, spans: Tensor, before: int) -> tuple[int, int]:
    """Counts each layer's FLOPs as a direct convolution, so that they do not depend on the algorithm."""
    frames, bands = _halved(spans[spans[:, 2] == 0, 1], before), _halved(x.shape[1], before)
    places = int(frames.sum()) * bands, int(_halved(frames, before).sum()) * _halved(bands, before)
    return 18 * channels * places[0], 18 * channels**2 * places[1]


def _forward_flops(x: Tensor, first: Tensor, *others: Any) -> int:
    return sum(_flops(x, first.shape[1], *others[-2:]))


def _backward_flops(x: Tensor, first: Tensor, *others: Any) -> int:
    return _forward_flops(x, first, *others) + _flops(x, first.shape[1], *others[-2:])[1]


@native.operator(flops=_forward_flops)
def _subsample(
    x: Tensor,
    first: Tensor,
    second: Tensor,
    bias: Tensor,
    frames: int,
    dtype: torch.dtype,
    spans: Tensor,
    before: int,
) -> Tensor:
    out = x.new_empty(frames, _halved(_halved(x.shape[1], before), before), bias.shape[0], dtype=dtype)
    tensors = (x, first, second.permute(2, 1, 0).contiguous(), bias.contiguous(), out)
    sizes = (spans.shape[0], x.shape[1], bias.shape[0], before, dtype, native.in_pairs(dtype))
    native.call("stem", *tensors, None, None, None, spans, *sizes)
    return out


@native.operator(flops=_backward_flops)
def _subsample_backward(
    x: Tensor, first: Tensor, second: Tensor, out: Tensor, grad: Tensor, spans: Tensor, before: int
) -> tuple[Tensor, Tensor]:
    second = second.permute(2, 0, 1).contiguous()
    grads = x.new_zeros(_PARTS, first.shape[0] + 1, out.shape[2]), torch.zeros_like(second)
    sizes = (spans.shape[0], x.shape[1], out.shape[2], before, out.dtype, native.in_pairs(out.dtype))
    native.call("stem", x, first, second, None, out, grad, *grads, spans, *sizes)
    return grads[0].sum(0), grads[1].permute(1, 2, 0)


class _Subsample(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        first: Tensor,
        second: Tensor,
        bias: Tensor,
        spans: Tensor,
        frames: int,
        dtype: torch.dtype,
        before: int,
    ) -> Tensor:
        first, ctx.before = first.contiguous(), before
        out = _subsample(x, first, second, bias, frames, dtype, spans, before)
        ctx.save_for_backward(x, first, second, out, spans)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, first, second, out, spans = ctx.saved_tensors
        small_grads, second_grad = _subsample_backward(
            x, first, second, out, grad.contiguous(), spans, ctx.before
        )
        return None, small_grads[:-1], second_grad, small_grads[-1], None, None, None, None
