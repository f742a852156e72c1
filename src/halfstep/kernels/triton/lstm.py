"""An LSTM's step, apart from its matmul, as one kernel in each pass."""

import triton.language as tl
from torch import Tensor

from halfstep.kernels.triton.functions import activated
from halfstep.kernels.triton.launch import Kernel, blocks

_COLUMNS = tl.constexpr(128)


def lstm_cell(
    gates: Tensor, recurrent: Tensor | None, earlier: Tensor | None, cell: Tensor, out: Tensor
) -> Tensor:
    _forward(
        (len(out), blocks(out.shape[1], _COLUMNS.value)), gates, recurrent, earlier, cell, out, out.shape[1]
    )
    return out


def lstm_cell_gradients(
    slopes: Tensor,
    out_grad: Tensor,
    cell_grad: Tensor,
    to_cell: Tensor,
    gates: Tensor,
    earlier_grad: Tensor | None,
) -> Tensor:
    (rows, width), inputs = cell_grad.shape, (out_grad.contiguous(), cell_grad, to_cell, gates)
    _backward((rows, blocks(width, _COLUMNS.value)), slopes, *inputs, earlier_grad, width)
    return slopes


@Kernel
def _forward(
    gates: tl.tensor,
    recurrent: tl.tensor,
    earlier: tl.tensor,
    cell: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns, values = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS), ()
    at, exists = tl.program_id(0) * WIDTH + columns, columns < WIDTH
    for gate in tl.static_range(4):
        own = (4 * tl.program_id(0) + gate) * WIDTH + columns
        x = tl.load(gates + own, exists)
        if recurrent is not None:
            x += tl.load(recurrent + own, exists)
        x = activated(x, "tanh" if gate == 2 else "sigmoid")[0]
        tl.store(gates + own, x, exists)
        values += (x,)
    state = values[0] * values[2]
    if earlier is not None:
        state += values[1] * tl.load(earlier + at, exists)
    tl.store(cell + at, state, exists)
    tl.store(out + at, values[3] * activated(state, "tanh")[0], exists)


@Kernel
def _backward(
    slopes: tl.tensor,
    out_grad: tl.tensor,
    cell_grad: tl.tensor,
    to_cell: tl.tensor,
    gates: tl.tensor,
    earlier_grad: tl.tensor,
    WIDTH: tl.constexpr,
) -> None:
    columns = tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
    at, first, exists = (
        tl.program_id(0) * WIDTH + columns,
        4 * tl.program_id(0) * WIDTH + columns,
        columns < WIDTH,
    )
    outer = tl.load(out_grad + at, exists)
    inner = tl.load(cell_grad + at, exists) + outer * tl.load(to_cell + at, exists)
    for gate in tl.static_range(4):
        own = slopes + first + gate * WIDTH
        tl.store(own, tl.load(own, exists) * (outer if gate == 3 else inner), exists)
    if earlier_grad is not None:
        tl.store(earlier_grad + at, inner * tl.load(gates + first + WIDTH, exists), exists)
