"""Norms over packed frames. The results of those that look along time go to `kernels.norm.activate`."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import Layout
from halfstep.kernels.norm import Normed, batch_norm, fixed_norm, group_norm

MOMENTUM = 0.1


class BatchNorm(nn.Module):
    """A forward pass only notes its statistics. They reach the running ones once the step has succeeded."""

    running_mean: Tensor
    running_var: Tensor

    def __init__(self, channels: int, eps: float) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))
        self.register_buffer("running_mean", torch.zeros(channels))
        self.register_buffer("running_var", torch.ones(channels))
        self.seen: list[tuple[int, Tensor, Tensor]] = []

    def forward(self, x: Tensor, layout: Layout) -> Normed:
        if not self.training:
            return fixed_norm(
                x, layout, self.running_mean, self.running_var, self.weight, self.bias, self.eps
            )
        out, mean, variance = batch_norm(x, layout, self.weight, self.bias, self.eps)
        self.seen.append((len(x), mean, variance))
        return out


class GroupNorm(nn.Module):
    weight: Tensor
    bias: Tensor

    def __init__(self, channels: int, groups: int, eps: float = 1e-5, learnt: bool = True) -> None:
        super().__init__()
        self.groups, self.eps = groups, eps
        for name, values in {"weight": torch.ones(channels), "bias": torch.zeros(channels)}.items():
            if learnt:
                self.register_parameter(name, nn.Parameter(values))
            else:
                self.register_buffer(name, values, persistent=False)

    def forward(self, x: Tensor, layout: Layout) -> Normed:
        return group_norm(x, layout, self.groups, self.weight, self.bias, self.eps)


class LayerNorm(nn.Module):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = nn.Parameter(torch.ones(width))
        self.bias = nn.Parameter(torch.zeros(width))

    def forward(self, stream: Tensor, branch: Branch | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """The stream with the branch added, and the norm of each of its frames in `dtype`."""
        return add_and_norm(stream.to(self.weight.dtype), branch, self.weight, self.bias, self.eps, dtype)


def take_statistics(norms: Sequence[BatchNorm]) -> list[Tensor]:
    """What each norm saw since the last call, as sums that add up over micro-batches and devices.

    Each is [3, channels]: frames, frames × mean, and frames × unbiased variance.
    """
    totals = []
    for norm in norms:
        total = norm.running_mean.new_zeros(3, len(norm.running_mean))
        for frames, mean, variance in norm.seen:
            total[0] += frames
            total[1].add_(mean, alpha=frames)
            total[2].add_(variance, alpha=frames**2 / max(frames - 1, 1))
        norm.seen.clear()
        totals.append(total)
    return totals


def update_running_statistics(norms: Sequence[BatchNorm], totals: Sequence[Tensor]) -> None:
    """One update for the whole step. A norm that saw nothing keeps its values."""
    if not norms:
        return
    joined = torch.cat(list(totals), dim=1)
    sizes = [total.shape[1] for total in totals]
    means, variances = joined[1:] / joined[0].clamp_min(1)
    weights = (MOMENTUM * joined[0].clamp_max(1)).split(sizes)
    torch._foreach_lerp_([norm.running_mean for norm in norms], means.split(sizes), weights)
    torch._foreach_lerp_([norm.running_var for norm in norms], variances.split(sizes), weights)
