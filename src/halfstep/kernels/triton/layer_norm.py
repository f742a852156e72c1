"""Bias, dropout, residual and layer norm or RMSNorm as one kernel."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from halfstep.kernels.dropout import draw_seed
from halfstep.kernels.layer_norm import Branch
from halfstep.kernels.linear import Matmul
from halfstep.kernels.triton.functions import dropped, row_keys
from halfstep.kernels.triton.launch import Kernel, blocks, power_of_two, with_warps, zeros

_WIDEST, _SUMMING_PROGRAMS = 4096, 512


def add_and_norm(
    stream: Tensor, branch: Branch | None, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    if stream.ndim != 2 or stream.shape[1] > _WIDEST:
        return None
    if branch is None:
        return _AddAndNorm.apply((0, 1.0, 0.0), eps, dtype, stream, None, None, weight, bias)
    assert branch.x.shape == stream.shape
    settings = draw_seed(branch.rate), float(branch.gain), float(branch.rate)
    return _AddAndNorm.apply(settings, eps, dtype, stream, branch.x, branch.bias, weight, bias)


def linear_branch(x: Tensor, matmul: Matmul, bias: Tensor | None, gain: float, rate: float) -> Branch:
    return Branch(matmul(x, with_bias=False), bias, gain, rate)


def _tiling(width: int) -> dict[str, int]:
    lanes = power_of_two(width)
    return {"WIDTH": width, "LANES": lanes, "ROWS": max(1024 // lanes, 1), **with_warps(max(lanes // 256, 4))}


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[int, float, float], eps: float, dtype: torch.dtype, *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        tensors = tuple(None if each is None else each.contiguous() for each in tensors)
        stream, branch, _, weight, bias = tensors
        total = stream.view_as(stream) if branch is None else torch.empty_like(stream)
        normed = torch.empty_like(stream, dtype=dtype)
        tiling, outputs = _tiling(stream.shape[1]), (None if branch is None else total, normed)
        _forward(
            (blocks(len(stream), tiling["ROWS"]),), *tensors, *outputs, len(stream), eps, *settings, **tiling
        )
        ctx.save_for_backward(total, weight)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.branch_dtype = (
            (eps, *settings, bias is not None),
            None if branch is None else branch.dtype,
        )
        return total, normed

    @staticmethod
    def backward(
        ctx: Any, total_grad: Tensor | None, normed_grad: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        total, weight = ctx.saved_tensors
        grads = (None if each is None else each.contiguous() for each in (total_grad, normed_grad))
        branch_grad = ctx.branch_dtype and torch.empty_like(total, dtype=ctx.branch_dtype)
        stream_grad, sums, tiling = (
            torch.empty_like(total),
            zeros(total, 3, total.shape[1]),
            _tiling(total.shape[1]),
        )
        grid = (min(blocks(len(total), tiling["ROWS"]), _SUMMING_PROGRAMS),)
        _backward(
            grid, total, weight, *grads, stream_grad, branch_grad, sums, len(total), *ctx.settings, **tiling
        )
        small = (
            each if is_needed else None
            for each, is_needed in zip(sums, ctx.needs_input_grad[5:], strict=True)
        )
        return None, None, None, stream_grad, branch_grad, *small


@Kernel
def _forward(
    stream: tl.tensor,
    branch: tl.tensor,
    branch_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    total: tl.tensor,
    normed: tl.tensor,
    count: tl.int32,
    eps: tl.float32,
    seed: tl.tensor,
    gain: tl.float32,
    RATE: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    rows, columns = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None], tl.arange(0, LANES)[None, :]
    at, exists = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
    x = tl.load(stream + at, exists, 0.0).to(tl.float32)
    if branch is not None:
        added = tl.load(branch + at, exists, 0.0).to(tl.float32)
        if branch_bias is not None:
            added += tl.load(branch_bias + columns, columns < WIDTH, 0.0).to(tl.float32)
        if RATE > 0:
            added = dropped(added, row_keys(seed, rows), columns, RATE)
        x += gain * added
        tl.store(total + at, x, exists)
    if bias is not None:
        x = tl.where(exists, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
    x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps)
    x *= tl.load(weight + columns, columns < WIDTH).to(tl.float32)
    if bias is not None:
        x += tl.load(bias + columns, columns < WIDTH).to(tl.float32)
    tl.store(normed + at, x, exists)


@Kernel
def _backward(
    total: tl.tensor,
    weight: tl.tensor,
    total_grad: tl.tensor,
    normed_grad: tl.tensor,
    stream_grad: tl.tensor,
    branch_grad: tl.tensor,
    sums: tl.tensor,
    count: tl.int32,
    eps: tl.float32,
    seed: tl.tensor,
    gain: tl.float32,
    RATE: tl.constexpr,
    IS_CENTERED: tl.constexpr,
    WIDTH: tl.constexpr,
    LANES: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """The rows of `sums` are the gradients of the branch's bias, the weight and the bias."""
    lanes, branch_sum = tl.arange(0, LANES), tl.zeros([ROWS, LANES], tl.float32)
    columns, weight_sum, bias_sum = lanes[None, :], branch_sum, branch_sum
    scale = tl.load(weight + columns, columns < WIDTH, 0.0).to(tl.float32)
    for top in range(tl.program_id(0) * ROWS, count, tl.num_programs(0) * ROWS):
        rows = (top + tl.arange(0, ROWS))[:, None]
        at, exists = rows * WIDTH + columns, (rows < count) & (columns < WIDTH)
        grad = tl.zeros([ROWS, LANES], tl.float32)
        if normed_grad is not None:
            x = tl.load(total + at, exists, 0.0).to(tl.float32)
            grad = tl.load(normed_grad + at, exists, 0.0).to(tl.float32)
            if IS_CENTERED:
                x = tl.where(exists, x - tl.sum(x, 1, keep_dims=True) / WIDTH, 0.0)
            inverse = tl.where(rows < count, tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) / WIDTH + eps), 0.0)
            x *= inverse
            weight_sum, bias_sum, grad = weight_sum + grad * x, bias_sum + grad, grad * scale
            along = x * (tl.sum(grad * x, 1, keep_dims=True) / WIDTH)
            if IS_CENTERED:
                along += tl.sum(grad, 1, keep_dims=True) / WIDTH
            grad = (grad - along) * inverse
        if total_grad is not None:
            grad += tl.load(total_grad + at, exists, 0.0).to(tl.float32)
        tl.store(stream_grad + at, grad, exists)
        if branch_grad is not None:
            grad *= gain
            if RATE > 0:
                grad = dropped(grad, row_keys(seed, rows), columns, RATE)
            tl.store(branch_grad + at, grad, exists)
            branch_sum += grad
    if branch_grad is not None:
        tl.atomic_add(sums + lanes, tl.sum(branch_sum, 0), lanes < WIDTH, sem="relaxed")
    tl.atomic_add(sums + WIDTH + lanes, tl.sum(weight_sum, 0), lanes < WIDTH, sem="relaxed")
    if IS_CENTERED:
        tl.atomic_add(sums + 2 * WIDTH + lanes, tl.sum(bias_sum, 0), lanes < WIDTH, sem="relaxed")
