"""Norms, gates, residuals, activations and dropout, in as few passes over the frames as possible.

A norm only scales and shifts its input, and so does a squeeze-and-excite gate. A back end with a fused kernel
therefore returns an `Affine`, which holds those factors unapplied, and `activate` applies the factors of all
branches in one pass. The reference implementations apply them at once.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.dropout import dropout
from halfstep.kernels.layout import DeviceLayout, Layout, PackedLayout
from halfstep.kernels.linear import Matmul

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "identity": lambda x: x,
    "relu": F.relu,
    "silu": F.silu,
    "hardtanh": F.hardtanh,
    "selu": F.selu,
    "gelu": F.gelu,
}
_LONG = 4096
"""From this many frames per utterance, as in waveforms, one fused call for each utterance is faster."""


class Statistics(NamedTuple):
    mean: Tensor
    variance: Tensor
    eps: float
    is_of_batch: bool
    """Whether they were computed from the values that they standardize."""


@dataclass(frozen=True)
class Affine:
    """Holds `x * scale + shift` unevaluated. The factors are [channels] or [utterances, channels].

    Pass it to `activate` once, and use `x` for nothing else: its gradient is completed in place.
    """

    x: Tensor
    scale: Tensor
    shift: Tensor
    x_means: Tensor | None = None
    statistics: Statistics | None = None
    """If there are any, `x` is first standardized with them."""


Normed = Tensor | Affine


@operation("cpu", "triton")
def batch_norm(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Normed, Tensor, Tensor]:
    """Normalizes each channel over all frames. Also returns the mean and the biased variance."""
    if isinstance(layout, DeviceLayout):
        wide, frames = x.to(weight.dtype), layout.is_real.sum()
        mean = wide.where(layout.is_real, 0).sum(0) / frames
        centered = (wide - mean).where(layout.is_real, 0)
        variance = centered.square().sum(0) / frames
        return (
            (centered * (weight * (variance + eps).rsqrt()) + bias).to(x.dtype),
            mean.detach(),
            variance.detach(),
        )
    out, mean, inverse_deviation = torch.native_batch_norm(x, weight, bias, None, None, True, 0.0, eps)
    return out, mean.detach(), (inverse_deviation.detach().pow(-2) - eps).clamp_min(0)


def pooled_batch_norm(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor, eps: float, pool: Callable[[Tensor], Tensor]
) -> tuple[Normed, Tensor, Tensor]:
    """Applies synchronized batch norm, where `pool` all-reduces. Also returns mean and unbiased variance."""
    x, means, variances = moments(x, layout)
    # In fp64, since a variance from sums of squares loses as many digits as the mean outweighs it.
    counts, wide_means = layout.counts(means).double(), means.double()
    powers = torch.stack([torch.ones_like(wide_means), wide_means, variances + wide_means.square()])
    frames, total, squares = pool((counts * powers).sum(1))
    mean = total / frames
    variance = (squares / frames - mean.square()).clamp_min(0)
    unbiased = (variance * frames / (frames - 1).clamp_min(1)).detach().to(weight.dtype)
    mean, scale = mean.to(weight.dtype), weight * (variance + eps).rsqrt().to(weight.dtype)
    return normalize(x, mean, scale, bias, means), mean.detach(), unbiased


@operation("cpu")
def normalize(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor, x_means: Tensor) -> Normed:
    """Returns `(x - mean) * scale + bias`. `x_means` has each utterance's own means, for a later `gate`."""
    return ((x - mean) * scale + bias).to(x.dtype)


@operation("cpu", "triton")
def fixed_norm(
    x: Tensor, layout: Layout, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Normed:
    """Normalizes each channel with statistics that are already known."""
    return F.batch_norm(x, mean, variance, weight, bias, training=False, eps=eps)


@operation("cpu")
def group_norm(x: Tensor, layout: Layout, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Normed:
    """Normalizes each group of channels over each utterance."""
    if groups == x.shape[1] and isinstance(layout, PackedLayout) and layout.frames >= _LONG * len(layout):
        settings = (weight, bias, None, None, True, 0.0, eps)
        return torch.cat([torch.native_batch_norm(each, *settings)[0] for each in layout.split(x)])
    x, mean, scale, _ = group_statistics(x, layout, groups, weight, eps)
    return torch.addcmul(bias, x - layout.spread(mean), layout.spread(scale)).to(x.dtype)


def group_statistics(
    x: Tensor, layout: Layout, groups: int, weight: Tensor, eps: float
) -> tuple[Tensor, ...]:
    """Returns `x` as `moments` does, and each utterance's group means, scales and channel means."""

    def pool(rows: Tensor) -> Tensor:
        grouped = rows.unflatten(1, (groups, -1))
        return grouped.mean(2, keepdim=True).expand_as(grouped).flatten(1)

    x, means, variances = moments(x, layout)
    mean = pool(means)
    return x, mean, weight * (pool(variances + (means - mean).square()) + eps).rsqrt(), means


@operation("cpu")
def moments(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor]:
    """Returns an alias of `x` to use from here on, and each utterance's mean and biased variance."""
    # The second pass removes the first mean's rounding error. In a constant channel, as silence gives, that
    # error would be all the variance there is, and normalizing would magnify it to about 1.
    origin = layout.mean(x.detach())
    centered = x - layout.spread(origin)
    offset = layout.mean(centered)
    return x, origin + offset, (layout.mean(centered.square()) - offset.square()).clamp_min(0)


@operation("cpu")
def shifted(x: Tensor, layout: Layout, bias: Tensor | None) -> Normed:
    """Adds a bias, if there is one."""
    return x if bias is None else x + bias.to(x.dtype)


def gate(x: Normed, layout: Layout, gains_for: Callable[[Tensor], Tensor]) -> Normed:
    """Multiplies each utterance by gains that are computed from its [utterances, channels] means."""
    x = activate([x], layout) if isinstance(x, Affine) and x.statistics else x
    if not isinstance(x, Affine):
        return x * layout.spread(gains_for(layout.mean(x)).to(x.dtype))
    values, means = (x.x, x.x_means) if x.x_means is not None else moments(x.x, layout)[:2]
    gains = gains_for(means * x.scale + x.shift)
    return Affine(values, x.scale * gains, x.shift * gains, means)


def activate(
    branches: Sequence[Normed], layout: Layout, activation: str = "identity", rate: float = 0.0
) -> Tensor:
    """Sums the branches, then applies the activation, then dropout at this rate."""
    pending = [branch for branch in branches if isinstance(branch, Affine)]
    if len(pending) == len(branches):
        return activate_affine(pending[0].x, pending, layout, activation, rate)
    terms = [activate([branch], layout) if isinstance(branch, Affine) else branch for branch in branches]
    return dropout(ACTIVATIONS[activation](reduce(torch.add, terms)), rate)


@operation("cpu", "triton")
def activate_affine(
    like: Tensor, branches: list[Affine], layout: Layout, activation: str, rate: float
) -> Tensor:
    """Runs `activate` on unapplied branches, whose values all have the shape and dtype of `like`."""

    def per_frame(factor: Tensor) -> Tensor:
        return layout.spread(factor) if factor.ndim > 1 else factor

    def standardized(branch: Affine) -> Tensor:
        if not (known := branch.statistics):
            return branch.x
        mean, variance = (None, None) if known.is_of_batch else known[:2]
        return F.batch_norm(
            branch.x.to(known.mean.dtype), mean, variance, training=known.is_of_batch, eps=known.eps
        )

    terms = [standardized(branch) * per_frame(branch.scale) + per_frame(branch.shift) for branch in branches]
    return activate(terms, layout, activation, rate).to(like.dtype)


@operation("cpu", "triton")
def linear_activation(
    x: Tensor, matmul: Matmul, bias: Tensor | None, layout: Layout, activation: str, rate: float
) -> Tensor:
    """Applies a linear layer, then the activation, then dropout at this rate."""
    return activate([matmul(x, with_bias=True)], layout, activation, rate)


@operation("cpu")
def gelu(x: Tensor) -> Tensor:
    """Applies GELU to a matrix that needs no layout."""
    return F.gelu(x)
