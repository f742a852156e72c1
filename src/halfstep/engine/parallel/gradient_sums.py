"""Summing a split model's gradients over the processes that hold the same piece of a weight."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from halfstep.engine.parallel.split_model import SplitModel
from halfstep.phases import phase

_LARGE = 2**16
"""A gradient of this many values is worth an exchange of its own."""


class GradientSums:
    """FSDP sums over its shards itself. DDP cannot be used, as it expects no two forward passes in a row."""

    def __init__(self, split: SplitModel) -> None:
        self._split, groups = split, split.world.groups
        self._copies, self._ends = groups.get("copy"), groups.get("ends")
        self._begun: dict[str, Any] = {}

    @contextmanager
    def overlapping(self) -> Iterator[None]:
        """Around a step's last backward pass, which sends each large gradient off when it is complete."""
        with ExitStack() as hooks:
            if self._copies and self._split.world.grid.shards == 1:
                for name, weight in self._split.parameters.items():
                    if weight.requires_grad and weight.numel() >= _LARGE:
                        hook = weight.register_post_accumulate_grad_hook(partial(self._begin, name))
                        hooks.enter_context(hook)
            yield

    def _begin(self, name: str, weight: Tensor) -> None:
        self._begun[name] = dist.all_reduce(weight.grad, group=self._copies, async_op=True)

    def finish(self) -> None:
        """Leaves the sums with the model's pieces."""
        split = self._split
        split.take_gradients()
        grads = {
            name: piece.grad
            for name, piece in split.pieces.items()
            if piece.grad is not None and piece.numel()
        }
        with phase("communication"):
            if self._copies:
                self._sum_over_copies(grads)
            for name, grad in grads.items():
                if len(split.placements[name].stages) > 1:
                    dist.all_reduce(grad, group=self._ends)

    def _sum_over_copies(self, grads: dict[str, Tensor]) -> None:
        for name, grad in grads.items():
            if grad.numel() >= _LARGE and name not in self._begun:
                self._begin(name, self._split.pieces[name])
        if small := [grad for grad in grads.values() if grad.numel() < _LARGE]:
            dist.all_reduce(joined := torch.cat([grad.flatten() for grad in small]), group=self._copies)
            sums = joined.split([grad.numel() for grad in small])
            torch._foreach_copy_(small, [part.view_as(grad) for part, grad in zip(sums, small, strict=True)])
        while self._begun:
            self._begun.popitem()[1].wait()
