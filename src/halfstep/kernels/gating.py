"""The activation of a feed-forward layer, with or without a gate (SwiGLU, GeGLU, ReGLU)."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation

FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}
"""They are in the order of the enum in gating.c."""


@operation("cpu", "triton")
def gated(x: Tensor, activation: str, factor: Tensor | None = None) -> Tensor:
    """Returns `activation(x) * factor`."""
    return FUNCTIONS[activation](x) if factor is None else FUNCTIONS[activation](x) * factor


@operation("cpu")
def glu(x: Tensor) -> Tensor:
    """Returns the first half of each row times the sigmoid of its second half."""
    return F.glu(x)
