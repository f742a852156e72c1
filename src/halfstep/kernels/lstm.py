"""The recurrence of an LSTM over whole sequences, for training."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.linear import linear, linear_gradients
from halfstep.kernels.prepacked import prepack, supports_prepacking


def by_step(layout: PackedLayout) -> tuple[Tensor, PackedLayout]:
    """Orders packed rows by step, and within a step from the longest sequence to the shortest.

    Returns the rows in that order, and a layout with the number of sequences at each step.
    """
    positions = layout.host_rows(0 * layout.starts)
    order = np.lexsort((-np.repeat(layout.lengths, layout.lengths), positions))
    return layout.on_device(order), PackedLayout(np.bincount(positions), layout.device)


def lstm(gates: Tensor, recurrent: Tensor, projection: Tensor | None, steps: PackedLayout) -> Tensor:
    """Returns the hidden states, given the inputs' part of the gates and the biases, in `by_step`'s order.

    The recurrence runs in at least fp32. Each weight's gradient is one matmul, in the dtype of `gates`.
    """
    return _Lstm.apply(gates, recurrent, projection, steps)


@operation("triton")
def lstm_cell(
    gates: Tensor, recurrent: Tensor | None, earlier: Tensor | None, cell: Tensor, out: Tensor
) -> Tensor:
    """Adds the `recurrent` part to the gates and activates them in place. Fills `cell`, and returns `out`."""
    remember, forget, candidate, output = (gates if recurrent is None else gates.add_(recurrent)).chunk(4, 1)
    torch.mul(remember.sigmoid_(), candidate.tanh_(), out=cell)
    cell.addcmul_(forget.sigmoid_(), torch.zeros_like(cell) if earlier is None else earlier)
    return torch.mul(output.sigmoid_(), cell.tanh(), out=out)


@operation("triton")
def lstm_cell_gradients(
    slopes: Tensor,
    out_grad: Tensor,
    cell_grad: Tensor,
    to_cell: Tensor,
    gates: Tensor,
    earlier_grad: Tensor | None,
) -> Tensor:
    """Turns the gates' [rows, 4, width] slopes into their gradients, and fills that of the earlier cell."""
    cell_grad = torch.addcmul(cell_grad, out_grad, to_cell)
    slopes[:, :3].mul_(cell_grad[:, None])
    slopes[:, 3].mul_(out_grad)
    if earlier_grad is not None:
        torch.mul(cell_grad, gates.chunk(4, 1)[1], out=earlier_grad)
    return slopes


def _multiplier(weight: Tensor) -> Callable[[Tensor], Tensor]:
    """A step has few rows, so packing the weight for each one would take longer than its matmul."""
    return (
        prepack(weight, None, weight.dtype) if supports_prepacking(weight) else partial(linear, weight=weight)
    )


def _rows(steps: PackedLayout) -> list[tuple[slice, slice | None]]:
    """Returns the rows of each step, and those of the same sequences one step earlier."""
    starts = steps.starts.tolist()
    return [
        (slice(start, start + size), None if earlier is None else slice(earlier, earlier + size))
        for start, earlier, size in zip(starts, [None, *starts], steps.lengths.tolist(), strict=False)
    ]


class _Lstm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, gates: Tensor, recurrent: Tensor, projection: Tensor | None, steps: PackedLayout
    ) -> Tensor:
        ctx.steps, ctx.dtype = steps, gates.dtype
        gates = gates.to(torch.promote_types(gates.dtype, torch.float32), copy=True)
        recur = _multiplier(recurrent.to(gates.dtype))
        project = None if projection is None else _multiplier(projection.to(gates.dtype))
        cells = gates.new_empty(len(gates), gates.shape[1] // 4)
        hidden = gates.new_empty(len(gates), recurrent.shape[1])
        for now, before in _rows(steps):
            added, earlier = (recur(hidden[before]), cells[before]) if before else (None, None)
            out = lstm_cell(
                gates[now],
                added,
                earlier,
                cells[now],
                torch.empty_like(cells[now]) if project else hidden[now],
            )
            if project:
                hidden[now] = project(out)
        ctx.save_for_backward(gates, cells, hidden, recurrent, projection)
        return hidden.to(ctx.dtype)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, cells, hidden, recurrent, projection = ctx.saved_tensors
        steps, first = ctx.steps, int(ctx.steps.lengths[0])
        earlier = steps.rows(np.append(0, steps.starts[:-1]))[first:]
        (remember, forget, candidate, output), squashed = gates.chunk(4, 1), cells.tanh()
        # Each gate's slope is computed for all steps at once. The loop multiplies it by what flows back.
        slopes = [
            candidate * remember * (1 - remember),
            torch.cat([torch.zeros_like(cells[:first]), cells[earlier]]) * forget * (1 - forget),
            remember * (1 - candidate * candidate),
            squashed * output * (1 - output),
        ]
        gate_grads, to_cell = torch.stack(slopes, 1), output * (1 - squashed * squashed)
        hidden_grads, cell_grads = grad.to(gates.dtype, copy=True), torch.zeros_like(cells)
        recur = _multiplier(recurrent.T.to(gates.dtype))
        project = None if projection is None else _multiplier(projection.T.to(gates.dtype))
        for now, before in reversed(_rows(steps)):
            out_grad = project(hidden_grads[now]) if project else hidden_grads[now]
            earlier_grad = cell_grads[before] if before else None
            lstm_cell_gradients(
                gate_grads[now], out_grad, cell_grads[now], to_cell[now], gates[now], earlier_grad
            )
            if before:
                hidden_grads[before].add_(recur(gate_grads[now].flatten(1)))

        def weight_grad(number: int, weight: Tensor, out_grads: Tensor, x: Tensor) -> Tensor | None:
            if not ctx.needs_input_grad[number]:
                return None
            return linear_gradients(out_grads.to(ctx.dtype), x.to(ctx.dtype), weight.to(ctx.dtype), False)[1]

        gate_grads = gate_grads.flatten(1).to(ctx.dtype)
        recurrent_grad = weight_grad(1, recurrent, gate_grads[first:], hidden[earlier])
        return gate_grads, recurrent_grad, weight_grad(2, projection, hidden_grads, output * squashed), None
