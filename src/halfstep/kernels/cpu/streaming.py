"""A cache-aware Conformer's layers as one call of the C kernel."""

from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels.cpu import native
from halfstep.kernels.cpu.tables import address, is_supported, matrix_fields
from halfstep.kernels.streaming import LayerWeights

_ROWS_AT_ONCE, _OVERRUN = 64, 64
"""The kernel reads whole vectors, and so up to `_OVERRUN` values past the end of a row."""


def fuse_conformer(
    like: Tensor, layers: Sequence[LayerWeights], heads: int, context: AttentionContext, eps: float
) -> Callable[[Tensor], Tensor] | None:
    if like.dtype != torch.float32 or not all(is_supported(each) for own in layers for each in own.matrices):
        return None
    return _Stream(layers, heads, context, float(eps))


class _Stream:
    def __init__(
        self, layers: Sequence[LayerWeights], heads: int, context: AttentionContext, eps: float
    ) -> None:
        assert context.left is not None
        self._left, self._chunk, self._eps = context.left, context.chunk, eps
        self._most, self._held = -(-_ROWS_AT_ONCE // context.chunk) * context.chunk, 0
        self._capacity = context.left + self._most
        # An odd number of cache lines keeps the rows in different cache sets.
        pitch = (-(-(self._capacity + context.chunk + _OVERRUN) // 16) | 1) * 16
        (taps, width), fields = layers[0].taps.shape, list[int]()
        self._cache = torch.zeros(len(layers), 2, heads, width // heads * pitch)
        self._history = torch.zeros(len(layers), taps - 2, width)
        self._weights: list[object] = [layers]  # which the table points into
        for layer in layers:
            positions = biases = None
            if layer.relative:
                table, biases = (
                    layer.relative.positions[: context.left + 2 * context.chunk - 1].T,
                    layer.relative.biases,
                )
                positions = F.pad(table, (0, pitch - table.shape[1])).contiguous()
            self._weights.append(positions)
            fields += map(address, (*layer.norms, positions, biases, layer.taps))
            fields += (field for matrix in layer.matrices for field in matrix_fields(matrix))
        self._table, self._sizes = torch.tensor(fields), (heads, width // heads, pitch)

    def __call__(self, x: Tensor) -> Tensor:
        x = x.clone(memory_format=torch.contiguous_format)
        for rows in x.split(self._most):
            if self._held + len(rows) > self._capacity:
                self._keep_left_context()
            tensors, kernel = (self._table, rows, self._cache, self._history), self._history.shape[1] + 1
            sizes = (len(self._cache), len(rows), *self._sizes, self._held, self._left, self._chunk, kernel)
            native.call("stream_conformer", *tensors, *sizes, self._eps)
            self._held += len(rows)
        return x

    def _keep_left_context(self) -> None:
        (_, size, pitch), first = self._sizes, self._held - self._left
        keys, values = (
            self._cache[:, 0].unflatten(2, (size, pitch)).mT,
            self._cache[:, 1].unflatten(2, (pitch, size)),
        )
        for each in (keys, values):
            each[:, :, : self._left] = each[:, :, first : self._held].clone()
        self._held = self._left
