"""Casts a layer's weights together, which on a GPU saves two launches for each."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.nn.weights import Weighted


class CastWeights:
    """Within this context, `weight_for` gives copies that one launch made, as one does their gradients."""

    def __init__(self, layer: nn.Module, like: Tensor, dtype: torch.dtype) -> None:
        self._parts: list[Weighted] = []
        self._dtype = dtype
        if not (like.is_cpu or torch.compiler.is_compiling()) and layer.training and dtype.itemsize == 2:
            if (parts := vars(layer).get("_weighted")) is None:
                parts = vars(layer)["_weighted"] = [
                    each for each in layer.modules() if isinstance(each, Weighted)
                ]
            self._parts = [
                part
                for part in parts
                if part.weight.requires_grad and part.weight.dtype != dtype and part.cast is None
            ]

    def __enter__(self) -> None:
        if self._parts:
            copies = _Cast.apply(self._dtype, *(part.weight for part in self._parts))
            for part, copy in zip(self._parts, copies, strict=True):
                vars(part)["cast"] = copy  # a module's own assignment takes longer than a launch

    def __exit__(self, *_: object) -> None:
        for part in self._parts:
            vars(part)["cast"] = None


def _converted(tensors: dict[int, Tensor], dtype: torch.dtype) -> dict[int, Tensor]:
    copies = {place: torch.empty_like(tensor, dtype=dtype) for place, tensor in tensors.items()}
    if copies:
        torch._foreach_copy_([*copies.values()], [*tensors.values()])
    return copies


class _Cast(torch.autograd.Function):
    """Depthwise filters keep their dtype. Their copies have each tap's channels side by side in memory."""

    @staticmethod
    def forward(ctx: Any, dtype: torch.dtype, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.dtype, matrices, filters = weights[0].dtype, {}, defaultdict(list)
        for place, weight in enumerate(weights):
            if weight.ndim == 3 and weight.shape[1] == 1:
                filters[weight.shape].append(place)
            else:
                matrices[place] = weight
        copies = _converted(matrices, dtype)
        for places in filters.values():
            stacked = torch.cat([weights[place].transpose(0, 2) for place in places]).contiguous()
            copies |= zip(places, stacked.transpose(0, 2).chunk(len(places), 2), strict=True)
        return tuple(copies[place] for place in range(len(weights)))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        narrow = {
            place: grad for place, grad in enumerate(grads) if grad is not None and grad.dtype != ctx.dtype
        }
        wide = _converted(narrow, ctx.dtype)
        return None, *(wide.get(place, grad) for place, grad in enumerate(grads))
