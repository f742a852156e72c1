"""The mean of several checkpoints' weights."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor


def mean_weights(models: Iterable[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """Running statistics are averaged too. Only one model is held at a time, beside the sums."""
    sums: dict[str, Tensor] = {}
    count = 0
    for weights in models:
        count += 1
        for name, tensor in weights.items():
            sums[name] = sums.get(name, torch.zeros(())) + tensor.double()
    return {name: (total / count).to(weights[name].dtype) for name, total in sums.items()}
