"""The activations of a feed-forward layer, with or without a gate."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

_CURVES: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "relu": F.relu,
    "squared_relu": lambda x: F.relu(x).square(),
    "silu": F.silu,
}


def gated(x: Tensor, curve: str, factor: Tensor | None = None) -> Tensor:
    """`curve(x) * factor`."""
    return _CURVES[curve](x) if factor is None else _CURVES[curve](x) * factor
