"""Norms over packed frames. Those that normalize over time return inputs for `kernels.norm.activate`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import Layout
from halfstep.kernels.norm import Normed, batch_norm, fixed_norm, group_norm, pooled_batch_norm

MOMENTUM = 0.1


@dataclass(frozen=True)
class BatchNormSync:
    """Synchronizes a batch norm's statistics with those of the other processes."""

    sum_over_processes: Callable[[Tensor], Tensor]
    weight: float
    """The weight of this process's frames. It is 0 for a filler batch."""

    def __call__(self, sums: Tensor) -> Tensor:
        return self.sum_over_processes(self.weight * sums)


class BatchNorm(nn.Module):
    """Records its statistics in the forward pass. They update the running ones once the step succeeds."""

    running_mean: Tensor
    running_var: Tensor
    is_frozen = False
    """A frozen norm uses the running statistics in training too."""
    pool: BatchNormSync | None = None

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.seen: list[tuple[float, Tensor, Tensor, bool]] = []
        """Each entry has the frames, the mean, the variance, and whether that is biased."""

    @property
    def centers_channels(self) -> bool:
        """Whether the norm subtracts each channel's own mean."""
        return self.training and not self.is_frozen

    def forward(self, x: Tensor, layout: Layout) -> Normed:
        if not self.centers_channels:
            return fixed_norm(
                x, layout, self.running_mean, self.running_var, self.weight, self.bias, self.eps
            )
        if self.pool:
            out, mean, variance = pooled_batch_norm(x, layout, self.weight, self.bias, self.eps, self.pool)
            self.seen.append((self.pool.weight * len(x), mean, variance, False))
        else:
            out, mean, variance = batch_norm(x, layout, self.weight, self.bias, self.eps)
            self.seen.append((len(x), mean, variance, True))
        return out


class FusedBatchNorm(nn.Module):
    """A batch norm whose statistics have been folded into its weight and bias."""

    centers_channels = False

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(channels)), nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, layout: Layout) -> Normed:
        return torch.addcmul(self.bias, x, self.weight).to(x.dtype)


class GroupNorm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, groups: int, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.groups, self.eps, self.centers_channels = groups, eps, groups == channels
        for name, values in {"weight": torch.ones(channels), "bias": torch.zeros(channels)}.items():
            if affine:
                self.register_parameter(name, nn.Parameter(values))
            else:
                self.register_buffer(name, values, persistent=False)

    def forward(self, x: Tensor, layout: Layout) -> Normed:
        return group_norm(x, layout, self.groups, self.weight, self.bias, self.eps)


class LayerNorm(nn.Module):
    centers_channels = False

    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, stream: Tensor, branch: Branch | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Returns the stream with the branch added, and the norm of each of its frames in `dtype`."""
        return add_and_norm(stream.to(self.weight.dtype), branch, self.weight, self.bias, self.eps, dtype)


@contextmanager
def synced_batch_norms(norms: Sequence[BatchNorm], pool: BatchNormSync) -> Iterator[None]:
    for norm in norms:
        norm.pool = pool
    try:
        yield
    finally:
        for norm in norms:
            norm.pool = None


def take_statistics(norms: Sequence[BatchNorm]) -> Tensor:
    """Returns and clears the norms' recorded statistics, as sums over micro-batches and devices.

    The shape is [3, channels of all norms]: frames, frames × mean, and frames × unbiased variance.
    """
    if not norms:
        return torch.zeros(3, 0)
    sizes = [len(norm.running_mean) for norm in norms]
    totals = norms[0].running_mean.new_zeros(3, sum(sizes))
    counts, means, variances = (row.split(sizes) for row in totals)
    for turn in range(max(len(norm.seen) for norm in norms)):
        places = [place for place, norm in enumerate(norms) if turn < len(norm.seen)]
        frames, seen_means, seen_variances, are_biased = zip(
            *(norms[place].seen[turn] for place in places), strict=True
        )
        unbiased = [
            count * (count / max(count - 1, 1) if is_biased else 1.0)
            for count, is_biased in zip(frames, are_biased, strict=True)
        ]
        torch._foreach_add_([counts[place] for place in places], frames)
        torch._foreach_add_([means[place] for place in places], torch._foreach_mul(seen_means, frames))
        torch._foreach_add_(
            [variances[place] for place in places], torch._foreach_mul(seen_variances, unbiased)
        )
    for norm in norms:
        norm.seen.clear()
    return totals


def update_running_statistics(norms: Sequence[BatchNorm], totals: Tensor) -> None:
    """Makes one update for the whole step. A norm that did not run keeps its values."""
    if not norms:
        return
    sizes = [len(norm.running_mean) for norm in norms]
    means, variances = totals[1:] / totals[0].clamp_min(1)
    weights = (MOMENTUM * totals[0].clamp_max(1)).split(sizes)
    torch._foreach_lerp_([norm.running_mean for norm in norms], means.split(sizes), weights)
    torch._foreach_lerp_([norm.running_var for norm in norms], variances.split(sizes), weights)
