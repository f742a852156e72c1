"""The update of an optimizer whose momentum averages gradients that are scaled tensor by tensor."""

import torch
from torch import Tensor

from halfstep.kernels.backend import operation


@operation("triton")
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
    # A CPU updates one tensor at a time, while it is in the cache. A GPU updates all at once.
    together = 1 if factors.is_cpu else len(weights)
    for first in range(0, len(weights), together):
        some = slice(first, first + together)
        torch._foreach_mul_(momenta[some], beta)
        torch._foreach_addcmul_(momenta[some], grads[some], factors[some].unbind())
        if decay:
            torch._foreach_add_(momenta[some], weights[some], alpha=decay)
        torch._foreach_add_(weights[some], momenta[some], alpha=-lr)
    return weights
