"""An output layer fused with its cross-entropy. It works on chunks of rows, so as not to hold all logits."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.linear import input_gradient, linear, linear_gradients
from halfstep.phases import phase

IGNORED = -1
"""Targets with this value are left out of the loss."""
Combine = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
"""Reduces each row's log-sum-exp and target logit (or 0) over the shards of the vocabulary."""

SoftmaxGradient = Callable[[Tensor], Tensor]
"""Takes each row's log-sum-exp over all shards, and overwrites the logits with the loss's gradient.

That is the probabilities, less one at the target. A log-sum-exp of infinity gives zeros."""

_MAX_LOGITS = 2**26
_MAX_ROWS = 4096


def linear_cross_entropy(
    x: Tensor, weight: Tensor, targets: Tensor, classes: range, combine: Combine | None = None
) -> Tensor:
    """Returns the summed loss. The weight's first rows belong to `classes`, and any others are padding."""
    needs_gradients = torch.is_grad_enabled() and (x.requires_grad or weight.requires_grad)
    return _LinearCrossEntropy.apply(x, weight, targets, classes, combine, needs_gradients)


def _target_columns(logits: Tensor, columns: Tensor, real: int) -> tuple[Tensor, Tensor]:
    """Returns a valid index for each target, and whether the target is among the first `real` columns."""
    return columns.clamp(0, logits.shape[1] - 1)[:, None], (columns >= 0) & (columns < real)


@operation("cpu", "triton")
def log_sum_exp(logits: Tensor, columns: Tensor, real: int) -> tuple[Tensor, SoftmaxGradient]:
    """Returns the log-sum-exp of each row's first `real` logits, and a function for their gradient."""
    exact = torch.promote_types(logits.dtype, torch.float32)
    logits[:, real:] = -torch.inf
    peaks = logits.amax(1).to(exact).clamp_min(torch.finfo(exact).min)
    powers = (logits - peaks[:, None]).exp_()

    def gradient(totals: Tensor) -> Tensor:
        places, is_here = _target_columns(logits, columns, real)
        factors = (peaks - totals).exp()[:, None]
        at_targets = powers.gather(1, places) * factors - is_here[:, None].to(factors.dtype)
        return torch.mul(powers, factors, out=logits).scatter_(1, places, at_targets.to(logits.dtype))

    return powers.sum(1).log() + peaks, gradient


class _LinearCrossEntropy(torch.autograd.Function):
    """Computes the gradients in the forward pass, while the logits exist. The backward pass scales them."""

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
        cast = weight.to(x.dtype)
        loss = weight.new_zeros((), dtype=torch.promote_types(x.dtype, torch.float32))
        parts = -(-len(x) // min(max(_MAX_LOGITS // len(weight), 1), _MAX_ROWS))
        x_grads, weight_grad = [], None
        for rows, wanted in zip(x.tensor_split(parts), targets.tensor_split(parts), strict=True):
            logits, columns, counts = linear(rows, cast), wanted - classes.start, wanted != IGNORED
            places, is_here = _target_columns(logits, columns, len(classes))
            picked = logits.gather(1, places)[:, 0].to(loss.dtype).where(is_here, 0)
            totals, gradient = log_sum_exp(logits, columns, len(classes))
            if combine:
                totals, picked = combine(totals, picked)
            loss += (totals - picked).where(counts, 0).sum()
            totals = totals.where(counts, torch.inf)
            with phase("backward") if needs_gradients else nullcontext():
                if needs_gradients and not ctx.needs_input_grad[1]:  # a frozen output layer
                    x_grads.append(input_gradient(gradient(totals), cast))
                elif needs_gradients:
                    x_grad, part = linear_gradients(gradient(totals), rows, cast, for_x=True)
                    assert x_grad is not None
                    x_grads.append(x_grad)
                    weight_grad = part.to(weight.dtype) if weight_grad is None else weight_grad.add_(part)
                    del part
            del logits, gradient
        if needs_gradients:
            ctx.save_for_backward(torch.cat(x_grads), weight_grad)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grad, weight_grad = ctx.saved_tensors
        weight_grad = None if weight_grad is None else weight_grad.mul_(grad)
        return (x_grad.to(grad.dtype) * grad).to(x_grad.dtype), weight_grad, None, None, None, None
