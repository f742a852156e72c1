"""Multi-head attention within each sequence of a packed batch. Scores are never held in fp16."""

import threading
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels.backend import operation
from halfstep.kernels.dropout import dropout
from halfstep.kernels.layout import DeviceLayout, Layout, PackedLayout
from halfstep.kernels.padding import RowPadding
from halfstep.kernels.rope import grouped_to_qkv, split_heads

_MAX_GROUPS = 4
_MIN_SAVING = 0.04
"""One more length group is worth its calls only if it saves this fraction of all frames in padding."""
_choosing_backend = threading.Lock()
_CAUSAL = AttentionContext(right=0)


@dataclass(frozen=True)
class RelativePositions:
    """Transformer-XL's relative positions."""

    positions: Tensor
    """Shape [2 × longest - 1, width]: one row for each query-minus-key distance, in descending order."""
    biases: Tensor
    """Shape [2, heads, size]: the content bias and the position bias, which are added to the queries."""


@operation("cpu", "flash", "triton")
def attention(
    qkv: Tensor,
    layout: Layout,
    heads: int,
    context: AttentionContext,
    relative: RelativePositions | None,
    rate: float,
) -> Tensor:
    """Maps [frames, 3 × width] to [frames, width], with dropout at this rate on the attention weights."""
    if not isinstance(layout, PackedLayout):
        exact = qkv.to(_exact_type(qkv, heads, relative))
        bounds = layout.bounds if isinstance(layout, DeviceLayout) else None
        mask = _mask(qkv.shape[0], None, context, exact, bounds)
        return _padded(exact[None], mask, heads, relative, rate)[0].to(qkv.dtype)
    padding, groups = layout.derive("length groups", lambda: _length_groups(layout))
    exact = padding.pad(qkv).to(_exact_type(qkv, heads, relative))
    masks = layout.derive(
        ("masks", context.left, context.right, context.chunk, exact.dtype),
        lambda: [_mask(time, lengths, context, exact) for time, lengths in groups],
    )
    parts = exact.split([time * len(lengths) for time, lengths in groups]) if len(groups) > 1 else [exact]
    outs = [
        _padded(part.unflatten(0, (-1, time)), mask, heads, relative, rate).flatten(0, 1)
        for part, (time, _), mask in zip(parts, groups, masks, strict=True)
    ]
    return padding.unpad((torch.cat(outs) if len(outs) > 1 else outs[0]).to(qkv.dtype))


@operation("cpu", "triton")
def causal_attention(
    grouped: Tensor,
    rope: Tensor | None,
    layout: PackedLayout,
    length: int | None,
    mask: Tensor | None,
    rate: float,
) -> Tensor:
    """Maps grouped heads to [tokens, heads × size]. A `length` and a `mask` can replace the layout."""
    if not length:
        return packed_causal_attention(grouped, rope, layout, rate)
    queries = grouped.shape[2] - 2
    q, k, v = (each.unflatten(0, (-1, length)).transpose(1, 2) for each in split_heads(grouped, rope))
    # Only flash attention supports grouped queries. It takes no mask, and GPUs that need fp16 lack it.
    if queries > 1 and not q.is_cpu and (mask is not None or q.dtype != torch.bfloat16):
        k, v, queries = k.repeat_interleave(queries, 1), v.repeat_interleave(queries, 1), 1
    attend = F.scaled_dot_product_attention if torch.is_grad_enabled() else grouped_attention
    out = attend(q, k, v, mask, rate, is_causal=mask is None, enable_gqa=queries > 1)
    return out.transpose(1, 2).flatten(2).flatten(0, 1)


def packed_causal_attention(
    grouped: Tensor, rope: Tensor | None, layout: PackedLayout, rate: float
) -> Tensor:
    heads = grouped.shape[1] * (grouped.shape[2] - 2)
    return attention(grouped_to_qkv(grouped, rope), layout, heads, _CAUSAL, None, rate)


def grouped_attention(q: Tensor, k: Tensor, v: Tensor, *arguments: Any, **options: Any) -> Tensor:
    """Runs PyTorch's fused attention, for lengths that change from call to call.

    Recent GPUs would use cuDNN's, which is compiled for each new shape and has given wrong results in
    decoding (pytorch/pytorch#193893). The setting is global, so it is restored afterwards.
    """
    if not q.is_cuda or torch.compiler.is_compiling():
        return F.scaled_dot_product_attention(q, k, v, *arguments, **options)
    with _choosing_backend:
        was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
        torch.backends.cuda.enable_cudnn_sdp(False)
        try:
            return F.scaled_dot_product_attention(q, k, v, *arguments, **options)
        finally:
            torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def _exact_type(qkv: Tensor, heads: int, relative: RelativePositions | None) -> torch.dtype:
    """Picks the dtype. Fused GPU kernels need 16-byte-aligned heads, and take position scores as input."""
    is_aligned = qkv.shape[1] // 3 // heads % 8 == 0
    if qkv.is_cpu or not is_aligned or (relative and qkv.dtype == torch.float16):
        return torch.promote_types(qkv.dtype, torch.float32)
    return qkv.dtype


def _length_groups(layout: PackedLayout) -> tuple[RowPadding, list[tuple[int, Tensor]]]:
    """Groups utterances by length. Returns their padding, and each group's padded time and lengths."""
    order = np.argsort(layout.lengths, kind="stable")
    times, ends = -(-layout.lengths[order] // 8) * 8, [0, len(order)]  # fused kernels want multiples of 8
    while len(ends) <= _MAX_GROUPS:
        # The padding that a group boundary after each utterance would save.
        savings = np.concatenate(
            [np.arange(1, b - a + 1) * (times[b - 1] - times[a:b]) for a, b in pairwise(ends)]
        )
        if savings.max() < _MIN_SAVING * layout.frames:
            break
        ends = sorted([*ends, int(savings.argmax()) + 1])
    padded, starts = np.repeat(times[np.array(ends[1:]) - 1], np.diff(ends)), np.empty_like(order)
    starts[order] = np.cumsum(padded) - padded
    lengths = layout.on_device(layout.lengths[order])
    groups = [(int(padded[a]), lengths[a:b]) for a, b in pairwise(ends)]
    return RowPadding(layout.host_rows(starts), int(padded.sum()), layout.device), groups


def _padded(qkv: Tensor, mask: Tensor, heads: int, relative: RelativePositions | None, rate: float) -> Tensor:
    """Attends within a padded batch: [utterances, time, 3 × width] -> [utterances, time, width]."""
    q, k, v = qkv.unflatten(2, (3, heads, -1)).unbind(2)  # each [utterances, time, heads, size]
    scale = q.shape[3] ** -0.5
    if relative:
        for_keys, for_positions = relative.biases.to(q.dtype)
        mask = _position_scores(q + for_positions, (relative.positions * scale).to(q.dtype)) + mask
        q = q + for_keys
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    if rate and q.is_cpu:  # PyTorch's CPU attention falls back to its slow dropout
        out = dropout(((q * scale) @ k.mT + mask).softmax(3), rate) @ v
    else:
        out = grouped_attention(q, k, v, mask, rate)
    return out.transpose(1, 2).flatten(2)


def _position_scores(q: Tensor, positions: Tensor) -> Tensor:
    """Returns the position term of the scores, as [utterances, heads, time, time]."""
    utterances, time, heads, _ = q.shape
    spare = time - (positions.shape[0] + 1) // 2  # cuts the table if negative
    table = F.pad(positions, (0, 0, spare, spare + 1)).unflatten(1, (heads, -1)).permute(1, 2, 0)
    by_distance = q.flatten(0, 1).transpose(0, 1) @ table  # [heads, utterances × time, 2 × time]
    # The relative shift: a row stride one shorter than the rows aligns each query's distances with the keys.
    strides = (2 * time * time, 2 * time * time * utterances, 2 * time - 1, 1)
    return by_distance.as_strided((utterances, heads, time, time), strides, time - 1)


def _mask(
    time: int, lengths: Tensor | None, context: AttentionContext, like: Tensor, bounds: Tensor | None = None
) -> Tensor:
    """Returns an additive attention mask that broadcasts to [utterances, heads, time, time].

    With a layout's `bounds`, the one sequence holds all utterances.
    """
    keys = torch.arange(time, device=like.device)
    last = time - 1 if lengths is None else lengths[:, None, None, None] - 1
    queries = keys[:, None].clamp(max=last)  # padding sees what the last frame sees, so no row is empty
    visible, starts = keys <= last, queries - queries % context.chunk
    if bounds is not None:
        visible = (keys >= bounds[:, :1]) & (keys < bounds[:, 1:])
        starts = queries - (queries - bounds[:, :1]) % context.chunk
    if context.left is not None:
        visible = visible & (keys >= starts - context.left)
    if context.right is not None:
        visible = visible & (keys < starts + context.chunk + context.right)
    return like.new_zeros(1, 1, 1, time).masked_fill(~visible, -torch.inf)


def visible_pairs(lengths: NDArray[np.int64], left: int | None, right: int | None, chunk: int) -> int:
    """Counts the query-key pairs that are not masked."""
    ends = np.repeat(lengths, lengths)
    starts = (np.arange(len(ends)) - np.repeat(np.cumsum(lengths) - lengths, lengths)) // chunk * chunk
    first = 0 if left is None else np.maximum(starts - left, 0)
    last = ends if right is None else np.minimum(starts + chunk + right, ends)
    return int((last - first).sum())
