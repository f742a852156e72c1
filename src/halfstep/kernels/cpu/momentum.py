"""An optimizer's passes as one call each, where PyTorch makes several for each weight, many on one thread."""

import torch
from torch import Tensor

from halfstep.kernels.cpu import native


def _are_dense_fp32(*tensors: Tensor) -> bool:
    return all(
        type(each) in (Tensor, torch.nn.Parameter) and each.dtype == torch.float32 and each.is_contiguous()
        for each in tensors
    )


def norms_of(first: Tensor, *others: Tensor) -> Tensor | None:
    return _gradient_norms([first, *others]) if _are_dense_fp32(first, *others) else None


def scaled_momentum_step(
    factors: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    beta: float,
    decay: float,
    lr: float,
) -> list[Tensor] | None:
    if not _are_dense_fp32(factors, *weights, *grads, *momenta):
        return None
    _scaled_momentum_step(factors, weights, grads, momenta, beta, decay, lr)
    torch.autograd.graph.increment_version(weights)
    return weights


def _sizes(tensors: list[Tensor]) -> tuple[Tensor, int]:
    return torch.tensor([each.numel() for each in tensors], device="cpu"), len(tensors)


@native.operator(flops=native.no_flops)
def _gradient_norms(grads: list[Tensor]) -> Tensor:
    norms = grads[0].new_empty(len(grads))
    native.call("gradient_norms", grads, norms, *_sizes(grads))
    return norms


@native.operator("weights", "momenta", flops=native.no_flops)
def _scaled_momentum_step(
    factors: Tensor,
    weights: list[Tensor],
    grads: list[Tensor],
    momenta: list[Tensor],
    beta: float,
    decay: float,
    lr: float,
) -> None:
    native.call("scaled_momentum_step", factors, weights, grads, momenta, beta, decay, lr, *_sizes(weights))
