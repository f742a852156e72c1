"""Dropout on the C kernel, whose masks the backward pass computes again."""

from torch import Tensor

from halfstep.kernels import norm
from halfstep.kernels.layout import PackedLayout


def masked(x: Tensor, rate: float) -> Tensor:
    rows = x.flatten(0, -2)
    layout = PackedLayout([len(rows)])
    return norm.activate([norm.shifted(rows, layout, None)], layout, "identity", rate).view_as(x)
