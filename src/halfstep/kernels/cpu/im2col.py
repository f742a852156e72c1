"""Dense convolutions as matmuls on im2col matrices, which are built one cache-sized chunk at a time.

oneDNN's own weight gradient can be ten times slower than this, as it is for Conformer's subsampling on AVX2.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from halfstep.kernels.convolution import ConvAxis
from halfstep.kernels.cpu import native
from halfstep.kernels.linear import linear, linear_gradients

_CHUNK_VALUES = 1 << 20
_MIN_CHUNK_ROWS = 1024
"""Each chunk reads the whole weight, and writes a gradient of that size."""


class _Chunks:
    """Cuts a convolution's output along time, and runs im2col and col2im for each chunk."""

    def __init__(self, x: Tensor, weight: Tensor, time: ConvAxis, band: ConvAxis) -> None:
        assert weight.shape[1:] == (x.shape[2], time.kernel, band.kernel)
        sized = zip(x.shape, (time, band), strict=False)
        self.axes = torch.tensor([[size, a.kernel, a.stride, a.dilation, a.before] for size, a in sized])
        self.time = time
        self.times, self.bands = time.outputs(x.shape[0]), band.outputs(x.shape[1])
        self.matrix = weight.permute(0, 2, 3, 1).flatten(1).to(x.dtype)
        self.size = -(-max(_CHUNK_VALUES // max(self.matrix.shape), _MIN_CHUNK_ROWS) // self.bands)

    def __iter__(self) -> Iterator[slice]:
        count = -(-self.times // self.size)
        return itertools.starmap(slice, itertools.pairwise(self.times * n // count for n in range(count + 1)))

    def columns(self, x: Tensor, chunk: slice) -> Tensor:
        columns = x.new_empty((chunk.stop - chunk.start) * self.bands, self.matrix.shape[1])
        _im2col(x, columns, self.axes, chunk.start, self.bands, False)
        return columns

    def _reach(self, outputs: int) -> int:
        """Returns how many input frames the first `outputs` outputs read."""
        time = self.time
        return max((outputs - 1) * time.stride + (time.kernel - 1) * time.dilation + 1 - time.before, 0)

    def add_back(self, x_grad: Tensor, column_grads: Tensor, chunk: slice) -> None:
        """Adds a chunk to `x_grad`. Chunks must come in order: each zeroes what it is the first to reach."""
        begin, end = self._reach(chunk.start), self._reach(chunk.stop)
        x_grad[begin if chunk.start else 0 : end if chunk.stop < self.times else None].zero_()
        _im2col(x_grad, column_grads, self.axes, chunk.start, self.bands, True)


@native.operator("x", "columns", flops=native.no_flops)
def _im2col(x: Tensor, columns: Tensor, axes: Tensor, first_time: int, bands: int, backward: bool) -> None:
    sizes = (first_time, columns.shape[0] // bands, bands, x.shape[2])
    native.call("patches", x, columns, axes, *sizes, backward, x.dtype)


class Im2col(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        time: ConvAxis,
        band: ConvAxis,
        gaps: Tensor | None,
        dtype: torch.dtype,
        with_relu: bool,
    ) -> Tensor:
        x = x.contiguous()
        chunks = ctx.chunks = _Chunks(x, weight, time, band)
        out = x.new_empty(chunks.times, chunks.bands, len(weight), dtype=dtype)
        for chunk in chunks:
            result, target = linear(chunks.columns(x, chunk), chunks.matrix, bias), out[chunk].flatten(0, 1)
            if with_relu:
                torch.clamp_min(result.to(dtype), 0, out=target)
            else:
                target.copy_(result)
        if gaps is not None:
            out.index_fill_(0, gaps, 0)
        ctx.save_for_backward(x, weight, out if with_relu else None)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, relu_out), chunks = ctx.saved_tensors, ctx.chunks
        x_grad = torch.empty_like(x) if ctx.needs_input_grad[0] else None
        matrix_grad = None
        bias_grad = weight.new_zeros(len(weight)) if ctx.needs_input_grad[2] else None
        for chunk in chunks:
            own = grad[chunk]
            if relu_out is not None:
                own = torch.ops.aten.threshold_backward(own, relu_out[chunk], 0)
            own = own.flatten(0, 1).to(x.dtype)
            column_grads, own_matrix_grad = linear_gradients(
                own, chunks.columns(x, chunk), chunks.matrix, x_grad is not None
            )
            matrix_grad = (
                own_matrix_grad.to(weight.dtype) if matrix_grad is None else matrix_grad.add_(own_matrix_grad)
            )
            if bias_grad is not None:
                bias_grad += own.sum(0)
            if x_grad is not None and column_grads is not None:
                chunks.add_back(x_grad, column_grads, chunk)
        assert matrix_grad is not None
        weight_grad = matrix_grad.view(len(weight), *weight.shape[2:], -1).permute(0, 3, 1, 2)
        return x_grad, weight_grad, bias_grad, None, None, None, None, None
