"""Dropout with the CPU's masks, which the backward pass computes again."""

from torch import Tensor

from halfstep.kernels.triton.norm import activate


def masked(x: Tensor, rate: float) -> Tensor:
    return activate([(x.flatten(0, -2), None, None, None)], "identity", rate).view_as(x)
