"""RoPE and the regrouping of heads as one kernel."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from halfstep.kernels.triton.launch import Kernel, blocks, power_of_two


def split_heads(grouped: Tensor, rope: Tensor | None) -> tuple[Tensor, ...] | None:
    if rope is None:
        return None
    groups, queries = grouped.shape[1], grouped.shape[2] - 2
    return _Regroup.apply(grouped, rope, 1).split([groups * queries, groups, groups], 1)


def grouped_to_qkv(grouped: Tensor, rope: Tensor | None) -> Tensor:
    return _Regroup.apply(grouped, rope, grouped.shape[2] - 2).flatten(1)


def _launch(grouped: Tensor, heads: Tensor, rope: Tensor | None, copies: int, is_backward: bool) -> None:
    (tokens, groups, members, size), pairs = grouped.shape, 0 if rope is None else rope.shape[2]
    rows = max(1024 // (lanes := power_of_two(size)), 1)
    sizes = groups, members - 2, copies, size, pairs, lanes, rows
    _regroup((blocks(tokens, rows), groups * members), grouped, heads, rope, tokens, *sizes, is_backward)


class _Regroup(torch.autograd.Function):
    """Returns [tokens, heads, size]: all queries, then `copies` of each key, then of each value."""

    @staticmethod
    def forward(ctx: Any, grouped: Tensor, rope: Tensor | None, copies: int) -> Tensor:
        tokens, groups, members, size = ctx.shape = grouped.shape
        assert rope is None or (rope.shape[1] == tokens and 2 * rope.shape[2] <= size)
        ctx.rope, ctx.copies = None if rope is None else rope.contiguous(), copies
        heads = grouped.new_empty(tokens, groups * (members - 2 + 2 * copies), size)
        _launch(grouped.contiguous(), heads, ctx.rope, copies, False)
        return heads

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        _launch(grouped_grad := grad.new_empty(ctx.shape), grad.contiguous(), ctx.rope, ctx.copies, True)
        return grouped_grad, None, None


@Kernel
def _regroup(
    grouped: tl.tensor,
    heads: tl.tensor,
    rope: tl.tensor,
    tokens: tl.int32,
    GROUPS: tl.constexpr,
    QUERIES: tl.constexpr,
    COPIES: tl.constexpr,
    SIZE: tl.constexpr,
    PAIRS: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
    IS_BACKWARD: tl.constexpr,
) -> None:
    """Moves one member of one group. The backward pass sums its copies, and rotates them back."""
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS)).to(tl.int64)[:, None]
    lanes, group, member = (
        tl.arange(0, LANES)[None, :],
        tl.program_id(1) // (QUERIES + 2),
        tl.program_id(1) % (QUERIES + 2),
    )
    is_query, exists = member < QUERIES, (rows < tokens) & (lanes < SIZE)
    head = tl.where(
        is_query, group * QUERIES + member, GROUPS * QUERIES + ((member - QUERIES) * GROUPS + group) * COPIES
    )
    grouped += (rows * (GROUPS * (QUERIES + 2)) + tl.program_id(1)) * SIZE + lanes
    heads += (rows * (GROUPS * (QUERIES + 2 * COPIES)) + head) * SIZE + lanes
    copies, source = tl.where(is_query, 1, COPIES), heads if IS_BACKWARD else grouped
    # Each half is addressed apart, so that the compiler sees contiguous rows.
    is_first = (member <= QUERIES) & (rows < tokens) & (lanes < PAIRS)
    is_second = (member <= QUERIES) & (rows < tokens) & (lanes >= PAIRS) & (lanes < 2 * PAIRS)
    x, partner = tl.zeros([ROWS, LANES], tl.float32), tl.zeros([ROWS, LANES], tl.float32)
    for copy in range(copies if IS_BACKWARD else 1):
        x += tl.load(source + copy * SIZE, exists).to(tl.float32)
        if rope is not None:
            partner -= tl.load(source + copy * SIZE + PAIRS, is_first, 0.0).to(tl.float32)
            partner += tl.load(source + copy * SIZE - PAIRS, is_second, 0.0).to(tl.float32)
    if rope is not None:
        angles, is_rotated = rope + rows * PAIRS + lanes % PAIRS, is_first | is_second
        cos = tl.load(angles, is_rotated, 1.0).to(tl.float32)
        sin = tl.load(angles + tokens * PAIRS, is_rotated, 0.0).to(tl.float32)
        x = x * cos + partner * (-sin if IS_BACKWARD else sin)
    if IS_BACKWARD:
        tl.store(grouped, x, exists)
    else:
        for copy in range(copies):
            tl.store(heads + copy * SIZE, x, exists)
