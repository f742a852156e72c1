"""A stack of layers that gives the same result however it is cut into stages or recomputed."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint


def reseed(seed: int, key: int, device: torch.device) -> None:
    """Starts a random sequence of its own for this key. `torch.manual_seed` is too slow for every layer."""
    mixed = (seed + 1) * 0x9E3779B97F4A7C15 + (key + 1) * 0xBF58476D1CE4E5B9
    mixed = (mixed ^ (mixed >> 32)) % 2**63
    torch.default_generator.manual_seed(mixed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(mixed)


class Stack(nn.ModuleList):
    """Each layer takes the stream and the same further arguments, and returns the stream."""

    def __init__(self, layers: Iterable[nn.Module]) -> None:
        super().__init__(layers)
        self.groups = [(range(len(self)), False)]
        """The layers to run, each group with whether the backward pass computes its activations again."""

    def forward(self, stream: Tensor, *context: Any) -> Tensor:
        seed = torch.initial_seed()
        for numbers, is_recomputed in self.groups:
            if is_recomputed and torch.is_grad_enabled():
                stream = checkpoint(
                    self._run, numbers, seed, stream, context, use_reentrant=False, preserve_rng_state=False
                )
            else:
                stream = self._run(numbers, seed, stream, context)
        if self.training:
            reseed(seed, len(self), stream.device)
        return stream

    def _run(self, numbers: range, seed: int, stream: Tensor, context: tuple[Any, ...]) -> Tensor:
        for number in numbers:
            if self.training:
                reseed(seed, number, stream.device)
            stream = self[number](stream, *context)
        return stream
