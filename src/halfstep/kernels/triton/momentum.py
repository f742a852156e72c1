"""Updates all weights in one launch, where PyTorch needs one for each weight."""

import numpy as np
import torch
import triton.language as tl
from torch import Tensor

from halfstep.kernels.padding import to_device
from halfstep.kernels.triton.launch import Kernel

_VALUES, _PART = tl.constexpr(1024), tl.constexpr(2**14)


def scaled_momentum_step(
    factors: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    beta: float,
    decay: float,
    lr: float,
) -> list[Tensor] | None:
    if not all(each.is_contiguous() and each.dtype == torch.float32 for each in (*weights, *grads, *momenta)):
        return None
    sizes = np.array([weight.numel() for weight in weights])
    addresses = np.array([[each.data_ptr() for each in own] for own in (weights, grads, momenta)])
    parts = -(-sizes // _PART.value)
    owners = np.repeat(np.arange(len(sizes)), parts)
    starts = (np.arange(len(owners)) - (np.cumsum(parts) - parts)[owners]) * _PART.value
    table = np.stack(
        [*(addresses[:, owners] + 4 * starts), np.minimum(sizes[owners] - starts, _PART.value), owners], 1
    )
    on_device = to_device(torch.from_numpy(table), factors.device)
    _update((len(table),), on_device, factors.contiguous(), float(beta), float(decay), float(lr))
    torch.autograd.graph.increment_version(weights)
    return weights


@Kernel
def _update(
    table: tl.tensor, factors: tl.tensor, beta: tl.float32, decay: tl.float32, lr: tl.float32
) -> None:
    """A row of the table has the addresses of a part of a weight, its gradient and its momentum, and then
    the part's size and the weight's number."""
    own = table + 5 * tl.program_id(0)
    weights = tl.load(own).to(tl.pointer_type(tl.float32))
    grads = tl.load(own + 1).to(tl.pointer_type(tl.float32))
    momenta = tl.load(own + 2).to(tl.pointer_type(tl.float32))
    size, factor = tl.load(own + 3).to(tl.int32), tl.load(factors + tl.load(own + 4))
    for start in range(0, size, _VALUES):
        at = start + tl.arange(0, _VALUES)
        weight = tl.load(weights + at, at < size)
        momentum = (
            beta * tl.load(momenta + at, at < size) + factor * tl.load(grads + at, at < size) + decay * weight
        )
        tl.store(momenta + at, momentum, at < size)
        tl.store(weights + at, weight - lr * momentum, at < size)
