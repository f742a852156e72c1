"""Multi-head attention within each utterance of a packed batch. Scores are never held in fp16."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from halfstep.config.conformer import AttentionContext
from halfstep.kernels import native
from halfstep.kernels.dropout import draw_seed, dropout
from halfstep.kernels.layout import Layout, PackedLayout

_MOST_GROUPS = 4
_EVERYTHING = 2**40


@dataclass(frozen=True)
class Relative:
    """Transformer-XL's relative positions."""

    positions: Tensor
    """[2 × longest - 1, width], for query minus key from longest - 1 down to 1 - longest."""
    biases: Tensor
    """[2, heads, size]: added to the queries for the keys, and for the positions."""


def attention(
    qkv: Tensor, layout: Layout, heads: int, context: AttentionContext, relative: Relative | None, rate: float
) -> Tensor:
    """[frames, 3 × width] -> [frames, width], with dropout at this rate on the weights."""
    if not isinstance(layout, PackedLayout):
        return _padded(qkv[None], None, heads, context, relative, rate)[0]
    if native.handles(qkv):
        left, right = (_EVERYTHING if limit is None else limit for limit in (context.left, context.right))
        sizes = [len(layout), heads, qkv.shape[1] // 3 // heads, layout.longest(qkv), min(len(layout), 4)]
        settings = (
            layout.offsets,
            [*sizes, left, right, context.chunk],
            float(rate),
            draw_seed() if rate else 0,
        )
        return _Attention.apply(
            settings, qkv, *((relative.positions, relative.biases) if relative else (None, None))
        )
    groups, places = layout.derive("length groups", lambda: _length_groups(layout))
    outs = [
        _padded(qkv[rows], lengths, heads, context, relative, rate).flatten(0, 1) for rows, lengths in groups
    ]
    return torch.cat(outs).index_select(0, places)


def _length_groups(layout: PackedLayout) -> tuple[list[tuple[Tensor, Tensor]], Tensor]:
    """Each group's [utterances, time] rows and its lengths, and where each frame ends up among them all."""
    order, groups = np.argsort(layout.lengths, kind="stable"), []
    places, total = np.empty(len(layout), np.int64), 0
    for members in np.array_split(order, min(len(layout), _MOST_GROUPS)):
        lengths = layout.lengths[members]
        time = -(-int(lengths.max()) // 8) * 8  # which fused kernels want, and plans are reused for
        rows = layout.starts[members, None] + np.minimum(np.arange(time), lengths[:, None] - 1)
        groups.append((layout.on_device(rows), layout.on_device(lengths)))
        places[members] = total + time * np.arange(len(members))
        total += rows.size
    return groups, layout.rows(places)


def _padded(
    qkv: Tensor,
    lengths: Tensor | None,
    heads: int,
    context: AttentionContext,
    relative: Relative | None,
    rate: float,
) -> Tensor:
    """[utterances, time, 3 × width] -> [utterances, time, width]."""
    exact = qkv.to(torch.promote_types(qkv.dtype, torch.float32)) if relative or qkv.is_cpu else qkv
    q, k, v = exact.unflatten(2, (3, heads, -1)).permute(
        2, 0, 3, 1, 4
    )  # each [utterances, heads, time, size]
    time, scale = q.shape[2], q.shape[3] ** -0.5
    bias = q.new_zeros(1, 1, 1, time)
    if relative:
        spare = time - (relative.positions.shape[0] + 1) // 2  # cuts the table if negative
        positions = F.pad(relative.positions, (0, 0, spare, spare + 1)).to(q.dtype).unflatten(1, (heads, -1))
        by_distance = ((q + relative.biases[1, :, None]) * scale) @ positions.permute(1, 2, 0)
        # Rows one shorter than they are stored move each query's distances under its keys.
        shifted = by_distance.flatten(2).narrow(2, time - 1, time * (2 * time - 1))
        bias = shifted.unflatten(2, (time, 2 * time - 1)).narrow(3, 0, time)
        q = q + relative.biases[0, :, None]
    bias = bias.masked_fill(~_visible(time, lengths, context, q.device), -torch.inf)
    if rate and q.is_cpu:  # PyTorch's CPU attention falls back to its slow dropout
        out = dropout(((q * scale) @ k.mT + bias).softmax(3), rate) @ v
    else:
        out = F.scaled_dot_product_attention(q, k, v, bias, rate)
    return out.transpose(1, 2).flatten(2).to(qkv.dtype)


def _visible(time: int, lengths: Tensor | None, context: AttentionContext, device: torch.device) -> Tensor:
    """Which keys each query sees, to broadcast against [utterances, heads, time, time]."""
    keys = torch.arange(time, device=device)
    last = time - 1 if lengths is None else lengths[:, None, None, None] - 1
    queries = keys[:, None].clamp(max=last)  # padding sees what the last frame sees, so no row is empty
    visible, starts = keys <= last, queries - queries % context.chunk
    if context.left is not None:
        visible = visible & (keys >= starts - context.left)
    if context.right is not None:
        visible = visible & (keys < starts + context.chunk + context.right)
    return visible


def visible_pairs(lengths: NDArray[np.int64], left: int | None, right: int | None, chunk: int) -> int:
    """How many pairs there are of a query and a key that it sees."""
    ends = np.repeat(lengths, lengths)
    starts = (np.arange(len(ends)) - np.repeat(np.cumsum(lengths) - lengths, lengths)) // chunk * chunk
    first = 0 if left is None else np.maximum(starts - left, 0)
    last = ends if right is None else np.minimum(starts + chunk + right, ends)
    return int((last - first).sum())


def _flops(of_scores: int, of_values: int, *arguments: Any) -> int:
    """Of so many products like those for the scores, and for the values. Takes `_attention`'s arguments."""
    qkv, positions, _, offsets, sizes = arguments[:5]
    products = of_scores * (1 + (positions is not None)) + of_values
    return 2 * products * (qkv.shape[1] // 3) * visible_pairs(np.diff(offsets.numpy()), *sizes[5:8])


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
    out = qkv.new_empty(len(qkv), qkv.shape[1] // 3)
    native.call(
        "attention",
        qkv,
        positions,
        biases,
        out,
        None,
        None,
        None,
        offsets,
        *sizes,
        rate,
        seed,
        qkv.dtype == torch.bfloat16,
    )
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
    qkv_grad, parts = torch.empty_like(qkv), sizes[4]
    partial = [None if each is None else each.new_zeros(parts, *each.shape) for each in (positions, biases)]
    native.call(
        "attention",
        qkv,
        positions,
        biases,
        grad,
        qkv_grad,
        *partial,
        offsets,
        *sizes,
        rate,
        seed,
        qkv.dtype == torch.bfloat16,
    )
    return [qkv_grad, *(each.sum(0) for each in partial if each is not None)]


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
