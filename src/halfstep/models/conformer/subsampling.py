"""The convolutions that lower a Conformer's frame rate."""

from functools import partial

import torch
from torch import Tensor

from halfstep.kernels.convolution import ConvAxis, convolution_relu, masked_relu_
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.linear import linear
from halfstep.kernels.subsampling import (
    Size,
    depthwise_stage,
    first_convolution,
    strided_depthwise_convolution,
    subsample,
    subsampled_sizes,
)
from halfstep.models.conformer.config import SubsamplingConfig
from halfstep.nn.weights import Linear, Prepackable, Weighted, module_list


class StridedConv(Prepackable):
    """A 3×3 convolution with a stride of 2, and ReLU. A separable one is depthwise and then pointwise."""

    def __init__(self, inputs: int, outputs: int, separable: bool, causal: bool) -> None:
        super().__init__()
        self.conv = Weighted((outputs, 1 if separable else inputs, 3, 3), bias=True, init="torch")
        self.pointwise = Weighted((outputs, outputs, 1, 1), bias=True, init="torch") if separable else None
        self.axis = ConvAxis(kernel=3, stride=2, before=2 if causal else 1, after=1)
        self.is_separable = separable

    @property
    def filters(self) -> tuple[Tensor, Tensor]:
        assert self.conv.bias is not None
        return self.conv.weight, self.conv.bias

    def packed_parts(self) -> list[Weighted]:
        return [self.pointwise] if self.pointwise else []

    def forward(self, x: Tensor, gaps: Tensor | None, dtype: torch.dtype) -> Tensor:
        """Maps [time, bands, channels], and zeroes the `gaps` between utterances to pad the next stage."""
        if self.pointwise is None and x.shape[2] == 1:
            return first_convolution(x, *self.filters, self.axis, gaps, dtype)
        if self.pointwise is None:
            return convolution_relu(x, *self.filters, self.axis, self.axis, gaps, dtype)
        return self.mix_channels(strided_depthwise_convolution(x, *self.filters, self.axis), gaps)

    def mix_channels(self, x: Tensor, gaps: Tensor | None) -> Tensor:
        assert self.pointwise
        mixed = linear(x.flatten(0, 1), self.pointwise.weight.flatten(1), self.pointwise.bias)
        return masked_relu_(mixed.view_as(x), gaps)

    def flops(self, outputs: int) -> int:
        return self.conv.flops(outputs) + (self.pointwise.flops(outputs) if self.pointwise else 0)


class Subsampling(Prepackable):
    """Strided convolutions, followed by a projection to the model's width.

    With 16-bit activations, the first convolution stays in fp32, as it reads unrounded features. So does the
    projection in fp16, as its output is scaled up further.
    """

    def __init__(self, config: SubsamplingConfig, features: int, width: int) -> None:
        super().__init__()
        self.config, channels = config, config.channels or width
        self.stages = module_list(
            StridedConv(channels if number else 1, channels, config.separable and number > 0, config.causal)
            for number in range(config.factor.bit_length() - 1)
        )
        self.bands = self.sizes(features)
        self.project = Linear(self.bands[-1] * (channels if self.stages else 1), width)

    def sizes(self, size: Size) -> list[Size]:
        """Returns the size of either axis at the input, and then after each stage."""
        return subsampled_sizes(size, self.stages)

    def forward(self, x: Tensor, layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Layout]:
        """Maps [frames, features] to [frames / factor, width]."""
        if isinstance(layout, PackedLayout) and self.runs_prepacked(x) and x.dtype == dtype:
            x, layout = self._for_inference(x, layout)
            return self.project(x.mT.flatten(1)), layout
        return subsample(x, layout, self.stages, dtype, partial(self._projected, exact=x.dtype))

    def _projected(self, x: Tensor, exact: torch.dtype) -> Tensor:
        x = x if x.dtype == torch.bfloat16 else x.to(exact)
        # The weight has channels before frequencies, and is smaller than `x`.
        weight = self.project.weight.to(x.dtype).unflatten(1, (-1, self.bands[-1])).mT.flatten(1)
        return linear(x.flatten(1), weight, self.project.bias).to(exact)

    def _for_inference(self, x: Tensor, layout: PackedLayout) -> tuple[Tensor, PackedLayout]:
        if not self.config.separable or len(self.stages) < 2:
            out = PackedLayout(self.sizes(layout.lengths)[-1])
            return self.unbatched(lambda x, one: subsample(x, one, self.stages, x.dtype)[0], x, layout), out
        for number, stage in enumerate(self.stages[1:]):
            x, layout = depthwise_stage(x, layout, None if number else self.stages[0], stage)
            pointwise = stage.prepacked_for(rows := x.flatten(0, 1)) or stage.prepacked_as(x.dtype)
            x = pointwise(rows, activation="relu").view_as(x)
        return x, layout

    def flops(self, layout: PackedLayout) -> int:
        frames = [int(lengths.sum()) for lengths in self.sizes(layout.lengths)]
        stages = zip(self.stages, frames[1:], self.bands[1:], strict=True)
        return sum(stage.flops(count * bands) for stage, count, bands in stages) + self.project.flops(
            frames[-1]
        )

    def first_flops(self, layout: PackedLayout) -> int:
        """Counts the FLOPs of the layer that reads the features."""
        if not self.stages:
            return self.project.flops(layout.frames)
        return self.stages[0].flops(int(self.sizes(layout.lengths)[1].sum()) * self.bands[1])
