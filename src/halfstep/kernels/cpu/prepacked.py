"""Prepacked weights for the C kernels: fp32 panels, a Winograd convolution, bf16 and int8."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import backend
from halfstep.kernels.cpu import machine, native
from halfstep.kernels.prepacked import (
    Bf16,
    Int8,
    PrepackedWeights,
    QuantizedWeights,
    WeightFormat,
    int8_block,
    prepack,
)

_PADDED = 64
"""Sizes are padded to a multiple of this, which every build's panel of outputs divides."""
_NARROWEST_INT8 = 64
"""Smaller matrices gain less than rounding their inputs costs."""


def prepack_convolution(
    weight: Tensor, bias: Tensor | None, form: WeightFormat, stride: int
) -> PrepackedWeights | None:
    if isinstance(form, Bf16):
        return _Bf16Weights(weight, bias, stride)
    if isinstance(form, Int8):
        quantized = quantize(weight, form.sample)
        return _Int8Weights(quantized, bias, stride) if quantized else _Fp32Weights(weight, bias, stride)
    if form != torch.float32:
        return None
    if (weight.shape[2], stride) == (3, 2):
        return _WinogradWeights(weight.float(), bias, stride)
    # Even a fast BLAS packs the weight again at every call, and cannot fuse the activation.
    if machine.has_slow_blas() or backend.in_use() != "portable":
        return _Fp32Weights(weight.float(), bias, stride)
    return None


def quantize(weight: Tensor, sample: Tensor | None) -> QuantizedWeights | None:
    """Rounding errors grow with the norms of both factors, which a few channels can dominate.

    So a channel's magnitude is shared evenly between the input and the weight, as in SmoothQuant, and its
    constant part is multiplied beforehand.
    """
    outputs, inputs, taps = weight.shape
    if min(outputs, inputs) < _NARROWEST_INT8:
        return None
    centres, gains, weight = torch.zeros(inputs), torch.ones(inputs), weight.mT
    if sample is not None and sample.isfinite().all():
        variances, means = torch.var_mean(sample, 0, correction=0)
        if (
            taps == 1
        ):  # the channels of wav2vec 2.0's extractor follow the loudness, and have no constant part
            centres = means * (means.square() > variances)
        weights = weight[:: max(1, outputs // 256)].square().mean((0, 1))
        gains = (_floored(weights, 0.01) / _floored(variances + (means - centres).square(), 0.1)) ** 0.25
    block, scaled = int8_block(inputs), weight / gains
    scaled = (F.pad(scaled, (0, spare)) if (spare := -inputs % block) else scaled).contiguous()
    values = torch.empty(outputs, taps, _padded(inputs) // block, block, dtype=torch.int8)
    scales = torch.empty(values.shape[:3])
    native.call("quantize_int8", scaled, values, scales, outputs, values[0].numel(), block)
    offset = (weight @ centres).sum(1) if centres.any() else torch.zeros(outputs)
    return QuantizedWeights(values, scales, centres, gains, offset)


def prepack_quantized(
    scales: Tensor, weights: QuantizedWeights, bias: Tensor | None, stride: int
) -> PrepackedWeights:
    return _Int8Weights(weights, bias, stride)


class _Fp32Weights(PrepackedWeights):
    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int) -> None:
        super().__init__(weight.shape, bias, torch.float32, stride)
        self.panels = weight.new_empty(_padded(self.outputs), self.taps * self.inputs)
        # Taps come first, so that an output's inputs are consecutive in memory.
        native.call(
            "arrange_panels", weight.mT.contiguous(), self.panels, self.taps * self.inputs, self.outputs
        )

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        return _fp32_matmul(x, self.panels, bias, [self.outputs, self.taps, self.stride, activation])


class _Bf16Weights(PrepackedWeights):
    reads_bf16 = True

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int) -> None:
        super().__init__(weight.shape, bias, torch.float32, stride)
        self.has_dot = self._build == "avx512" and machine.has_bf16_dot()
        self.panels = torch.empty(
            _padded(self.outputs), self.taps, _padded(self.inputs), dtype=torch.bfloat16
        )
        native.call("prepack_bf16", weight.mT.contiguous(), self.panels, self.inputs, self.outputs, self.taps)

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        return _bf16_matmul(
            x, self.panels, bias, [self.outputs, self.taps, self.stride, activation, self.has_dot]
        )


class _Int8Weights(PrepackedWeights):
    reads_bf16 = True

    def __init__(self, weights: QuantizedWeights, bias: Tensor | None, stride: int) -> None:
        outputs, taps, _, block = weights.values.shape
        super().__init__((outputs, len(weights.gains), taps), bias, torch.float32, stride)
        self.centres, self.gains, self.offset = (each.clone() for each in weights[2:])
        self.bias = None if self.bias is None else self.bias + self.offset
        self.has_dot = self._build != "avx2" and (self._build != "avx512" or machine.has_vnni())
        self.block, width = block if self.has_dot else _PADDED, weights.values[0].numel()
        self.panels = torch.empty(
            _padded(outputs), width // self.block, self.block // 4 + 2, dtype=torch.int32
        )
        sizes = (outputs, width, block, self.block, self.has_dot)
        native.call("prepack_int8", weights.values, weights.scales, self.panels, *sizes)

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        settings = [self.outputs, self.taps, self.stride, activation, self.has_dot, self.block]
        return _int8_matmul(
            x, self.panels, self.offset if bias is None else bias, settings, self.centres, self.gains
        )


def _powers(count: int) -> Tensor:
    """Returns the matrix that evaluates a polynomial of `count` terms at 0, 1, -1, 1/2 and infinity."""
    points = torch.tensor([0, 1, -1, 0.5], dtype=torch.float64)
    return torch.cat([torch.vander(points, count, increasing=True), torch.eye(count)[-1:]])


class _WinogradWeights(PrepackedWeights):
    """Convolves three taps at a stride of two, with a quarter fewer multiplications.

    The outer taps see only even rows, where four outputs take five matmuls instead of eight: F(4, 2).
    """

    def __init__(self, weight: Tensor, bias: Tensor | None, stride: int) -> None:
        super().__init__(weight.shape, bias, torch.float32, stride)
        weight = weight.mT
        self.middle = prepack(weight[:, 1], None, self.dtype, stride=2)
        mixed = torch.einsum("pt,oti->poi", _powers(2).float(), weight[:, ::2])
        self.outer = [prepack(each, None, self.dtype) for each in mixed]
        self.before, self.after = (each.T.float().contiguous() for each in (_powers(5).inverse(), _powers(4)))

    def _multiply(self, x: Tensor, bias: Tensor | None, activation: int) -> Tensor:
        out = self.middle._multiply(x[1:-1], bias, 0)
        groups = -(-len(out) // 4)
        mixed = x.new_empty(5 * groups, self.inputs)
        _mix_rows(x, self.before, mixed, [8, 2], [1, groups], groups, False, 0)
        results = torch.cat([part(rows) for part, rows in zip(self.outer, mixed.split(groups), strict=True)])
        _mix_rows(results, self.after, out, [1, groups], [4, 1], groups, True, activation)
        return out


def _floored(powers: Tensor, share: float) -> Tensor:
    """Divides by the mean and adds `share`, as a channel that is zero in the sample need not stay so."""
    return powers / powers.mean().clamp_min(1e-30) + share


def _padded(size: int) -> int:
    return size + -size % _PADDED


def _output_for(x: Tensor, settings: list[int]) -> Tensor:
    """`settings` begin with the outputs, the taps, the stride and the activation."""
    outputs, taps, stride = settings[:3]
    return x.new_empty((x.shape[0] - taps) // stride + 1, outputs)


def _flops(x: Tensor, panels: Tensor, bias: Tensor | None, settings: list[int], *_: Tensor) -> int:
    return 2 * _output_for(x, settings).numel() * settings[1] * x.shape[1]


@native.operator(flops=_flops)
def _fp32_matmul(x: Tensor, panels: Tensor, bias: Tensor | None, settings: list[int]) -> Tensor:
    out, inputs, (_, taps, stride, activation) = _output_for(x, settings), x.shape[1], settings
    native.call("panel_product", x, panels, bias, out, *out.shape, taps * inputs, stride * inputs, activation)
    return out


@native.operator(flops=_flops)
def _bf16_matmul(x: Tensor, panels: Tensor, bias: Tensor | None, settings: list[int]) -> Tensor:
    out = _output_for(x, settings)
    native.call("bf16_matmul", x, panels, bias, out, out.shape[0], x.shape[1], *settings, x.dtype)
    return out


@native.operator(flops=_flops)
def _int8_matmul(
    x: Tensor, panels: Tensor, bias: Tensor, settings: list[int], centres: Tensor, gains: Tensor
) -> Tensor:
    out = _output_for(x, settings)
    sizes = (out.shape[0], x.shape[1], *settings)
    native.call("int8_matmul", x, panels, bias, out, *sizes, centres, gains, x.dtype)
    return out


@native.operator("out", flops=native.no_flops)
def _mix_rows(
    x: Tensor,
    matrix: Tensor,
    out: Tensor,
    x_steps: list[int],
    out_steps: list[int],
    groups: int,
    add: bool,
    activation: int,
) -> None:
    """The steps are the rows from one group to the next, and from one of a group's rows to the next."""
    sizes = (x.shape[0], *x_steps, out.shape[0], *out_steps, groups, matrix.shape[0], x.shape[1])
    native.call("mix_rows", x, matrix, out, *sizes, add, activation)
