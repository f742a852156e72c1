"""Bias, dropout, residual and layer norm or RMSNorm as one C kernel."""

from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.cpu import native
from halfstep.kernels.dropout import draw_seed, has_hashed_masks
from halfstep.kernels.layer_norm import Branch
from halfstep.kernels.linear import Matmul


def add_and_norm(
    stream: Tensor, branch: Branch | None, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor] | None:
    kinds = {dtype, dtype if branch is None else branch.x.dtype}
    exact = [each for each in (stream, weight, bias, branch.bias if branch else None) if each is not None]
    is_exact = all(each.dtype == torch.float32 and each.shape[-1] == stream.shape[1] for each in exact)
    if not is_exact or not kinds <= {torch.float32, torch.bfloat16}:
        return None
    if branch is None:
        settings, tensors = (eps, 1.0, 0.0, 0, dtype), [stream, None, None, weight, bias]
    else:
        assert branch.x.shape == stream.shape
        settings = (eps, branch.gain, branch.rate, draw_seed(branch.rate), dtype)
        tensors = [stream, branch.x, branch.bias, weight, bias]
    if torch.is_grad_enabled():
        return _AddAndNorm.apply(settings, *tensors)
    # On the few rows of a stream or a generated token, autograd's wrapper takes longer than the kernel.
    arguments: list[Any] = [*(None if each is None else each.contiguous() for each in tensors), *settings]
    normed, _, *total = _add_and_norm(*arguments)
    return total[0] if total else stream, normed


def add_branch(stream: Tensor, branch: Branch) -> Tensor | None:
    x, bias = branch.x, branch.bias
    is_exact = all(each is None or each.dtype == torch.float32 for each in (stream, bias))
    # Without gradients, PyTorch's two additions take less time than a call does.
    if not (is_exact and x.requires_grad and x.dtype in (torch.float32, torch.bfloat16)):
        return None
    is_matrix = x.ndim == 2 and x.shape == stream.shape and (bias is None or bias.shape == x.shape[1:])
    if not is_matrix or (branch.rate and not has_hashed_masks()):
        return None
    tensors = (None if each is None else each.contiguous() for each in (stream, x, bias))
    return _AddBranch.apply((branch.gain, branch.rate, draw_seed(branch.rate)), *tensors)


def linear_branch(x: Tensor, matmul: Matmul, bias: Tensor | None, gain: float, rate: float) -> Branch:
    return Branch(matmul(x, with_bias=False), bias, gain, rate)


@native.operator(flops=native.no_flops)
def _add_and_norm(
    stream: Tensor,
    branch: Tensor | None,
    branch_bias: Tensor | None,
    weight: Tensor,
    bias: Tensor | None,
    eps: float,
    gain: float,
    rate: float,
    seed: int,
    dtype: torch.dtype,
) -> list[Tensor]:
    """Returns the norm, the statistics and, if there is a branch, the sum."""
    total = None if branch is None else torch.empty_like(stream)
    normed, statistics = torch.empty_like(stream, dtype=dtype), stream.new_empty(stream.shape[0], 2)
    tensors = (stream, branch, branch_bias, weight, bias, total, statistics, normed)
    dtypes = ((stream if branch is None else branch).dtype, dtype)
    native.call("add_and_norm", *tensors, *stream.shape, eps, gain, rate, seed, *dtypes)
    return [normed, statistics] if total is None else [normed, statistics, total]


def _sizes(grad: Tensor) -> tuple[int, ...]:
    """Returns the rows, the width and a number of parts, which must not depend on the threads."""
    return *grad.shape, min(grad.shape[0] // 128 + 1, 16)


@native.operator("branch_grad", flops=native.no_flops)
def _add_and_norm_backward(
    sum_grad: Tensor | None,
    normed_grad: Tensor,
    total: Tensor,
    statistics: Tensor,
    weight: Tensor,
    branch_grad: Tensor | None,
    gain: float,
    rate: float,
    seed: int,
    is_centered: bool,
) -> tuple[Tensor, Tensor]:
    stream_grad, column_grads = torch.empty_like(total), total.new_empty(3, total.shape[1])
    tensors = (sum_grad, normed_grad, total, statistics, weight, stream_grad, branch_grad, column_grads)
    dtypes = ((total if branch_grad is None else branch_grad).dtype, normed_grad.dtype)
    native.call("add_and_norm_backward", *tensors, *_sizes(total), gain, rate, seed, *dtypes, is_centered)
    return stream_grad, column_grads


class _AddAndNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[float, float, float, int, torch.dtype], *tensors: Any
    ) -> tuple[Tensor, Tensor]:
        stream, branch, branch_bias, weight, bias = (
            None if each is None else each.contiguous() for each in tensors
        )
        assert stream is not None and weight is not None
        ctx.is_centered = bias is not None
        normed, statistics, *total = _add_and_norm(stream, branch, branch_bias, weight, bias, *settings)
        out = total[0] if total else stream.view_as(stream)
        ctx.save_for_backward(out, statistics, weight)
        ctx.set_materialize_grads(False)
        ctx.settings, ctx.branch_dtype = settings, None if branch is None else branch.dtype
        return out, normed

    @staticmethod
    def backward(ctx: Any, sum_grad: Tensor | None, normed_grad: Tensor | None) -> tuple[Tensor | None, ...]:
        total, statistics, weight = ctx.saved_tensors
        branch_grad = None if ctx.branch_dtype is None else torch.empty_like(total, dtype=ctx.branch_dtype)
        sum_grad = None if sum_grad is None else sum_grad.contiguous()
        normed_grad = torch.zeros_like(total) if normed_grad is None else normed_grad.contiguous()
        settings = (*ctx.settings[1:4], ctx.is_centered)
        stream_grad, columns = _add_and_norm_backward(
            sum_grad, normed_grad, total, statistics, weight, branch_grad, *settings
        )
        weight_grad, bias_grad, of_branch = columns.unbind()
        branch_bias_grad = of_branch if ctx.needs_input_grad[3] else None
        return (
            None,
            stream_grad,
            branch_grad,
            branch_bias_grad,
            weight_grad,
            bias_grad if ctx.is_centered else None,
        )


@native.operator(flops=native.no_flops)
def _add_branch(
    stream: Tensor, branch: Tensor, bias: Tensor | None, gain: float, rate: float, seed: int
) -> Tensor:
    total = torch.empty_like(stream)
    tensors = (stream, branch, bias, None, None, total, None, None)
    native.call("add_and_norm", *tensors, *stream.shape, 0.0, gain, rate, seed, branch.dtype, False)
    return total


@native.operator(flops=native.no_flops)
def _add_branch_backward(
    grad: Tensor, dtype: torch.dtype, gain: float, rate: float, seed: int
) -> tuple[Tensor, Tensor]:
    branch_grad, column_grads = torch.empty_like(grad, dtype=dtype), grad.new_empty(3, grad.shape[1])
    tensors = (grad, None, None, None, None, None, branch_grad, column_grads)
    native.call("add_and_norm_backward", *tensors, *_sizes(grad), gain, rate, seed, dtype, False, False)
    return branch_grad, column_grads


class _AddBranch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, settings: tuple[float, float, int], stream: Tensor, branch: Tensor, bias: Tensor | None
    ) -> Tensor:
        ctx.settings = (branch.dtype, *settings)
        return _add_branch(stream, branch, bias, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        branch_grad, columns = _add_branch_backward(grad.contiguous(), *ctx.settings)
        return None, grad, branch_grad, columns[2] if ctx.needs_input_grad[3] else None
