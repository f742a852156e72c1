"""Weights that are packed once for many matmuls without gradients, in fp32, bf16 or int8."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import backend
from halfstep.kernels.backend import operation
from halfstep.kernels.cpu import machine
from halfstep.kernels.gating import gated
from halfstep.kernels.layout import PackedLayout


@dataclass(frozen=True)
class Int8:
    """Selects matmuls in int8, between inputs and outputs in fp32."""

    sample: Tensor | None = None
    """Calibration uses these typical inputs, of shape [rows, in]."""


@dataclass(frozen=True)
class Bf16:
    """Selects matmuls in bf16, between inputs and outputs in fp32."""


class QuantizedWeights(NamedTuple):
    """A weight in int8, in the form that is saved. It multiplies `(x - centers) * gains`."""

    values: Tensor
    """Its shape is [out, taps, blocks, block], with the inputs padded to whole blocks."""
    scales: Tensor
    """Each block has one, so its shape is [out, taps, blocks]."""
    centres: Tensor
    gains: Tensor
    offset: Tensor
    """The unquantized weight times `centres`, which is added back like a bias."""

    def fits(self, outputs: int, inputs: tuple[int, ...]) -> bool:
        """Checks the shapes and types against a weight of [outputs, *inputs], as the kernels trust them."""
        block, taps = int8_block(inputs[0]), math.prod(inputs[1:])
        blocks = (outputs, taps, -(-inputs[0] // block))
        shapes = [(*blocks, block), blocks, inputs[:1], inputs[:1], (outputs,)]
        types = [torch.int8] + [torch.float32] * 4
        return [each.shape for each in self] == shapes and [each.dtype for each in self] == types

    def dequantized(self) -> Tensor:
        """Returns the weight in fp32, as [out, in, taps]."""
        weight = (self.values * self.scales[..., None]).flatten(2)[..., : len(self.gains)] * self.gains
        # Rounding errors that meet a large constant input would not cancel, so `offset` corrects them.
        error = self.offset - (weight @ self.centres).sum(1)
        weight[:, 0] += error[:, None] * self.centres / self.centres.square().sum().clamp_min(1e-30)
        return weight.mT


WeightFormat = torch.dtype | Bf16 | Int8
"""A dtype selects the type of the inputs and outputs too."""
FUSED_ACTIVATIONS = (None, "gelu", "silu", "relu")
"""They are in the order of the enum in activation.h."""


def int8_block(inputs: int) -> int:
    """Returns how many inputs share a scale. With always 64, scaling would take an eighth of the time."""
    return math.gcd(inputs + -inputs % 64, 256)


def has_fast_int8() -> bool:
    return backend.in_use() in ("avx2", "avx512")


def has_own_bf16() -> bool:
    """Returns whether `Bf16` is the way to compute in bf16. With AMX or on Arm, oneDNN is much faster."""
    return has_fast_int8() and not machine.has_bf16_matrix_units()


def supports_prepacking(x: Tensor) -> bool:
    """Returns whether prepacked weights can multiply tensors with this device and dtype."""
    return not x.is_meta and not torch.compiler.is_compiling() and backend.BACKENDS["cpu"](x, "prepacked")


class PrepackedWeights(ABC):
    """A convolution without padding, [time, in] -> [time / stride, out]. A linear layer has one tap."""

    reads_bf16 = False
    """Whether the kernel also takes inputs in bf16, and then writes its outputs in bf16."""

    def __init__(self, shape: tuple[int, ...], bias: Tensor | None, dtype: torch.dtype, stride: int) -> None:
        self.outputs, self.inputs, self.taps = shape
        self.bias = None if bias is None else bias.detach().to(dtype)
        self.dtype, self.stride, self._build = dtype, stride, backend.in_use()

    def suits(self, x: Tensor) -> bool:
        is_same = x.dtype == self.dtype and supports_prepacking(x) and backend.in_use() == self._build
        return is_same and not torch.is_grad_enabled()

    def __call__(self, x: Tensor, *, with_bias: bool = True, activation: str | None = None) -> Tensor:
        assert x.dtype == self.dtype and x.shape[1:] == (self.inputs,) and len(x) >= self.taps
        return self._multiply(
            x.contiguous(), self.bias if with_bias else None, FUSED_ACTIVATIONS.index(activation)
        )

    def in_type_of(self, x: Tensor) -> Tensor:
        """Multiplies values of any type, and returns that type."""
        if self.reads_bf16 and x.dtype == torch.bfloat16:
            assert x.shape[1:] == (self.inputs,) and len(x) >= self.taps
            return self._multiply(x.contiguous(), self.bias, 0)
        return self(x.to(self.dtype)).to(x.dtype)

    @abstractmethod
    def _multiply(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor: ...


class _BlasWeights(PrepackedWeights):
    def __init__(self, weight: Tensor, bias: Tensor | None, dtype: torch.dtype, stride: int) -> None:
        super().__init__(weight.shape, bias, dtype, stride)
        self.matrix = weight.mT.flatten(1).to(dtype, copy=True)

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        rows = x.unfold(0, self.taps, self.stride).mT.flatten(1)
        out = F.linear(rows.contiguous() if self.taps > self.stride else rows, self.matrix, bias)
        return gated(out, name) if (name := FUSED_ACTIVATIONS[activation]) else out


def prepack(weight: Tensor, bias: Tensor | None, form: WeightFormat, stride: int = 1) -> PrepackedWeights:
    """Packs a copy of a weight on the CPU, of shape [out, in] or [out, in, taps]."""
    weight = weight.detach().reshape(*weight.shape[:2], -1)
    return prepack_convolution(
        weight if isinstance(form, torch.dtype) else weight.float(), bias, form, stride
    )


@operation("cpu")
def prepack_convolution(
    weight: Tensor, bias: Tensor | None, form: WeightFormat, stride: int
) -> PrepackedWeights:
    return _BlasWeights(weight, bias, form if isinstance(form, torch.dtype) else torch.float32, stride)


@operation("cpu")
def quantize(weight: Tensor, sample: Tensor | None) -> QuantizedWeights | None:
    """Quantizes a weight of shape [out, in, taps], or returns None where int8 would be no faster."""
    return None


@operation("cpu")
def prepack_quantized(
    scales: Tensor, weights: QuantizedWeights, bias: Tensor | None, stride: int
) -> PrepackedWeights:
    return prepack(weights.dequantized(), bias, torch.float32, stride)


class SpectralConvolution:
    """Computes `convolve` by FFT, in fp32 on the CPU. Each utterance is cut into blocks of two kernels."""

    def __init__(self, weight: Tensor, groups: int, lookahead: int) -> None:
        kernel = weight.shape[2]
        self.size, self.kept, self.left = 2 * kernel, kernel + 1, kernel - 1 - lookahead
        spectra = torch.fft.rfft(weight.detach(), self.size).unflatten(0, (groups, -1))
        self.spectra = spectra.permute(3, 0, 2, 1).contiguous().conj_physical_()  # [bins, groups, in, out]

    def __call__(self, x: Tensor, layout: PackedLayout) -> Tensor:
        blocks = layout.strided(self.kept)
        times = blocks.host_rows(0 * blocks.starts, self.kept)[:, None] + np.arange(self.size) - self.left
        starts, lengths = (
            np.repeat(each, blocks.lengths)[:, None] for each in (layout.starts, layout.lengths)
        )
        rows = np.where((times >= 0) & (times < lengths), starts + times, len(x))
        windows = F.pad(x.float(), (0, 0, 0, 1))[torch.from_numpy(rows)]  # [blocks, size, channels]
        spectra = torch.fft.rfft(windows, dim=1).unflatten(2, (self.spectra.shape[1], -1))
        products = spectra.permute(1, 2, 0, 3).contiguous() @ self.spectra  # [bins, groups, blocks, out]
        out = torch.fft.irfft(products.permute(2, 0, 1, 3).flatten(2), self.size, dim=1)[:, : self.kept]
        return out.flatten(0, 1).index_select(0, layout.rows(blocks.starts * self.kept)).to(x.dtype)
