"""Describes weights to the kernels that run all of a model's layers in one call."""

import torch
from torch import Tensor

from halfstep.kernels.cpu.prepacked import _Bf16Weights, _Fp32Weights, _Int8Weights

_FORMATS = (_Fp32Weights, _Bf16Weights, _Int8Weights)
"""They are in the order of the enum in layers.h."""


def is_supported(weights: object) -> bool:
    return isinstance(weights, _FORMATS) and weights.suits(torch.empty(0, dtype=torch.float32))


def address(tensor: Tensor | None) -> int:
    assert tensor is None or tensor.is_contiguous()
    return 0 if tensor is None else tensor.data_ptr()


def matrix_fields(weights: object) -> list[int]:
    """Returns the fields of a `Matrix` in layers.h."""
    if weights is None:
        return [0] * 9
    assert isinstance(weights, _FORMATS)
    own = vars(weights)
    bias = own.get("offset") if weights.bias is None else weights.bias
    addresses = map(address, (own["panels"], bias, own.get("centres"), own.get("gains")))
    sizes = (weights.inputs, weights.outputs, own.get("has_dot", 0), own.get("block", 0))
    return [_FORMATS.index(type(weights)), *addresses, *sizes]
