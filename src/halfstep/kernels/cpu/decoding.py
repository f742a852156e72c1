"""A decoder's step as one call of the C kernel, which gets the weights as tables of addresses and sizes."""

import torch
from torch import Tensor

from halfstep.kernels.cpu import native
from halfstep.kernels.cpu.prepacked import _Fp32Weights
from halfstep.kernels.cpu.tables import address, is_supported, matrix_fields
from halfstep.kernels.decoding import DecoderWeights, FusedDecoder
from halfstep.kernels.gating import FUNCTIONS
from halfstep.kernels.prepacked import PrepackedWeights, WeightFormat, has_fast_int8


def prepack_for_decoding(weight: Tensor, bias: Tensor | None, form: WeightFormat) -> PrepackedWeights | None:
    return _Fp32Weights(weight, bias, 1) if form == torch.float32 and has_fast_int8() else None


def fuse_decoder(embedding: Tensor, weights: DecoderWeights) -> FusedDecoder | None:
    matrices = [each for block in weights.blocks for each in block.matrices if each]
    if not all(map(is_supported, (*matrices, weights.head))):
        return None
    fields = [address(weights.final_gain), address(weights.final_bias), *matrix_fields(weights.head)]
    for block in weights.blocks:
        fields += map(address, block.vectors)
        fields += (field for matrix in block.matrices for field in matrix_fields(matrix))
    table, activation = torch.tensor(fields), list(FUNCTIONS).index(weights.activation)

    def step(tokens: list[int], positions: list[int], rope: Tensor, cache: Tensor) -> Tensor:
        layers, _, rows, groups, capacity, size = cache.shape
        assert rows == len(tokens) == len(positions) and max(positions) < capacity == rope.shape[1]
        logits = torch.empty(rows, weights.head.outputs, dtype=torch.float32)
        inputs = (torch.tensor([tokens, positions]), embedding, weights.positions, embedding.dtype)
        sizes = (rows, layers, weights.heads, groups, size, rope.shape[2], capacity, weights.window)
        native.call("decode", table, *inputs, rope, cache, logits, *sizes, activation, float(weights.eps))
        return logits[:, : weights.vocabulary]

    return step
