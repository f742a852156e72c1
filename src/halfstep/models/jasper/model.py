"""Jasper, QuartzNet and Citrinet: blocks of convolutions along time, with residual connections."""

import math
from collections import Counter
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.norm import ACTIVATIONS, Normed, activate, gate
from halfstep.models.encoder import Encoder
from halfstep.models.jasper.config import JasperBlockConfig, JasperConfig
from halfstep.nn.casting import CastWeights
from halfstep.nn.norms import BatchNorm, GroupNorm
from halfstep.nn.weights import Linear, TimeConv, layer_stack, module_list


class ConvNorm(nn.Module):
    """A convolution and a norm. A separable one works first along time, then across channels."""

    def __init__(self, inputs: int, block: JasperBlockConfig, stride: int, config: JasperConfig) -> None:
        super().__init__()
        outputs, self.stride, self.groups = block.channels, stride, block.groups

        def along_time(outputs: int, groups: int, filters: int | None = None) -> TimeConv:
            return TimeConv(
                inputs,
                outputs,
                block.kernel,
                stride=stride,
                dilation=block.dilation,
                lookahead=block.lookahead,
                groups=groups,
                filters=filters,
                init=config.init,
            )

        self.depthwise = along_time(inputs, inputs, block.heads) if block.separable else None
        if block.separable:
            self.conv = TimeConv(inputs, outputs, groups=block.groups, init=config.init)
        else:
            self.conv = along_time(outputs, block.groups)
        norm_groups = {"group": config.norm_groups or outputs, "instance": outputs, "layer": 1}.get(
            config.norm
        )
        self.norm = GroupNorm(outputs, norm_groups) if norm_groups else BatchNorm(outputs, eps=1e-3)

    def forward(self, x: Any, layout: Layout, activation: str | None = None, rate: float = 0.0) -> Normed:
        """With an `activation`, `x` is the previous layer's output, which passes it and dropout first."""
        out_layout, depthwise = layout.strided(self.stride), self.depthwise
        if depthwise is not None:
            x = (
                depthwise.after_activation(x, layout, activation, rate)
                if activation
                else depthwise(x, layout)
            )
            layout = out_layout
        elif activation:
            x = activate([x], layout, activation, rate)
        out = self.norm(self.conv(x, layout), out_layout)
        if self.groups > 1:  # channel shuffle, so that the next layer's groups are mixed
            return activate([out], out_layout).unflatten(1, (self.groups, -1)).transpose(1, 2).flatten(1)
        return out

    def flops(self, outputs: int) -> int:
        return sum(conv.flops(outputs) for conv in (self.depthwise, self.conv) if conv is not None)


class SqueezeExcite(nn.Module):
    """Scales each channel by a gate that is computed from the utterance's mean."""

    def __init__(self, channels: int, ratio: int, context: int | None, config: JasperConfig) -> None:
        super().__init__()
        self.context = context
        self.squeeze = Linear(channels, channels // ratio, bias=False, init=config.init)
        self.expand = Linear(channels // ratio, channels, bias=False, init=config.init)
        self.activation = ACTIVATIONS[config.activation]

    def forward(self, x: Normed, layout: Layout) -> Normed:
        if not (self.training and self.context):
            return gate(x, layout, self._gains)
        x = activate([x], layout)
        spare = (layout.counts(layout.positions(x)[:, None].float()) - self.context).clamp_min(0)
        offsets = layout.positions(x)[:, None] - layout.spread((torch.rand_like(spare) * spare).floor())
        window = ((offsets >= 0) & (offsets < self.context)).to(x.dtype)
        return x * layout.spread(self._gains(layout.mean(x * window) / layout.mean(window)).to(x.dtype))

    def _gains(self, means: Tensor) -> Tensor:
        return self.expand(self.activation(self.squeeze(means))).sigmoid()

    def flops(self, utterances: int) -> int:
        return self.squeeze.flops(utterances) + self.expand.flops(utterances)


class JasperBlock(nn.Module):
    def __init__(self, sources: Sequence[int], block: JasperBlockConfig, config: JasperConfig) -> None:
        """`sources` are the widths that the residuals start from. The last is the block's own input."""
        super().__init__()
        self.block, self.activation = block, config.activation
        self.needs_lengths = block.total_stride > 1
        widths = [sources[-1], *[block.channels] * (block.repeat - 1)]
        strides = [*[1 if block.stride_last else block.stride] * (block.repeat - 1), block.stride]
        self.layers = module_list(
            ConvNorm(width, block, stride, config) for width, stride in zip(widths, strides, strict=True)
        )
        self.excite = (
            SqueezeExcite(block.channels, block.squeeze_excite, block.squeeze_excite_context, config)
            if block.squeeze_excite
            else None
        )
        projection = JasperBlockConfig(channels=block.channels, kernel=1)
        self.residuals = module_list(
            ConvNorm(width, projection, block.total_stride, config)
            for width in sources
            if block.residual != "none"
        )

    def forward(self, sources: Sequence[Tensor], in_layout: Layout) -> Tensor:
        rate = self.block.dropout if self.training else 0.0
        out, layout = sources[-1], in_layout
        with CastWeights(self, out, out.dtype):
            for number, layer in enumerate(self.layers):
                out = layer(out, layout, self.activation if number else None, rate)
                layout = layout.strided(layer.stride)
            branches = [out if self.excite is None else self.excite(out, layout)]
            branches += [
                residual(source, in_layout) for residual, source in zip(self.residuals, sources, strict=False)
            ]
        if self.block.residual_merge == "max":
            branches = [reduce(torch.maximum, (activate([branch], layout) for branch in branches))]
        return activate(branches, layout, self.activation, rate)


class _FlopCounts(NamedTuple):
    """Caches FLOP counts, since walking the layers at each step would slow a small model down."""

    per_frame: Counter[int]
    """The FLOPs per frame are keyed by the frame's stride."""
    per_utterance: int

    def of(self, layout: PackedLayout) -> int:
        by_frame = (flops * layout.strided(stride).frames for stride, flops in self.per_frame.items())
        return sum(by_frame) + self.per_utterance * len(layout)


class JasperEncoder(Encoder):
    def __init__(self, config: JasperConfig, inputs: int) -> None:
        super().__init__()
        blocks, sources = [], [inputs]
        for block in config.blocks:
            sources = sources if block.residual == "dense" else sources[-1:]
            blocks.append(JasperBlock(sources, block, config))
            sources = [*sources, block.channels] if block.residual == "dense" else [block.channels]
        self.blocks = layer_stack(blocks)
        self.config, self.width = config, sources[-1]
        # A large model casts block by block, so that the all-reduce need not wait for all gradients.
        self._is_small = sum(weight.numel() for weight in self.parameters()) < 2**25
        self.stride = math.prod(block.total_stride for block in config.blocks)

    def forward(self, x: Tensor, layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Layout]:
        is_together = self._is_small and not any(
            getattr(block, "is_compiled", False) for block in self.blocks
        )
        with CastWeights(self, x, dtype) if is_together else nullcontext():
            return self._compute(x.to(dtype), layout)

    def _compute(self, x: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        dense_inputs: list[Tensor] = []
        for block, config in zip(self.blocks, self.config.blocks, strict=True):
            is_dense = config.residual == "dense"
            sources = [*dense_inputs, x] if is_dense else [x]
            x = block(sources, layout)
            dense_inputs = [layout.subsample(source, config.total_stride) for source in sources if is_dense]
            layout = layout.strided(config.total_stride)
        return x, layout

    def flops(self, layout: PackedLayout) -> int:
        return self._work.of(layout)

    def backward_flops(self, layout: PackedLayout) -> int:
        """Counts twice the forward pass, less the gradient of the features."""
        return 2 * self._work.of(layout) - self._work_on_features.of(layout)

    @cached_property
    def _work(self) -> _FlopCounts:
        by_stride, by_utterance, stride = Counter[int](), 0, 1
        for block in self.blocks:
            for layer in block.layers:
                stride *= layer.stride
                by_stride[stride] += layer.flops(1)
            by_stride[stride] += sum(residual.flops(1) for residual in block.residuals)
            by_utterance += block.excite.flops(1) if block.excite else 0
        return _FlopCounts(by_stride, by_utterance)

    @cached_property
    def _work_on_features(self) -> _FlopCounts:
        first, stride, reads_features = self.blocks[0].layers[0], 1, True
        by_stride = Counter({first.stride: (first.depthwise or first.conv).flops(1)})
        for number, block in enumerate(self.blocks):
            stride *= block.block.total_stride
            reads_features &= block.block.residual == "dense"
            if block.residuals and (reads_features or number == 0):
                by_stride[stride] += block.residuals[0].flops(1)
        return _FlopCounts(by_stride, 0)
