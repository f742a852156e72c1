"""Splits grouped heads into queries, keys and values, and applies rotary position embeddings (RoPE).

Heads come as [tokens, groups, queries + 2, size]: each group's queries, then its key and its value. `rope`
is [2, tokens, pairs], the cosines and the sines. Channel i is paired with channel i + pairs.
"""

import torch
from torch import Tensor

from halfstep.kernels.backend import operation


@operation("triton")
def split_heads(grouped: Tensor, rope: Tensor | None) -> tuple[Tensor, ...]:
    """Returns the queries, keys and values, each as [tokens, its heads, size]."""
    queries = grouped.shape[2] - 2
    if rope is None:
        q, k, v = grouped.split([queries, 1, 1], dim=2)
    else:
        rotating, v = grouped.split([queries + 1, 1], dim=2)
        q, k = _rotated(rotating, rope).split([queries, 1], dim=2)
    return q.flatten(1, 2), k.flatten(1, 2), v.flatten(1, 2)


@operation("cpu", "triton")
def grouped_to_qkv(grouped: Tensor, rope: Tensor | None) -> Tensor:
    """Returns [tokens, 3 × heads × size] for `attention`, with the keys and values repeated per query."""
    q, *shared = split_heads(grouped, rope)
    copies = [each.repeat_interleave(grouped.shape[2] - 2, dim=1) for each in shared]
    return torch.stack([q, *copies], dim=1).flatten(1)


def _rotated(x: Tensor, rope: Tensor) -> Tensor:
    """Applies RoPE to [tokens, groups, members, size]."""
    (cos, sin), pairs = rope[:, :, None, None, None], rope.shape[2]
    rotating, *rest = x.split([size for size in (2 * pairs, x.shape[3] - 2 * pairs) if size], dim=3)
    halves = rotating.unflatten(3, (2, pairs))
    out = torch.addcmul(halves * cos, halves.flip(3), torch.cat([-sin, sin], dim=3)).flatten(3).to(x.dtype)
    return torch.cat([out, *rest], dim=3) if rest else out
