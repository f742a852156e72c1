"""An output layer and its cross-entropy, some rows at a time, so that all the logits never exist at once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import native
from halfstep.kernels.linear import linear, linear_gradients

IGNORED = -1
"""A target that does not count."""

Combine = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""From each row's log-sum-exp and its target's logit (or 0) in one slice of the classes, to those of all."""

_MOST_LOGITS = 2**26
_MOST_ROWS = 4096


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, classes: range, combine: Combine | None = None
) -> Tensor:
    """The summed loss. The weight's first rows are those of `classes`, and any others are padding."""
    needs_gradients = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return _LinearCrossEntropy.apply(x, weight, targets, classes, combine, needs_gradients)


def _statistics(logits: Tensor, columns: Tensor, real: int) -> tuple[Tensor, Tensor]:
    """Each row's log-sum-exp, and its logit in that column if the column is a real one."""
    exact = torch.promote_types(logits.dtype, torch.float32)
    picked = logits.gather(1, columns.clamp(0, logits.shape[1] - 1)[:, None])[:, 0].to(exact)
    totals = _log_sum_exp(logits, real) if native.handles(logits) else logits[:, :real].to(exact).logsumexp(1)
    return totals, picked.where((columns >= 0) & (columns < real), 0)


def _to_gradient(logits: Tensor, columns: Tensor, real: int, totals: Tensor) -> Tensor:
    """Probabilities, less one at the target. A total of infinity gives a row of zeros."""
    if native.handles(logits):
        _softmax_gradient(logits, totals.contiguous(), columns.contiguous(), real)
        return logits
    logits[:, real:] = -torch.inf
    grad = logits.to(totals.dtype).sub_(totals[:, None]).exp_()
    is_here = ((columns >= 0) & (columns < real)).to(grad.dtype)
    grad.scatter_add_(1, columns.clamp(0, grad.shape[1] - 1)[:, None], -is_here[:, None])
    return grad.to(logits.dtype)


@native.operator(flops=native.no_products)
def _log_sum_exp(logits: Tensor, real: int) -> Tensor:
    totals = torch.empty(len(logits), dtype=torch.float32)
    native.call("softmax_rows", logits, totals, None, *logits.shape, real, logits.dtype == torch.bfloat16)
    return totals


@native.operator("logits", flops=native.no_products)
def _softmax_gradient(logits: Tensor, totals: Tensor, columns: Tensor, real: int) -> None:
    native.call("softmax_rows", logits, totals, columns, *logits.shape, real, logits.dtype == torch.bfloat16)


class _LinearCrossEntropy(torch.autograd.Function):
    """The gradients are taken in the forward pass, while the logits are there, and only scaled later."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        targets: Tensor,
        classes: range,
        combine: Combine | None,
        needs_gradients: bool,
    ) -> Tensor:
        cast, loss = (
            weight.to(x.dtype),
            weight.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32)),
        )
        parts = -(-len(x) // min(max(_MOST_LOGITS // len(weight), 1), _MOST_ROWS))
        x_grads, weight_grad = [], None
        for rows, wanted in zip(x.tensor_split(parts), targets.tensor_split(parts), strict=True):
            logits, counts, columns = linear(rows, cast), wanted != IGNORED, wanted - classes.start
            totals, picked = _statistics(logits, columns, len(classes))
            if combine:
                totals, picked = combine(totals, picked)
            loss += (totals - picked).where(counts, 0).sum()
            if needs_gradients:
                logits = _to_gradient(logits, columns, len(classes), totals.where(counts, torch.inf))
                x_grad, part = linear_gradients(logits, rows, cast, for_x=True)
                assert x_grad is not None
                x_grads.append(x_grad)
                weight_grad = part.to(weight.dtype) if weight_grad is None else weight_grad.add_(part)
                del part
            del logits
        if needs_gradients:
            ctx.save_for_backward(torch.cat(x_grads), weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad = ctx.saved_tensors
        return (x_grad.to(grad.dtype) * grad).to(x_grad.dtype), weight_grad.mul_(grad), None, None, None, None
