"""The norms of gradients, and the update of an optimizer whose momentum averages them, scaled one by one."""

import torch
from torch import Tensor

from halfstep.kernels.backend import operation


@operation("cpu")
def norms_of(first: Tensor, *others: Tensor) -> Tensor:
    """Returns a vector of each tensor's Euclidean norm."""
    return torch.stack(torch._foreach_norm([first, *others]))


@operation("cpu", "triton")
def scaled_momentum_step(
    factors: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    beta: float,
    decay: float,
    lr: float,
) -> list[Tensor]:
    """Applies m = beta m + factor g + decay w, and then w -= lr m, in place. Returns the weights."""
    torch._foreach_mul_(momenta, beta)
    torch._foreach_addcmul_(momenta, grads, factors.unbind())
    if decay:
        torch._foreach_add_(momenta, weights, alpha=decay)
    torch._foreach_add_(weights, momenta, alpha=-lr)
    return weights
