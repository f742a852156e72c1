"""Sorting grouped heads into queries, keys and values, with rotary positions.

Heads come as [tokens, groups, queries + 2, size]: each group's queries, then its key and its value. `turns`
is [2, tokens, pairs], the cosines and the sines. Channel i is paired with channel i + pairs.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import native


def split_heads(grouped: Tensor, turns: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [tokens, its heads, size]."""
    q, k, v = (part.flatten(1, 2) for part in grouped.split([grouped.shape[2] - 2, 1, 1], dim=2))
    return (q, k, v) if turns is None else (_rotated(q, turns), _rotated(k, turns), v)


def by_role(grouped: Tensor, turns: Tensor | None) -> Tensor:
    """[tokens, 3 × heads × size], as `attention` takes them: each query has its own key and value."""
    if native.handles(grouped):
        return _ByRole.apply(grouped, turns)
    q, *shared = split_heads(grouped, turns)
    copies = [each.repeat_interleave(grouped.shape[2] - 2, dim=1) for each in shared]
    return torch.stack([q, *copies], dim=1).flatten(1)


def _rotated(x: Tensor, turns: Tensor) -> Tensor:
    cos, sin, pairs = turns[0, :, None], turns[1, :, None], turns.shape[2]
    first, second, rest = x.split([pairs, pairs, x.shape[2] - 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2).to(x.dtype)


@native.operator(flops=native.no_products)
def _move_heads(x: Tensor, turns: Tensor | None, shape: list[int], is_backward: bool) -> Tensor:
    tokens, groups, members, size = shape
    out = x.new_empty(shape if is_backward else (tokens, 3 * groups * (members - 2) * size))
    sizes = (tokens, groups, members - 2, size, 0 if turns is None else turns.shape[2])
    tensors = (out, x) if is_backward else (x, out)
    native.call("move_heads", *tensors, turns, *sizes, is_backward, x.dtype == torch.bfloat16)
    return out


class _ByRole(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, grouped: Tensor, turns: Tensor | None) -> Tensor:
        ctx.turns, ctx.shape = None if turns is None else turns.float().contiguous(), list(grouped.shape)
        assert turns is None or (turns.shape[1] == len(grouped) and 2 * turns.shape[2] <= grouped.shape[3])
        return _move_heads(grouped.contiguous(), ctx.turns, ctx.shape, False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return _move_heads(grad.contiguous(), ctx.turns, ctx.shape, True), None
