"""Attention on the C kernel, which works on packed sequences without padding or masks."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels.attention import RelativePositions, packed_causal_attention, visible_pairs
from halfstep.kernels.cpu import native
from halfstep.kernels.dropout import draw_seed
from halfstep.kernels.layout import Layout, PackedLayout

_UNLIMITED = 2**40


def attention(
    qkv: Tensor,
    layout: Layout,
    heads: int,
    context: AttentionContext,
    relative: RelativePositions | None,
    rate: float,
) -> Tensor | None:
    if not isinstance(layout, PackedLayout):
        return None
    left, right = (_UNLIMITED if limit is None else limit for limit in (context.left, context.right))
    # Each part of a head packs the positions again. In training the count is fixed, as it orders a sum.
    parts = min(len(layout), 4 if torch.is_grad_enabled() else -(-4 * torch.get_num_threads() // heads))
    sizes = [len(layout), heads, qkv.shape[1] // 3 // heads, layout.longest(qkv), parts]
    settings = (layout.offsets, [*sizes, left, right, context.chunk], rate, draw_seed(rate))
    positions, biases = (relative.positions, relative.biases) if relative else (None, None)
    return _Attention.apply(settings, qkv, positions, biases)


def causal_attention(
    grouped: Tensor,
    rope: Tensor | None,
    layout: PackedLayout,
    length: int | None,
    mask: Tensor | None,
    rate: float,
) -> Tensor:
    return packed_causal_attention(grouped, rope, layout, rate)


def _flops(score_matmuls: int, value_matmuls: int, *arguments: Any) -> int:
    """Counts the FLOPs of this many score and value matmuls, given `_attention`'s arguments."""
    qkv, positions, _, offsets, sizes = arguments[:5]
    matmuls = score_matmuls * (1 + (positions is not None)) + value_matmuls
    return 2 * matmuls * (qkv.shape[1] // 3) * visible_pairs(np.diff(offsets.numpy()), *sizes[5:8])


@native.operator(flops=lambda *arguments: _flops(1, 1, *arguments))
def _attention(
    qkv: Tensor,
    positions: Tensor | None,
    biases: Tensor | None,
    offsets: Tensor,
    sizes: list[int],
    rate: float,
    seed: int,
) -> Tensor:
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    settings = (rate, seed, qkv.dtype, native.in_pairs(qkv.dtype))
    native.call("attention", qkv, positions, biases, out, None, None, None, offsets, *sizes, *settings)
    return out


@native.operator(
    flops=lambda _, *arguments: _flops(3, 2, *arguments),
    recomputed=lambda _, *arguments: _flops(1, 0, *arguments),
)
def _attention_backward(
    grad: Tensor,
    qkv: Tensor,
    positions: Tensor | None,
    biases: Tensor | None,
    offsets: Tensor,
    sizes: list[int],
    rate: float,
    seed: int,
) -> list[Tensor]:
    grads = [None if each is None else torch.empty_like(each) for each in (qkv, positions, biases)]
    settings = (rate, seed, qkv.dtype, native.in_pairs(qkv.dtype))
    native.call("attention", qkv, positions, biases, grad, *grads, offsets, *sizes, *settings)
    return [each for each in grads if each is not None]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Tensor, list[int], float, int], qkv: Tensor, *relative: Tensor | None
    ) -> Tensor:
        positions, biases = (None if each is None else each.float().contiguous() for each in relative)
        assert positions is None or len(positions) == 2 * settings[1][3] - 1
        qkv = qkv.contiguous()
        ctx.save_for_backward(qkv, positions, biases)
        ctx.settings = settings
        return _attention(qkv, positions, biases, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        qkv_grad, *relative_grads = _attention_backward(grad.contiguous(), *ctx.saved_tensors, *ctx.settings)
        return None, qkv_grad, *(relative_grads or (None, None))
