"""A batch norm whose statistics are those of several processes' frames together."""

from collections.abc import Callable

import torch
from torch import Tensor

from halfstep.kernels import native
from halfstep.kernels.layout import Layout
from halfstep.kernels.norm import Affine, Normed, moments


def pooled_batch_norm(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor, eps: float, pool: Callable[[Tensor], Tensor]
) -> tuple[Normed, Tensor, Tensor]:
    """`pool` sums a tensor over the processes. Also returns the mean and the unbiased variance."""
    x, means, variances = moments(x, layout)
    # In fp64, since a variance from sums of squares loses as many digits as the mean outweighs it.
    counts, wide_means = layout.counts(means).double(), means.double()
    powers = torch.stack([torch.ones_like(wide_means), wide_means, variances + wide_means.square()])
    frames, total, squares = pool((counts * powers).sum(1))
    mean = total / frames
    variance = (squares / frames - mean.square()).clamp_min(0)
    unbiased = (variance * frames / (frames - 1).clamp_min(1)).detach().to(weight.dtype)
    mean, scale = mean.to(weight.dtype), weight * (variance + eps).rsqrt().to(weight.dtype)
    if native.handles(x):
        return Affine(x, scale, bias - mean * scale, means), mean.detach(), unbiased
    return ((x - mean) * scale + bias).to(x.dtype), mean.detach(), unbiased
