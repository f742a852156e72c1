"""Norms on the C kernels. They return an `Affine`, which one fused kernel applies with the activation."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels import norm
from halfstep.kernels.cpu import native
from halfstep.kernels.dropout import draw_seed
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.linear import Matmul
from halfstep.kernels.norm import Affine, group_statistics
from halfstep.kernels.prepacked import FUSED_ACTIVATIONS

ACTIVATIONS = [name or "identity" for name in FUSED_ACTIVATIONS]


def batch_norm(
    x: Tensor, layout: Layout, weight: Tensor, bias: Tensor, eps: float
) -> tuple[Affine, Tensor, Tensor] | None:
    if not isinstance(layout, PackedLayout):
        return None
    *affine, mean, variance = _BatchNormFunction.apply(x.contiguous(), weight, bias, eps, layout.offsets)
    return Affine(*affine), mean, variance


def normalize(x: Tensor, mean: Tensor, scale: Tensor, bias: Tensor, x_means: Tensor) -> Affine:
    return Affine(x, scale, bias - mean * scale, x_means)


def fixed_norm(
    x: Tensor, layout: Layout, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float
) -> Affine | None:
    if not isinstance(layout, PackedLayout):
        return None
    scale = weight * (variance + eps).rsqrt()
    return Affine(x, scale, bias - mean * scale)


def group_norm(
    x: Tensor, layout: Layout, groups: int, weight: Tensor, bias: Tensor, eps: float
) -> Affine | None:
    if not isinstance(layout, PackedLayout):
        return None
    x, mean, scale, means = group_statistics(x, layout, groups, weight, eps)
    return normalize(x, mean, scale, bias, means)


def moments(x: Tensor, layout: Layout) -> tuple[Tensor, Tensor, Tensor] | None:
    return _Moments.apply(x.contiguous(), layout.offsets) if isinstance(layout, PackedLayout) else None


def shifted(x: Tensor, layout: Layout, bias: Tensor | None) -> Affine | None:
    if not isinstance(layout, PackedLayout):
        return None
    ones = torch.ones(x.shape[1], dtype=torch.float32)
    return Affine(x, ones, 0 * ones if bias is None else bias)


def activate_affine(
    like: Tensor, branches: list[Affine], layout: Layout, activation: str, rate: float
) -> Tensor:
    if activation not in ACTIVATIONS:
        return norm.activate([norm.activate(branches, layout)], layout, activation, rate)
    assert isinstance(layout, PackedLayout)
    assert all((branch.x.dtype, branch.x.shape) == (like.dtype, like.shape) for branch in branches)
    shift = reduce(torch.add, (branch.shift for branch in branches))
    factors = [factor.float() for factor in (shift, *(branch.scale for branch in branches))]
    if any(factor.ndim > 1 for factor in factors):
        factors = [factor.expand(len(layout), like.shape[1]) for factor in factors]
    settings = (ACTIVATIONS.index(activation), rate, draw_seed(rate), layout.offsets)
    return _Activate.apply(settings, *factors, *(branch.x for branch in branches))


def linear_activation(
    x: Tensor, matmul: Matmul, bias: Tensor | None, layout: Layout, activation: str, rate: float
) -> Tensor:
    return norm.activate([norm.shifted(matmul(x, with_bias=False), layout, bias)], layout, activation, rate)


def gelu(x: Tensor) -> Tensor:
    layout = PackedLayout([len(x)])
    return norm.activate([norm.shifted(x, layout, None)], layout, "gelu")


def _geometry(x: Tensor, offsets: Tensor) -> tuple[Tensor, int, int, torch.dtype]:
    return offsets, offsets.shape[0] - 1, x.shape[1], x.dtype


@native.operator(flops=native.no_flops)
def _moments(x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor]:
    means, variances = (x.new_empty(offsets.shape[0] - 1, x.shape[1], dtype=torch.float32) for _ in range(2))
    native.call("moments", x, means, variances, *_geometry(x, offsets))
    return means, variances


@native.operator("grad", flops=native.no_flops)
def _moments_backward(
    grad: Tensor, x: Tensor, means: Tensor, mean_grads: Tensor, variance_grads: Tensor, offsets: Tensor
) -> None:
    native.call("moments_backward", grad, x, means, mean_grads, variance_grads, *_geometry(x, offsets))


class _Moments(torch.autograd.Function):
    """Passes `x` through, so that its two gradients are joined in one pass instead of three."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        means, variances = _moments(x, offsets)
        ctx.save_for_backward(x, means, offsets)
        return x.view_as(x), means, variances

    @staticmethod
    def backward(ctx: Any, grad: Tensor, mean_grads: Tensor, variance_grads: Tensor) -> tuple[Tensor, None]:
        x, means, offsets = ctx.saved_tensors
        _moments_backward(grad, x, means, mean_grads.contiguous(), variance_grads.contiguous(), offsets)
        return grad, None


@native.operator(flops=native.no_flops)
def _batch_norm(
    x: Tensor, weight: Tensor, bias: Tensor, eps: float, offsets: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns a matrix whose rows are scale, shift, mean and variance, and each utterance's mean."""
    factors = weight.new_empty(4, x.shape[1])
    means, variances = (weight.new_empty(offsets.shape[0] - 1, x.shape[1]) for _ in range(2))
    native.call("batch_norm", x, weight, bias, factors, means, variances, eps, *_geometry(x, offsets))
    return factors, means


@native.operator("grad", flops=native.no_flops)
def _batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    factors: Tensor,
    scale_grad: Tensor,
    shift_grad: Tensor,
    means_grad: Tensor | None,
    eps: float,
    offsets: Tensor,
) -> Tensor:
    weight_grad = torch.empty_like(scale_grad)
    tensors = (grad, x, factors, scale_grad, shift_grad, means_grad, weight_grad)
    native.call("batch_norm_backward", *tensors, eps, *_geometry(x, offsets))
    return weight_grad


class _BatchNormFunction(torch.autograd.Function):
    """Extends `_Moments` to the scale and the shift, which would take autograd thirty small operations."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, offsets: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.settings = (eps, offsets)
        factors, means = _batch_norm(x, weight.float(), bias.float(), *ctx.settings)
        scale, shift, mean, variance = factors.unbind()
        ctx.save_for_backward(x, factors)
        ctx.mark_non_differentiable(mean, variance)
        ctx.set_materialize_grads(False)
        return x.view_as(x), scale, shift, means, mean, variance

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> tuple[Tensor | None, ...]:
        (x, factors), (grad, scale_grad, shift_grad, means_grad) = ctx.saved_tensors, grads[:4]
        small = scale_grad.contiguous(), shift_grad.contiguous()
        means_grad = None if means_grad is None else means_grad.contiguous()
        weight_grad = _batch_norm_backward(grad, x, factors, *small, means_grad, *ctx.settings)
        return grad, weight_grad, shift_grad, None, None


@native.operator(flops=native.no_flops)
def _activate(
    xs: list[Tensor],
    scales: list[Tensor],
    shift: Tensor,
    activation: int,
    rate: float,
    seed: int,
    offsets: Tensor,
) -> Tensor:
    out = torch.empty_like(xs[0])
    settings = (len(xs), activation, rate, seed, shift.ndim == 1, *_geometry(out, offsets))
    native.call("activate", xs, scales, shift, out, None, None, None, *settings)
    return out


@native.operator(flops=native.no_flops)
def _activate_backward(
    grad: Tensor,
    xs: list[Tensor],
    scales: list[Tensor],
    shift: Tensor,
    activation: int,
    rate: float,
    seed: int,
    offsets: Tensor,
) -> list[Tensor]:
    """Returns the gradients. Those of the factors are [utterances, channels], even for shared factors."""
    x_grads = [torch.empty_like(x) for x in xs]
    shift_grad, *scale_grads = (
        shift.new_empty(offsets.shape[0] - 1, grad.shape[1]) for _ in range(1 + len(xs))
    )
    settings = (len(xs), activation, rate, seed, shift.ndim == 1, *_geometry(grad, offsets))
    native.call("activate", xs, scales, shift, grad, x_grads, scale_grads, shift_grad, *settings)
    return [shift_grad, *scale_grads, *x_grads]


class _Activate(torch.autograd.Function):
    """Takes the shift, then every branch's scale, then every branch's values."""

    @staticmethod
    def _by_role(tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor], Tensor]:
        shift, *others = tensors
        return others[len(others) // 2 :], others[: len(others) // 2], shift

    @staticmethod
    def forward(ctx: Any, settings: tuple[int, float, int, Tensor], *tensors: Tensor) -> Tensor:
        tensors = tuple(tensor.contiguous() for tensor in tensors)
        ctx.save_for_backward(*tensors)
        ctx.settings = settings
        xs, scales, shift = _Activate._by_role(tensors)
        return _activate(xs, scales, shift, *settings)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_activate_backward(
            grad.contiguous(), *_Activate._by_role(ctx.saved_tensors), *ctx.settings
        )
