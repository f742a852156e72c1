"""Batch norm or a bias, a residual, the activation and dropout, in one pass after the statistics."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels import norm
from halfstep.kernels.dropout import draw_seed
from halfstep.kernels.layout import DeviceLayout, Layout
from halfstep.kernels.linear import Matmul
from halfstep.kernels.norm import Affine, Statistics
from halfstep.kernels.triton.functions import activated, dropped, row_keys
from halfstep.kernels.triton.launch import Kernel, blocks, power_of_two, zeros

_ACTIVATIONS = ("identity", "relu", "silu", "gelu")
_TILE_VALUES, _SUMMING_PROGRAMS = 1024, 1024

Term = tuple[Tensor, Tensor | None, Tensor | None, Statistics | None]
"""The values, and the scale, shift and statistics that they have."""


def batch_norm(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Affine, Tensor, Tensor] | None:
    if isinstance(layout, DeviceLayout):
        return None
    x = x.contiguous()
    grid, tiling = _tiling(x, is_summing=True)
    sums = zeros(x, 3, x.shape[1])
    _statistics(grid, x, sums, len(x), **tiling)
    mean, variance, _ = sums
    return Affine(x, weight, bias, statistics=Statistics(mean, variance, eps, True)), mean, variance


def fixed_norm(
    x: Tensor, layout: Layout, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Affine:
    return Affine(x, weight, bias, statistics=Statistics(mean, variance, eps, False))


def activate_affine(
    like: Tensor, branches: list[Affine], layout: Layout, activation: str, rate: float
) -> Tensor | None:
    if not all(branch.statistics for branch in branches):
        return None
    terms: list[Term] = [(each.x, each.scale, each.shift, each.statistics) for each in branches]
    if len(terms) > 2:
        pairs = (activate(terms[first : first + 2], "identity", 0) for first in range(1, len(terms), 2))
        terms[1:] = [(reduce(torch.add, pairs), None, None, None)]
    if activation in _ACTIVATIONS:
        return activate(terms, activation, rate)
    return norm.activate([activate(terms, "identity", 0)], layout, activation, rate)


def linear_activation(
    x: Tensor, matmul: Matmul, bias: Tensor | None, layout: Layout, activation: str, rate: float
) -> Tensor | None:
    if activation not in _ACTIVATIONS:
        return None
    return activate([(matmul(x, with_bias=False), None, bias, None)], activation, rate)


def activate(terms: Sequence[Term], activation: str, rate: float) -> Tensor:
    """Sums one or two terms, then applies the activation, then dropout at this rate."""
    tensors = [each for x, scale, shift, _ in terms for each in (x.contiguous(), scale, shift)]
    return _Activate.apply([term[3] for term in terms], activation, float(rate), draw_seed(rate), *tensors)


def input_gradient(grad: Tensor, term: Term, sums: Tensor) -> Tensor:
    """Maps the gradient of a term to that of its values. `sums` has those of its scale and shift."""
    x_grad, (grid, tiling), statistics = torch.empty_like(grad), _tiling(grad), term[3]
    settings = 0, len(grad), "identity", 0.0, bool(statistics and statistics.is_of_batch), False, False
    _backward(grid, grad, x_grad, None, sums, *_for_kernel(term[:3], [statistics]), *settings, **tiling)
    return x_grad


def _tiling(x: Tensor, is_summing: bool = False) -> tuple[tuple[int, int], dict[str, int]]:
    """A kernel that sums over the rows gets few programs, each of which takes many tiles."""
    columns = min(power_of_two(x.shape[1]), 128)
    rows, across = _TILE_VALUES // columns, blocks(x.shape[1], columns)
    down = (
        min(blocks(len(x), rows), blocks(_SUMMING_PROGRAMS, across)) if is_summing else blocks(len(x), rows)
    )
    return (down, across), {"WIDTH": x.shape[1], "ROWS": rows, "COLUMNS": columns}


def _for_kernel(tensors: Sequence[Tensor | None], statistics: Sequence[Statistics | None]) -> list[Any]:
    """Returns two terms as tuples: x, scale, shift, mean, variance and eps. The second may be None."""
    terms = [
        (*tensors[3 * number : 3 * number + 3], *(own[:3] if own else (None, None, None)))
        for number, own in enumerate(statistics)
    ]
    return [*terms, None][:2]


class _Activate(torch.autograd.Function):
    """Takes each term's values, scale and shift. Its gradient includes that through a batch's statistics."""

    @staticmethod
    def forward(
        ctx: Any, statistics: list[Statistics | None], activation: str, rate: float, seed: int, *tensors: Any
    ) -> Tensor:
        out, (grid, tiling) = torch.empty_like(tensors[0]), _tiling(tensors[0])
        ctx.save_for_backward(*tensors)
        ctx.statistics, ctx.settings = statistics, (seed, len(out), activation, rate)
        _forward(grid, out, *_for_kernel(tensors, statistics), *ctx.settings, **tiling)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        tensors, grad = ctx.saved_tensors, grad.contiguous()
        x_grads = [*map(torch.empty_like, tensors[::3]), None][:2]
        sums = zeros(grad, 4, grad.shape[1]) if any(each is not None for each in tensors[2::3]) else None
        of_batch = [*(bool(own and own.is_of_batch) for own in ctx.statistics), False][:2]
        arguments = (*_for_kernel(tensors, ctx.statistics), *ctx.settings, *of_batch)
        # The gradient through a batch's statistics needs the sums, which then take a pass of their own.
        if any(of_batch):
            grid, tiling = _tiling(grad, is_summing=True)
            _backward(grid, grad, None, None, sums, *arguments, True, **tiling)
        is_summing = sums is not None and not any(of_batch)
        grid, tiling = _tiling(grad, is_summing)
        _backward(grid, grad, *x_grads, sums, *arguments, is_summing, **tiling)
        factor_grads = [None] * 4 if sums is None else sums.unbind()
        grads = x_grads[0], *factor_grads[:2], x_grads[1], *factor_grads[2:]
        needed = ctx.needs_input_grad[4:]
        return (
            None,
            None,
            None,
            None,
            *(each if own else None for each, own in zip(grads, needed, strict=False)),
        )


@Kernel
def _statistics(
    x: tl.tensor,
    sums: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Leaves the mean and the variance in the first rows of `sums`. The third counts finished programs."""
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    is_column = columns < WIDTH
    # The sums are about one frame's values, or a large mean would cancel the variance's digits.
    origin = tl.load(x + count // 2 * WIDTH + columns, is_column, 0.0).to(tl.float32)
    total, squares = tl.zeros([ROWS, COLUMNS], tl.float32), tl.zeros([ROWS, COLUMNS], tl.float32)
    for top in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (top + tl.arange(0, ROWS))[:, None]
        exists = (rows < count) & is_column[None, :]
        values = tl.load(x + rows * WIDTH + columns[None, :], exists).to(tl.float32)
        values = tl.where(exists, values - origin[None, :], 0.0)
        total, squares = total + values, squares + values * values
    tl.atomic_add(sums + columns, tl.sum(total, 0), is_column)
    tl.atomic_add(sums + WIDTH + columns, tl.sum(squares, 0), is_column)
    tl.debug_barrier()
    if tl.atomic_add(sums + 2 * WIDTH + tl.program_id(1), 1.0) == tl.num_programs(0) - 1:
        offset = tl.load(sums + columns, is_column, volatile=True) / count
        variance = tl.load(sums + WIDTH + columns, is_column, volatile=True) / count - offset * offset
        tl.debug_barrier()
        tl.store(sums + columns, origin + offset, is_column)
        tl.store(sums + WIDTH + columns, tl.where(variance < 0, 0.0, variance), is_column)


@triton.jit
def _term(
    term: tl.tuple, at: tl.tensor, exists: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns a tile of the term, its standardized values, and the factor from its values to the term."""
    standard = tl.load(term[0] + at, exists, 0.0).to(tl.float32)
    y, factor, is_column = standard, 1.0, columns < WIDTH
    if term[3] is not None:
        inverse = tl.rsqrt(tl.load(term[4] + columns, is_column, 1.0).to(tl.float32) + term[5])
        standard = (standard - tl.load(term[3] + columns, is_column, 0.0).to(tl.float32)) * inverse
        scale = tl.load(term[1] + columns, is_column, 0.0).to(tl.float32)
        y, factor = standard * scale, inverse * scale
    if term[2] is not None:
        y += tl.load(term[2] + columns, is_column, 0.0).to(tl.float32)
    return y, standard, factor


@Kernel
def _forward(
    out: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    seed: tl.tensor,
    count: tl.int32,
    ACTIVATION: tl.constexpr,
    RATE: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    columns = (tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    at, exists = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    y = _term(first, at, exists, columns, WIDTH)[0]
    if second is not None:
        y += _term(second, at, exists, columns, WIDTH)[0]
    y = activated(y, ACTIVATION)[0]
    if RATE > 0:
        y = dropped(y, row_keys(seed, rows), columns, RATE)
    tl.store(out + at, y, exists)


@triton.jit
def _through_statistics(
    standard: tl.tensor, sums: tl.tensor, columns: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    is_column = columns < WIDTH
    return (
        standard * tl.load(sums + columns, is_column) + tl.load(sums + WIDTH + columns, is_column)
    ) / count


@Kernel
def _backward(
    out_grad: tl.tensor,
    first_grad: tl.tensor,
    second_grad: tl.tensor,
    sums: tl.tensor,
    first: tl.tuple,
    second: tl.tuple,
    seed: tl.tensor,
    count: tl.int32,
    ACTIVATION: tl.constexpr,
    RATE: tl.constexpr,
    IS_FIRST_OF_BATCH: tl.constexpr,
    IS_SECOND_OF_BATCH: tl.constexpr,
    IS_SUMMING: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """The rows of `sums` are the gradients of each term's scale and shift."""
    own = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    columns, shift_sum = own[None, :], tl.zeros([ROWS, COLUMNS], tl.float32)
    first_sum, second_sum = shift_sum, shift_sum
    for top in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (top + tl.arange(0, ROWS))[:, None]
        at, exists = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        y, first_standard, first_factor = _term(first, at, exists, columns, WIDTH)
        if second is not None:
            other, second_standard, second_factor = _term(second, at, exists, columns, WIDTH)
            y += other
        grad = tl.load(out_grad + at, exists, 0.0).to(tl.float32) * activated(y, ACTIVATION)[1]
        if RATE > 0:
            grad = dropped(grad, row_keys(seed, rows), columns, RATE)
        shift_sum, first_sum = shift_sum + grad, first_sum + grad * first_standard
        if second is not None:
            second_sum += grad * second_standard
        if first_grad is not None:
            total = grad
            if IS_FIRST_OF_BATCH:
                total -= _through_statistics(first_standard, sums, columns, count, WIDTH)
            tl.store(first_grad + at, total * first_factor, exists)
        if second_grad is not None:
            if IS_SECOND_OF_BATCH:
                grad -= _through_statistics(second_standard, sums + 2 * WIDTH, columns, count, WIDTH)
            tl.store(second_grad + at, grad * second_factor, exists)
    if IS_SUMMING:
        shift_grad = tl.sum(shift_sum, 0)
        tl.atomic_add(sums + WIDTH + own, shift_grad, own < WIDTH, sem="relaxed")
        if first[1] is not None:
            tl.atomic_add(sums + own, tl.sum(first_sum, 0), own < WIDTH, sem="relaxed")
        if second is not None:
            tl.atomic_add(sums + 2 * WIDTH + own, tl.sum(second_sum, 0), own < WIDTH, sem="relaxed")
            tl.atomic_add(sums + 3 * WIDTH + own, shift_grad, own < WIDTH, sem="relaxed")
