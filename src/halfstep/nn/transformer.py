"""Self-attention, sinusoidal positions, and the Transformer encoder layers of BERT and wav2vec 2.0."""

import math

import torch
from torch import Tensor, nn

from halfstep.config.layers import AttentionContext, TransformerConfig
from halfstep.kernels.attention import RelativePositions, attention, visible_pairs
from halfstep.kernels.layer_norm import Branch
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.linear import linear
from halfstep.nn.casting import CastWeights
from halfstep.nn.norms import LayerNorm
from halfstep.nn.weights import Init, Linear, Prepackable, Weighted, layer_stack, without_gradient


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """Returns sinusoidal embeddings of shape [positions, width], with sines and cosines interleaved."""
    steps = torch.arange(0, width, 2, dtype=positions.dtype, device=positions.device)
    angles = positions[:, None] * (steps * (-math.log(10000) / width)).exp()
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class SelfAttention(Prepackable):
    """Multi-head self-attention, without its output projection."""

    def __init__(
        self, width: int, heads: int, context: AttentionContext, rate: float, bias: bool, init: Init = "torch"
    ) -> None:
        super().__init__()
        self.heads, self.context, self.rate = heads, context, rate
        self.query, self.key, self.value = (Weighted((width, width), bias, init) for _ in range(3))

    def _joined(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        parts = (self.query, self.key, self.value)
        biases: list[Tensor] = [part.bias for part in parts if part.bias is not None]
        if biases and self.training:
            biases[1] = without_gradient(biases[1])
        return torch.cat([part.weight_for(x) for part in parts]), torch.cat(biases) if biases else None

    def packed_parts(self) -> list[Weighted]:
        return [self.query, self.key, self.value]

    def qkv(self, x: Tensor) -> Tensor:
        return prepacked(x) if (prepacked := self.prepacked_for(x)) else linear(x, *self._joined(x))

    def forward(
        self,
        x: Tensor,
        layout: Layout,
        relative: RelativePositions | None,
        context: AttentionContext | None = None,
    ) -> Tensor:
        """A `context` replaces the layer's own."""
        return attention(
            self.qkv(x), layout, self.heads, context or self.context, relative, self.rate * self.training
        )

    def flops(self, layout: PackedLayout, is_relative: bool, context: AttentionContext | None = None) -> int:
        """Counts FLOPs. Each unmasked query-key pair costs two dot products, or three with positions."""
        context = context or self.context
        pairs = visible_pairs(layout.lengths, context.left, context.right, context.chunk)
        return 3 * self.query.flops(layout.frames) + 2 * (2 + is_relative) * len(self.query.weight) * pairs


INIT_STD = 0.02
"""The standard deviation of the initial weights."""


class TransformerLayer(nn.Module):
    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.config, width = config, config.width
        self.attention = SelfAttention(
            width, config.heads, AttentionContext(), config.attention_dropout, bias=True, init=INIT_STD
        )
        self.attention_out = Linear(width, width, init=INIT_STD)
        self.attention_norm = LayerNorm(width, config.norm_eps)
        self.expand = Linear(width, config.feed_forward, init=INIT_STD)
        self.contract = Linear(config.feed_forward, width, init=INIT_STD)
        self.feed_forward_norm = LayerNorm(width, config.norm_eps)

    def forward(self, stream: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        with CastWeights(self, stream, dtype):
            return self._compute(stream, layout, dtype)

    def _compute(self, stream: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        """Transforms [frames, width], held in the weights' dtype. The two sublayers compute in `dtype`."""
        if self.config.norm_first:
            stream, x = self.attention_norm(stream, None, dtype)
            stream, x = self.feed_forward_norm(stream, self._attend(x, layout), dtype)
            return self._feed_forward(x, layout).added_to(stream)
        _, stream = self.attention_norm(stream, self._attend(stream.to(dtype), layout), stream.dtype)
        return self.feed_forward_norm(stream, self._feed_forward(stream.to(dtype), layout), stream.dtype)[1]

    def _attend(self, x: Tensor, layout: Layout) -> Branch:
        return self._branch(self.attention_out, self.attention(x, layout, None))

    def _feed_forward(self, x: Tensor, layout: Layout) -> Branch:
        rate = self.config.activation_dropout * self.training
        return self._branch(self.contract, self.expand.activated(x, layout, self.config.activation, rate))

    def _branch(self, last: Linear, x: Tensor) -> Branch:
        return last.branch(x, 1.0, self.config.dropout * self.training)

    def flops(self, layout: PackedLayout) -> int:
        by_frame = (self.attention_out, self.expand, self.contract)
        return self.attention.flops(layout, False) + sum(part.flops(layout.frames) for part in by_frame)


class Transformer(nn.Module):
    """A stack of encoder layers. The model adds the positions, and the norm before or after the stack."""

    def __init__(self, config: TransformerConfig) -> None:
        super().__init__()
        self.layer_drop = config.layer_drop
        self.layers = layer_stack(TransformerLayer(config) for _ in range(config.layers))

    def forward(self, stream: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        for layer in self.layers:
            if not (self.training and self.layer_drop and torch.rand((), device="cpu") < self.layer_drop):
                stream = layer(stream, layout, dtype)
        return stream

    def flops(self, layout: PackedLayout) -> int:
        """Counts FLOPs, weighting each layer by the probability that LayerDrop keeps it."""
        running = len(self.layers) * (1 - self.layer_drop * self.training)
        return round(running * self.layers[0].flops(layout))
