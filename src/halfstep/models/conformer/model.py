"""Conformer and FastConformer: attention and convolution between two feed-forward halves."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor, nn

from halfstep.config.layers import AttentionContext
from halfstep.kernels.attention import RelativePositions
from halfstep.kernels.dropout import dropout
from halfstep.kernels.layer_norm import Branch
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.norm import Normed, activate
from halfstep.kernels.streaming import LayerWeights, fuse_conformer
from halfstep.models.conformer.config import ConformerConfig
from halfstep.models.conformer.downsampling import Downsampling, downsampling_for, reduction_for
from halfstep.models.conformer.local_attention import GlobalTokens, shifted_positions
from halfstep.models.conformer.streaming import LayerCache
from halfstep.models.conformer.subsampling import Subsampling
from halfstep.models.encoder import Encoder, EncoderStream
from halfstep.nn.casting import CastWeights
from halfstep.nn.norms import BatchNorm, FusedBatchNorm, GroupNorm, LayerNorm
from halfstep.nn.transformer import SelfAttention, sinusoids
from halfstep.nn.weights import Linear, TimeConv, layer_stack

_SPARE_DISTANCES = 32


class ConformerFeedForward(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        self.expand = Linear(config.width, config.expansion * config.width, bias=config.bias)
        self.out = Linear(config.expansion * config.width, config.width, bias=config.bias)

    def forward(self, x: Tensor, layout: Layout, rate: float) -> Branch:
        x = self.expand.activated(x, layout, "silu", rate)
        return self.out.branch(x, 0.5, rate)


class ConformerAttention(SelfAttention):
    def __init__(self, config: ConformerConfig, has_biases: bool) -> None:
        super().__init__(config.width, config.heads, config.context, config.attention_dropout, config.bias)
        self.out = Linear(config.width, config.width, bias=config.bias)
        has_globals = config.local_attention and config.local_attention.global_tokens
        self.global_tokens = GlobalTokens(config) if has_globals else None
        if config.positions == "relative":
            self.position = Linear(config.width, config.width, bias=False)
        self._projected = torch.empty(0)
        if config.positions == "relative" and has_biases:
            self.content_bias = nn.Parameter(torch.zeros(config.heads, config.width // config.heads))
            self.position_bias = nn.Parameter(torch.zeros(config.heads, config.width // config.heads))

    def project_positions(self, distances: Tensor) -> Tensor:
        """Projects the relative positions. Prepacked weights are fixed, so the result is then cached."""
        if not self.position.runs_prepacked(distances) or self.training:
            return self.position(distances)
        if len(self._projected) < len(distances):
            reach = len(distances) // 2 + _SPARE_DISTANCES
            self._projected = self.position(
                sinusoids(torch.arange(reach, -reach - 1.0, -1), distances.shape[1])
            )
        spare = (len(self._projected) - len(distances)) // 2
        return self._projected[spare : spare + len(distances)]

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        relative: RelativePositions | None,
        context: AttentionContext | None = None,
    ) -> Tensor:
        if self.global_tokens:
            return self.global_tokens(self, x, layout, relative)
        return super().forward(x, layout, relative, context)

    def flops(self, layout: PackedLayout, is_relative: bool, context: AttentionContext | None = None) -> int:
        return super().flops(layout, is_relative, context) + (
            self.global_tokens.flops(layout) if self.global_tokens else 0
        )


class ConformerConvolution(nn.Module):
    def __init__(self, config: ConformerConfig) -> None:
        super().__init__()
        width = config.width
        self.expand = Linear(width, 2 * width, bias=config.bias)
        self.depthwise = TimeConv(
            width,
            width,
            config.kernel,
            lookahead=config.lookahead,
            groups=width,
            bias=config.bias,
            after_glu=True,
        )
        self.norm = {
            "batch": lambda: BatchNorm(width, eps=1e-5),
            "fused_batch": lambda: FusedBatchNorm(width),
            "layer": lambda: LayerNorm(width),
            "instance": lambda: GroupNorm(width, width, affine=False),
            "group": lambda: GroupNorm(width, config.conv_norm_groups),
        }[config.conv_norm]()
        self.out = Linear(width, width, bias=config.bias)

    def forward(self, x: Tensor, layout: Layout, rate: float, cache: LayerCache | None = None) -> Branch:
        x = self.expand(x)
        x = (
            cache.convolve(self.depthwise, x)
            if cache
            else self.depthwise(x, layout, self.norm.centers_channels)
        )
        normed: Normed = (
            self.norm(x, None, x.dtype)[1] if isinstance(self.norm, LayerNorm) else self.norm(x, layout)
        )
        return self.out.branch(activate([normed], layout, "silu"), 1.0, rate)


class ConformerLayer(nn.Module):
    def __init__(self, config: ConformerConfig, has_biases: bool) -> None:
        super().__init__()
        self.first_norm, self.first_half = LayerNorm(config.width), ConformerFeedForward(config)
        self.attention_norm, self.attention = LayerNorm(config.width), ConformerAttention(config, has_biases)
        self.conv_norm, self.conv = LayerNorm(config.width), ConformerConvolution(config)
        self.second_norm, self.second_half = LayerNorm(config.width), ConformerFeedForward(config)
        self.out_norm = LayerNorm(config.width)
        self.rate, self.needs_lengths = config.dropout, bool(self.attention.global_tokens)

    def forward(
        self,
        stream: Tensor,
        layout: Layout,
        relative: RelativePositions | None,
        dtype: torch.dtype,
        context: AttentionContext | None = None,
        cache: LayerCache | None = None,
    ) -> Tensor:
        """Runs the sublayers in `dtype`. Each norm first adds the previous output to the stream."""
        rate = self.rate if self.training else 0.0
        with CastWeights(self, stream, dtype):
            stream, x = self.first_norm(stream, None, dtype)
            # Queries and keys grow as a Conformer trains, until their dot products overflow fp16.
            wide = stream.dtype if dtype == torch.float16 else dtype
            stream, x = self.attention_norm(stream, self.first_half(x, layout, rate), wide)
            x = cache.attend(self.attention.qkv(x)) if cache else self.attention(x, layout, relative, context)
            attended = self.attention.out.branch(x.to(dtype), 1.0, rate)
            stream, x = self.conv_norm(stream, attended, dtype)
            stream, x = self.second_norm(stream, self.conv(x, layout, rate, cache), dtype)
            return self.out_norm(stream, self.second_half(x, layout, rate), stream.dtype)[1]

    def weights_for_stream(self, relative: RelativePositions | None) -> LayerWeights:
        """A batch norm is folded into the depthwise convolution."""
        conv, inner = self.conv, cast(LayerNorm | BatchNorm | FusedBatchNorm, self.conv.norm)
        bias = torch.zeros_like(inner.bias) if conv.depthwise.bias is None else conv.depthwise.bias
        taps = torch.cat([conv.depthwise.weight[:, 0].T, bias[None]])
        if isinstance(inner, BatchNorm):
            taps[-1] -= inner.running_mean
            taps *= (inner.running_var + inner.eps).rsqrt()
        if not isinstance(inner, LayerNorm):
            taps *= inner.weight
            taps[-1] += inner.bias
        norms: list[Any] = [
            self.first_norm,
            self.attention_norm,
            self.conv_norm,
            inner,
            self.second_norm,
            self.out_norm,
        ]
        vectors = [
            each if isinstance(norm, LayerNorm) else None
            for norm in norms
            for each in (norm.weight, norm.bias)
        ]
        first, second = ((half.expand, half.out) for half in (self.first_half, self.second_half))
        layers = (*first, self.attention, self.attention.out, conv.expand, conv.out, *second)
        return LayerWeights(vectors, relative, taps, [each.prepacked for each in layers])

    def flops(self, layout: PackedLayout, is_relative: bool, context: AttentionContext | None = None) -> int:
        halves = [part for half in (self.first_half, self.second_half) for part in (half.expand, half.out)]
        by_frame = [*halves, self.attention.out, self.conv.expand, self.conv.depthwise, self.conv.out]
        positions = self.attention.position.flops(2 * int(layout.lengths.max()) - 1) if is_relative else 0
        return (
            sum(part.flops(layout.frames) for part in by_frame)
            + self.attention.flops(layout, is_relative, context)
            + positions
        )


class ConformerEncoder(Encoder):
    def __init__(self, config: ConformerConfig, inputs: int) -> None:
        super().__init__()
        self.config, self.stride, self.width = (
            config,
            config.subsampling.factor * (config.reduction.stride if config.reduction else 1),
            config.output_width or config.width,
        )
        build = Subsampling if config.subsampling.kind == "conv2d" else downsampling_for
        self.subsampling: Subsampling | Downsampling = build(config.subsampling, inputs, config.width)
        self.reduction = reduction_for(config.reduction, config.width) if config.reduction else None
        self.reduced_after = config.reduction.after_layer if config.reduction else None
        self.layers = layer_stack(
            ConformerLayer(config, has_biases=number == 0 or not config.tie_position_biases)
            for number in range(config.layers)
        )
        self.project = Linear(config.width, config.output_width) if config.output_width else None

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        dtype: torch.dtype,
        inner: dict[int, tuple[Tensor, Layout]] | None = None,
    ) -> tuple[Tensor, Layout]:
        """Maps [frames, features] to [frames / stride, width]. The residual stream keeps the dtype of `x`.

        The outputs of the layers whose numbers are keys of `inner` are stored there.
        """
        config = self.config
        x, layout = self.subsampling(x, layout, dtype)
        x, distances = x * config.width**0.5 if config.scale_input else x, None
        if config.positions == "absolute":
            x = x + sinusoids(layout.positions(x).to(x.dtype), config.width)
        else:
            longest = layout.longest(x)
            distances = sinusoids(
                torch.arange(longest - 1, -longest, -1, device=x.device).to(x.dtype), config.width
            )
            distances = dropout(distances, config.position_dropout * self.training)
            if dtype == torch.bfloat16 and not x.is_cpu:  # as a GPU's attention takes them
                distances = distances.to(dtype)
        x = dropout(x, config.input_dropout * self.training)
        context = self._draw_context()

        for number, layer in enumerate(self.layers):
            chance = self._chance_of_skipping(number)
            if not (chance and torch.rand((), device="cpu") < chance):
                relative = None if distances is None else self._relative(layer, distances)
                out = layer(x, layout, relative, dtype, context)
                x = torch.lerp(x, out, 1 / (1 - chance)) if chance else out
            if self.reduction and number == self.reduced_after:
                x, layout = self.reduction(x, layout, dtype)
                if distances is not None:
                    distances = distances[longest - layout.longest(x) : longest + layout.longest(x) - 1]
            if inner and number in inner:
                inner[number] = self.project(x.to(dtype)) if self.project else x.to(dtype), layout
        if self.reduction and self.reduced_after is None:
            x, layout = self.reduction(self.project(x) if self.project else x, layout, dtype)
            return x.to(dtype), layout
        return (x.to(dtype) if self.project is None else self.project(x.to(dtype))), layout

    @property
    def stream_chunks(self) -> list[int]:
        return [context.chunk for context, _ in self.config.contexts] if self.config.is_cache_aware else []

    def stream(self, context: int, dtype: torch.dtype) -> EncoderStream:
        config, (limits, _), position = self.config, self.config.contexts[context], 0
        through_layers: Callable[[Tensor], Tensor] | None = None

        def run(features: Tensor, frames: slice) -> Tensor:
            nonlocal position, through_layers
            x = self.subsampling(features, PackedLayout([len(features)], features.device), dtype)[0][frames]
            x = x * config.width**0.5 if config.scale_input else x
            if config.positions == "absolute":
                x = x + sinusoids(torch.arange(position, position + len(x)).to(x), config.width)
            through_layers = through_layers or self._stream_layers(x, limits, dtype)
            x, position = through_layers(x), position + len(x)
            return x.to(dtype) if self.project is None else self.project(x.to(dtype))

        return run

    def _stream_layers(
        self, like: Tensor, limits: AttentionContext, dtype: torch.dtype
    ) -> Callable[[Tensor], Tensor]:
        config, reach = self.config, (limits.left or 0) + limits.chunk
        distances = sinusoids(torch.arange(reach - 1, -reach, -1).to(like), config.width)
        relatives = [
            self._relative(each, distances) if config.positions == "relative" else None
            for each in self.layers
        ]
        weights = [layer.weights_for_stream(each) for layer, each in zip(self.layers, relatives, strict=True)]
        if fused := fuse_conformer(
            like.to(dtype), weights, config.heads, limits, self.layers[0].out_norm.eps
        ):
            return fused
        caches = [LayerCache(limits, config.heads, config.kernel, each) for each in relatives]

        def run(x: Tensor) -> Tensor:
            layout = PackedLayout([len(x)], x.device)
            for layer, cache in zip(self.layers, caches, strict=True):
                x = layer(x, layout, None, dtype, cache=cache)
            return x

        return run

    def _relative(self, layer: ConformerLayer, distances: Tensor) -> RelativePositions:
        owner = (self.layers[0] if self.config.tie_position_biases else layer).attention
        positions = layer.attention.project_positions(distances)
        if self.config.local_attention:
            positions = shifted_positions(positions, self.config.context)
        return RelativePositions(positions, torch.stack([owner.content_bias, owner.position_bias]))

    def _draw_context(self) -> AttentionContext | None:
        if not (self.training and self.config.other_contexts):
            return None
        contexts, chances = zip(*self.config.contexts, strict=True)
        drawn: AttentionContext = contexts[int(torch.multinomial(torch.tensor(chances, device="cpu"), 1))]
        return drawn

    def _chance_of_skipping(self, number: int) -> float:
        config = self.config
        if not self.training or number < config.layer_drop_from:
            return 0.0
        rise = (number + 1 - config.layer_drop_from) / (config.layers - config.layer_drop_from)
        return config.layer_drop * (rise if config.layer_drop_mode == "linear" else 1)

    def _layers_running(self, layout: PackedLayout) -> list[tuple[float, PackedLayout]]:
        """Returns the expected number of layers that run at each frame rate, with the layout there."""
        inner = PackedLayout(self.subsampling.sizes(layout.lengths)[-1])
        chances = [1 - self._chance_of_skipping(number) for number in range(len(self.layers))]
        if not self.reduction or self.reduced_after is None:
            return [(sum(chances), inner)]
        reduced, count = PackedLayout(self.reduction.sizes(inner.lengths)[-1]), self.reduced_after + 1
        return [(sum(chances[:count]), inner), (sum(chances[count:]), reduced)]

    def frames_for(self, frames: int) -> int:
        frames = self.subsampling.sizes(frames)[-1]
        return self.reduction.sizes(frames)[-1] if self.reduction else frames

    def flops(self, layout: PackedLayout) -> int:
        """Counts forward FLOPs, weighting each layer and each context by its probability."""
        rates, is_relative = self._layers_running(layout), self.config.positions == "relative"
        layers = sum(
            count * chance * self.layers[0].flops(inner, is_relative, context)
            for count, inner in rates
            for context, chance in (self.config.contexts if self.training else [(None, 1.0)])
        )
        return (
            self.subsampling.flops(layout)
            + round(layers)
            + (self.reduction.flops(rates[0][1]) if self.reduction else 0)
            + (self.project.flops(rates[-1][1].frames) if self.project else 0)
        )

    def backward_flops(self, layout: PackedLayout) -> int:
        """Counts twice the forward pass, less the gradients of the features and the positions."""
        spared = self.subsampling.first_flops(layout)
        if self.config.positions == "relative":
            for count, inner in self._layers_running(layout):
                spared += round(
                    count * self.layers[0].attention.position.flops(2 * int(inner.lengths.max()) - 1)
                )
        return 2 * self.flops(layout) - spared
