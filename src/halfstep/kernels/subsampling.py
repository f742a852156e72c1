"""The strided 3×3 convolutions that lower a Conformer's frame rate, on packed frames."""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.convolution import ConvAxis, convolution_relu, reference_convolution
from halfstep.kernels.layout import Layout, PackedLayout, round_size
from halfstep.kernels.padding import RowPadding

Size = TypeVar("Size", int, NDArray[np.int64])
_MOST_VALUES = 2**30
"""A batch is convolved as one image, which with its gaps must stay below cuDNN's limit of 2³¹ values."""


class SubsamplingStage(Protocol):
    """A 3×3 convolution with a stride of 2, followed by ReLU."""

    axis: ConvAxis
    is_separable: bool

    @property
    def filters(self) -> tuple[Tensor, Tensor]:
        """The weight, [out, in, 3, 3], and the bias."""

    def mix_channels(self, x: Tensor, gaps: Tensor | None) -> Tensor:
        """Applies what follows a separable stage's depthwise convolution."""

    def __call__(self, x: Tensor, gaps: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Maps [time, bands, channels] to half the time and bands, with zeros at the times in `gaps`."""


def subsampled_sizes(size: Size, stages: Sequence[SubsamplingStage]) -> list[Size]:
    """Returns the size of either axis at the input, and then after each stage."""
    return list(accumulate(stages, lambda size, stage: (size + stage.axis.before) // 2, initial=size))


@operation("cpu")
def subsample(
    x: Tensor,
    layout: Layout,
    stages: Sequence[SubsamplingStage],
    dtype: torch.dtype,
    project: Callable[[Tensor], Tensor] | None = None,
) -> tuple[Tensor, Layout]:
    """Maps [frames, bands] to [frames / factor, bands / factor, channels], where each stage halves both.

    `project` is then applied to the frames. Here that precedes the copy that removes the gaps.
    """
    gaps, kept = None, None
    if isinstance(layout, PackedLayout):
        if len(layout) > 1 and stages and x.numel() // 4 * len(stages[0].filters[0]) > _MOST_VALUES:
            return _in_halves(x, layout, stages, dtype, project)
        x, gaps, kept, layout = _with_gaps(x, layout, stages)
    x = x[:, :, None]
    for number, stage in enumerate(stages):
        x = stage(x, gaps[number] if gaps else None, dtype)
    x = project(x) if project else x
    return x if kept is None else kept.unpad(x), layout


def _in_halves(
    x: Tensor, layout: PackedLayout, stages: Sequence[SubsamplingStage], *others: Any
) -> tuple[Tensor, Layout]:
    halves = [PackedLayout(lengths, layout.device) for lengths in np.array_split(layout.lengths, 2)]
    parts = zip(x.split([half.frames for half in halves]), halves, strict=True)
    out = torch.cat([subsample(part, half, stages, *others)[0] for part, half in parts])
    return out, PackedLayout(subsampled_sizes(layout.lengths, stages)[-1], layout.device)


def _with_gaps(
    x: Tensor, layout: PackedLayout, stages: Sequence[SubsamplingStage]
) -> tuple[Tensor, list[Tensor], RowPadding, PackedLayout]:
    """Returns one sequence with gaps, the gaps' rows after each stage, and the output's rows and layout."""
    levels = [PackedLayout(lengths, layout.device) for lengths in subsampled_sizes(layout.lengths, stages)]
    spans, factor = levels[-1].lengths + 1, 2 ** len(stages)
    starts, total = np.cumsum(spans) - spans, round_size(int(spans.sum())) * factor
    gaps = []
    for number, size in enumerate(subsampled_sizes(total, stages)[1:], start=1):
        real = levels[number].host_rows(starts * (factor >> number))
        gaps.append(layout.on_device(np.setdiff1d(np.arange(size), real, assume_unique=True)))
    spaced = x.new_zeros(total, x.shape[1]).index_copy_(0, layout.rows(starts * factor), x)
    kept = RowPadding(levels[-1].host_rows(starts), subsampled_sizes(total, stages)[-1], layout.device)
    return spaced, gaps, kept, levels[-1]


@operation("triton")
def first_convolution(
    x: Tensor, weight: Tensor, bias: Tensor, axis: ConvAxis, gaps: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """Runs the stage that reads the features, [time, bands, 1]."""
    return convolution_relu(x, weight, bias, axis, axis, gaps, dtype)


@operation("triton")
def strided_depthwise_convolution(x: Tensor, weight: Tensor, bias: Tensor, axis: ConvAxis) -> Tensor:
    """Applies a separable stage's depthwise convolution to [time, bands, channels]."""
    return reference_convolution(x, weight, bias, axis, axis)


@operation("cpu")
def depthwise_stage(
    x: Tensor, layout: PackedLayout, first: SubsamplingStage | None, stage: SubsamplingStage
) -> tuple[Tensor, PackedLayout]:
    """Applies a separable stage's depthwise convolution, for inference in fp32.

    `x` is [frames, bands, channels], or else the features, which pass through the stage `first` before.
    """
    clips = [first(clip[:, :, None], None, x.dtype) if first else clip for clip in layout.split(x)]
    clips = [reference_convolution(clip, *stage.filters, stage.axis, stage.axis) for clip in clips]
    return torch.cat(clips), PackedLayout(list(map(len, clips)), layout.device)
