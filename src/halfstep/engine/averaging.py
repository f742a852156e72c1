"""The mean of several checkpoints' weights."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from halfstep.tasks.folder import WEIGHTS
from halfstep.tasks.tensor_files import StoredTensors


class MeanWeights:
    """Running statistics are averaged too. Only one tensor is held at a time, beside its sum."""

    def __init__(self, folders: Sequence[Path]) -> None:
        """They are not opened before a tensor is asked for."""
        self._folders = folders

    @cached_property
    def _models(self) -> list[StoredTensors]:
        return [StoredTensors(folder / WEIGHTS) for folder in self._folders]

    def __iter__(self) -> Iterator[tuple[str, Tensor]]:
        return ((name, self(name)) for name in self._models[0])

    def __call__(self, name: str) -> Tensor:
        total = torch.zeros((), dtype=torch.float64)
        for weights in self._models:
            total = total + (tensor := weights[name]).double()
        return (total / len(self._models)).to(tensor.dtype)
