"""The matmul of a linear layer, and its gradients."""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation


class Matmul(Protocol):
    """A linear layer that can leave its bias to the fused kernel that follows it."""

    def __call__(self, x: Tensor, *, with_bias: bool) -> Tensor: ...


@operation("cpu")
def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Returns [rows, in] @ [out, in]ᵀ + bias, in the dtype of `x`."""
    return F.linear(x, weight.to(x.dtype), None if bias is None else bias.to(x.dtype))


@operation("cpu")
def linear_gradients(grad: Tensor, x: Tensor, weight: Tensor, for_x: bool) -> tuple[Tensor | None, Tensor]:
    """Returns the gradients of `x`, if `for_x`, and of the weight."""
    return grad @ weight if for_x else None, grad.T @ x


@operation("cpu")
def input_gradient(grad: Tensor, weight: Tensor) -> Tensor:
    """Returns the gradient of `x` alone, for a frozen weight."""
    return grad @ weight.to(grad.dtype)


@operation("cpu")
def add_linear(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Adds `linear(x, weight)` to `out`, in place."""
    return out.addmm_(x, weight.to(x.dtype).T)


@operation("cpu")
def batched_matmul(
    a: Tensor, b: Tensor, start: Tensor | None = None, beta: float = 1.0, alpha: float = 1.0
) -> Tensor:
    """Returns `a @ b` for stacks of matrices or, only with `start`, `beta * start + alpha * a @ b`.

    The C kernel has no gradient.
    """
    return a @ b if start is None else torch.baddbmm(start, a, b, beta=beta, alpha=alpha)
