"""Grouped convolutions on the C matmul. oneDNN's backward pass for long kernels is several times slower."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.cpu.linear import sliding_linear, sliding_weight_gradient


class GroupedConvolution(torch.autograd.Function):
    """With each group's channels copied side by side, its im2col matrix is just overlapping rows.

    The stride and the dilation are 1, and a group has even numbers of inputs and outputs.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, before: int, after: int) -> Tensor:
        weights = weight.float().unflatten(0, (x.shape[1] // weight.shape[1], -1))  # [groups, out, in, taps]
        inputs = _by_group(x, len(weights), before, after)
        ctx.save_for_backward(inputs, weights)
        ctx.padding = (before, after)
        return _convolve_groups(inputs, weights.mT)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (inputs, weights), (before, after) = ctx.saved_tensors, ctx.padding
        (groups, _, _, taps), x_grad, weight_grad = weights.shape, None, None
        if ctx.needs_input_grad[0]:  # reversing time takes less than reversing the taps
            reversed_grads = _by_group(grad.flip(0), groups, taps - 1 - after, taps - 1 - before)
            x_grad = _convolve_groups(reversed_grads, weights.permute(0, 2, 3, 1)).flip(0)
        if ctx.needs_input_grad[1]:
            matrices = weights.new_empty(weights.mT.shape)
            for own in zip(_by_group(grad, groups, 0, 0), inputs, matrices, strict=True):
                sliding_weight_gradient(*own)
            weight_grad = matrices.mT.flatten(0, 1).contiguous()
        return x_grad, weight_grad, None, None


def _by_group(x: Tensor, groups: int, before: int, after: int) -> Tensor:
    """Maps [time, channels] to [groups, padded time, channels of a group]."""
    return F.pad(x.unflatten(1, (groups, -1)).transpose(0, 1), (0, 0, before, after)).contiguous()


def _convolve_groups(inputs: Tensor, weights: Tensor) -> Tensor:
    """Takes weights of shape [groups, out, taps, in]."""
    return torch.cat([sliding_linear(*own) for own in zip(inputs, weights, strict=True)], 1)
