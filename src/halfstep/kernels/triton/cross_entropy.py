"""The softmax of the cross-entropy, in one pass over the logits for the loss and one for its gradient."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels.cross_entropy import SoftmaxGradient
from halfstep.kernels.triton.launch import Kernel, blocks, power_of_two


def log_sum_exp(logits: Tensor, columns: Tensor, real: int) -> tuple[Tensor, SoftmaxGradient]:
    assert logits.is_contiguous()
    (rows, width), lanes = logits.shape, row_lanes(logits.shape[1])

    def gradient(totals: Tensor) -> Tensor:
        _gradient(
            (rows, blocks(width, lanes)),
            logits,
            totals.contiguous(),
            columns.contiguous(),
            width,
            real,
            lanes,
        )
        return logits

    _totals((rows,), logits, totals := logits.new_empty(rows, dtype=torch.float32), width, real, lanes)
    return totals, gradient


def row_lanes(width: int) -> int:
    return min(power_of_two(width), 2048)


@triton.jit
def row_log_sum_exp(
    row: tl.tensor, WIDTH: tl.constexpr, REAL: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """Reduces the first REAL values. Loads are limited by WIDTH, which is more likely to be aligned."""
    peak, total = tl.full([], -3e38, tl.float32), tl.full([], 0.0, tl.float32)
    for start in range(0, REAL, LANES):
        columns = start + tl.arange(0, LANES)
        x = tl.where(columns < REAL, tl.load(row + columns, columns < WIDTH).to(tl.float32), -float("inf"))
        higher = tl.maximum(peak, tl.max(x))
        peak, total = higher, total * tl.exp(peak - higher) + tl.sum(tl.exp(x - higher))
    return peak + tl.log(total)


@Kernel
def _totals(
    logits: tl.tensor, totals: tl.tensor, WIDTH: tl.constexpr, REAL: tl.constexpr, LANES: tl.constexpr
) -> None:
    row = tl.program_id(0)
    tl.store(totals + row, row_log_sum_exp(logits + row * WIDTH, WIDTH, REAL, LANES))


@Kernel
def _gradient(
    logits: tl.tensor,
    totals: tl.tensor,
    targets: tl.tensor,
    WIDTH: tl.constexpr,
    REAL: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * LANES + tl.arange(0, LANES)
    logits += row * WIDTH + columns
    grad = tl.exp(tl.load(logits, columns < WIDTH).to(tl.float32) - tl.load(totals + row))
    grad -= tl.where(columns == tl.load(targets + row), 1.0, 0.0)
    tl.store(logits, tl.where(columns < REAL, grad, 0.0), columns < WIDTH)
