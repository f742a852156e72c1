"""Frozen matrices with low-rank adapters (LoRA; Hu et al., 2021).

A frozen layer keeps only the shape of its weight, on the meta device. It multiplies by a packed copy that
needs neither the layer's input in the backward pass nor a gradient of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.config.training import BasePrecision, LoraConfig
from halfstep.kernels.dropout import dropout
from halfstep.kernels.linear import add_linear, input_gradient, linear
from halfstep.kernels.prepacked import Bf16, Int8, has_own_bf16, prepack, supports_prepacking
from halfstep.nn.weights import Prepackable, Weighted

A, B, CALIBRATION = ".lora.A", ".lora.B", ".frozen.calibration"
"""The endings of the names that these modules add to a model's state."""


class Adapter(nn.Module):
    """Adds `scale` × B @ A to a weight. As in PEFT, A starts like a linear layer's weight, and B at zero."""

    def __init__(self, layer: Weighted, rank: int, generator: torch.Generator) -> None:
        super().__init__()
        outputs, inputs = layer.weight.shape[:2]
        bound = inputs**-0.5
        self.A = nn.Parameter(torch.empty(rank, inputs).uniform_(-bound, bound, generator=generator))
        self.B = nn.Parameter(torch.zeros(outputs, rank))

    def flops(self, rows: int) -> int:
        return 2 * rows * (self.A.numel() + self.B.numel())


def adapter_of(layer: nn.Module) -> Adapter | None:
    return getattr(layer, "lora", None)


def merged(weight: Tensor, a: Tensor, b: Tensor, scale: float) -> Tensor:
    return torch.addmm(weight.flatten(1).to(a.dtype), b, a, alpha=scale).view(weight.shape)


class _Matrix:
    """Multiplies by a matrix of shape [out, in] in either direction, from one copy on any device."""

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight)

    def backward(self, grad: Tensor) -> Tensor:
        return input_gradient(grad, self.weight)


class _PrepackedMatrix:
    """Multiplies as `_Matrix` does, from a prepacked copy for each direction."""

    def __init__(self, weight: Tensor, form: Bf16 | Int8, backward: bool) -> None:
        self._forward = prepack(weight, None, form)
        self._backward = prepack(weight.T, None, type(form)()) if backward else None

    def forward(self, x: Tensor) -> Tensor:
        return self._forward.in_type_of(x)

    def backward(self, grad: Tensor) -> Tensor:
        assert self._backward
        return self._backward.in_type_of(grad)


class _Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, matrix: _Matrix | _PrepackedMatrix) -> Tensor:
        ctx.matrix = matrix
        return matrix.forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return ctx.matrix.backward(grad), None


class FrozenMatmul(nn.Module):
    """Stands in for the matmul of a layer whose weights are frozen, and adds the output of its adapters."""

    calibration: Tensor | None
    """Two rows that together have the mean and the variance of typical inputs. Only int8 needs them."""

    def __init__(self, layer: Prepackable, config: LoraConfig) -> None:
        super().__init__()
        self.parts, self.scale, self.rate = tuple(layer.packed_parts()), config.scale, config.dropout
        self.register_buffer("calibration", None)
        self._matrix: _Matrix | _PrepackedMatrix | None = None
        self.prepacked_dtype: torch.dtype | None = None
        """The type that the matmul runs in, or None if that is the type of its input."""
        self.unpacked: Callable[[], Tensor] | None = None
        """It is set only during calibration, and returns the matrix."""

    def pack(
        self,
        weight: Tensor,
        precision: BasePrecision,
        device: torch.device,
        dtype: torch.dtype,
        *,
        backward: bool = True,
    ) -> None:
        """Holds the parts' stacked weights, [out, in], in this precision or else in `dtype`.

        Without `backward`, its input will never need a gradient.
        """
        can_prepack = supports_prepacking(torch.empty(0, device=device))
        if can_prepack and precision == "int8":
            sample = None if self.calibration is None else self.calibration.float()
            self._matrix, self.prepacked_dtype = _PrepackedMatrix(weight, Int8(sample), backward), torch.int8
        elif can_prepack and precision == "bf16" and has_own_bf16():
            self._matrix, self.prepacked_dtype = _PrepackedMatrix(weight, Bf16(), backward), torch.bfloat16
        else:
            self._matrix = _Matrix(weight.to(device, dtype if precision == "fp32" else torch.bfloat16))
        for part in self.parts:  # as plain attributes, they are out of sight of `to`, DDP and `state_dict`
            shape = part.weight.detach()
            del part.weight
            part.weight = shape  # type: ignore[assignment]

    def forward(self, x: Tensor, *, with_bias: bool = True, activation: str | None = None) -> Tensor:
        assert activation is None
        out: Tensor = self._calibrate(x) if self.unpacked else _Multiply.apply(x, self._matrix)
        adapters = [adapter_of(part) for part in self.parts]
        if any(adapters):
            down = torch.cat([adapter.A for adapter in adapters if adapter])
            blocks = [
                adapter.B if adapter else down.new_empty(len(part.weight), 0)
                for adapter, part in zip(adapters, self.parts, strict=True)
            ]
            up = torch.block_diag(*blocks) if len(blocks) > 1 else blocks[0]
            low = linear(dropout(x, self.rate * self.training), down)
            out = add_linear(out, self.scale * low, up)
        biases: list[Tensor] = [part.bias for part in self.parts if part.bias is not None]
        return out.add_(torch.cat(biases)) if with_bias and biases else out

    def _calibrate(self, x: Tensor) -> Tensor:
        assert self.unpacked
        deviation, mean = torch.std_mean(x, 0, correction=0)
        self.calibration = torch.stack([mean - deviation, mean + deviation])
        return linear(x, self.unpacked())


def frozen_matmuls(model: nn.Module) -> list[FrozenMatmul]:
    return [module for module in model.modules() if isinstance(module, FrozenMatmul)]
