"""Attention on packed sequences, without padding or masks."""

import numpy as np
import torch
from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels.attention import RelativePositions
from halfstep.kernels.layout import Layout, PackedLayout


def attention(
    qkv: Tensor,
    layout: Layout,
    heads: int,
    context: AttentionContext,
    relative: RelativePositions | None,
    rate: float,
) -> Tensor | None:
    q, k, v = qkv.unflatten(1, (3, heads, -1)).unbind(1)
    is_causal, size = (context.right, context.chunk) == (0, 1), q.shape[2]
    is_simple = not relative and context.left is None and (is_causal or context.right is None)
    if not (is_simple and isinstance(layout, PackedLayout) and size % 8 == 0 and size <= 128):
        return None
    offsets = layout.derive(
        "int32 offsets", lambda: layout.on_device(layout.offsets.numpy().astype(np.int32))
    )
    longest = layout.longest(qkv)
    # The public `varlen_attn` calls this operator too, but takes no dropout.
    flash = torch.ops.aten._flash_attention_forward
    return flash(q, k, v, offsets, offsets, longest, longest, rate, is_causal, False)[0].flatten(1)
