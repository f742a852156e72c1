"""Self-attention, and sinusoidal positions."""

import math

import torch
from torch import Tensor

from halfstep.config.encoders.conformer import AttentionContext
from halfstep.kernels.attention import Relative, attention, visible_pairs
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.linear import linear
from halfstep.kernels.prepared import Form, Prepared, prepared
from halfstep.nn.weights import Init, Preparable, Weighted, without_gradient


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """[positions] -> [positions, width], with sines and cosines in turn."""
    steps = torch.arange(0, width, 2, dtype=positions.dtype, device=positions.device)
    angles = positions[:, None] * (steps * (-math.log(10000) / width)).exp()
    return torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1)


class SelfAttention(Preparable):
    """Without its output projection."""

    def __init__(
        self, width: int, heads: int, context: AttentionContext, rate: float, bias: bool, init: Init = "torch"
    ) -> None:
        super().__init__()
        self.heads, self.context, self.rate = heads, context, rate
        self.query, self.key, self.value = (Weighted((width, width), bias, init) for _ in range(3))

    def _joined(self) -> tuple[Tensor, Tensor | None]:
        parts = (self.query, self.key, self.value)
        biases: list[Tensor] = [part.bias for part in parts if part.bias is not None]
        if biases and self.training:
            biases[1] = without_gradient(biases[1])
        return torch.cat([part.weight for part in parts]), torch.cat(biases) if biases else None

    def prepared_as(self, form: Form) -> Prepared:
        return prepared(*self._joined(), form)

    def forward(self, x: Tensor, layout: Layout, relative: Relative | None) -> Tensor:
        qkv = ready(x) if (ready := self.ready_for(x)) else linear(x, *self._joined())
        return attention(qkv, layout, self.heads, self.context, relative, self.rate if self.training else 0.0)

    def flops(self, layout: PackedLayout, is_relative: bool) -> int:
        """Each pair of a query and a key that it sees costs two products, or three with positions."""
        pairs = visible_pairs(layout.lengths, self.context.left, self.context.right, self.context.chunk)
        return 3 * self.query.flops(layout.frames) + 2 * (2 + is_relative) * len(self.query.weight) * pairs
