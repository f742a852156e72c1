"""Adds a branch to a residual stream and normalizes the sum. The stream stays in at least fp32."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.dropout import dropout
from halfstep.kernels.linear import Matmul


@dataclass(frozen=True)
class Branch:
    """Holds `gain * dropout(x + bias)` unevaluated, so that a fused kernel can compute it."""

    x: Tensor
    bias: Tensor | None = None
    gain: float = 1.0
    rate: float = 0.0

    def added_to(self, stream: Tensor) -> Tensor:
        return add_branch(stream, self)


@operation("cpu")
def add_branch(stream: Tensor, branch: Branch) -> Tensor:
    x = branch.x
    if branch.bias is not None:  # a GPU saves bytes if dropout stays in 16 bits
        x = x + (branch.bias if x.is_cpu else branch.bias.to(x.dtype))
    return torch.add(stream, dropout(x, branch.rate), alpha=branch.gain)


@operation("cpu", "triton")
def add_and_norm(
    stream: Tensor, branch: Branch | None, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Returns the sum, and its layer norm in `dtype`. Without a bias, the norm is RMSNorm."""
    stream = stream if branch is None else branch.added_to(stream)
    if bias is None:
        return stream, F.rms_norm(stream, weight.shape, weight, eps).to(dtype)
    return stream, F.layer_norm(stream, weight.shape, weight, bias, eps).to(dtype)


@operation("cpu", "triton")
def linear_branch(x: Tensor, matmul: Matmul, bias: Tensor | None, gain: float, rate: float) -> Branch:
    """Returns a linear layer's output as a branch. PyTorch's matmul adds the bias at no cost."""
    return Branch(matmul(x, with_bias=True), None, gain, rate)
