"""All of a transducer's joint and loss but the matmuls. kernels/transducer.py describes the cells."""

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.kernels.transducer import Joint, Lattice, TransducerOptions
from halfstep.kernels.triton.cross_entropy import row_lanes, row_log_sum_exp
from halfstep.kernels.triton.functions import activated, dropped, row_keys
from halfstep.kernels.triton.launch import Kernel, blocks, power_of_two

_CELLS, _COLUMNS, _TOKENS = tl.constexpr(8), tl.constexpr(128), tl.constexpr(64)


def joint_hidden(frames: Tensor, joint: Joint, rows: Tensor, tile: int) -> Tensor:
    _launch_joint(frames, joint, rows, hidden := frames.new_empty(len(rows), frames.shape[1]), None, None)
    return hidden


def add_hidden_gradients(
    frames: Tensor,
    joint: Joint,
    rows: Tensor,
    tile: int,
    grad: Tensor,
    frame_grad: Tensor,
    prediction_grad: Tensor,
) -> Tensor:
    _launch_joint(frames, joint, rows, grad.contiguous(), frame_grad, prediction_grad)
    return frame_grad


def _launch_joint(frames: Tensor, joint: Joint, rows: Tensor, *outputs: Tensor | None) -> None:
    grid = blocks(len(rows), _CELLS.value), blocks(frames.shape[1], _COLUMNS.value)
    settings = joint.seed, len(rows), frames.shape[1], joint.activation, float(joint.rate)
    _joint(grid, frames, joint.predictions, rows.contiguous(), *outputs, *settings)


def _row_settings(logits: Tensor, durations: int) -> dict[str, int]:
    assert logits.is_contiguous()
    width = logits.shape[1]
    return {
        "WIDTH": width,
        "DURATIONS": durations,
        "JUMPS": power_of_two(max(durations, 1)),
        "LANES": row_lanes(width),
    }


def cell_scores(logits: Tensor, labels: Tensor, durations: int) -> Tensor:
    scores = logits.new_empty(len(logits), 2 + durations, dtype=torch.float32)
    _scores((len(logits),), logits, labels, scores, **_row_settings(logits, durations))
    return scores


def to_logit_gradients(
    logits: Tensor, labels: Tensor, occupancy: Tensor, scales: Tensor, options: TransducerOptions
) -> Tensor:
    settings = float(options.fastemit), float(options.clamp or 3e38)
    sizes = _row_settings(logits, len(options.durations))
    _logit_gradients((len(logits),), logits, labels, occupancy, scales, *settings, **sizes)
    return logits.sum(0, dtype=torch.float32)


def sum_paths(
    scores: Tensor, lattice: Lattice, durations: tuple[int, ...], with_occupancy: bool
) -> tuple[Tensor, Tensor | None]:
    utterances, on_device = len(lattice.frames), lattice.frames.on_device
    sizes = np.stack([lattice.cells.starts, lattice.frames.lengths, lattice.predictions.lengths], 1)
    moves = [frames for duration in durations for frames in (duration, duration)] or [1, 0]
    tables = on_device(sizes.astype(np.int32)), on_device(np.array(moves, np.int32))
    totals, losses = scores.new_empty(len(scores), 2, dtype=torch.float64), scores.new_empty(utterances)
    settings = len(durations), power_of_two(len(moves))
    _sweep((utterances, 1 + with_occupancy), scores, *tables, totals, losses, *settings, num_stages=1)
    if not with_occupancy:
        return losses, None
    occupancy, grid = (
        torch.empty_like(scores),
        (blocks(int(lattice.cells.lengths.max()), _TOKENS.value), utterances),
    )
    _occupancy(grid, scores, *tables, totals, occupancy, *settings)
    return losses, occupancy


@Kernel
def _joint(
    frames: tl.tensor,
    predictions: tl.tensor,
    rows: tl.tensor,
    hidden: tl.tensor,
    frame_grad: tl.tensor,
    prediction_grad: tl.tensor,
    seed: tl.tensor,
    count: tl.int32,
    WIDTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    RATE: tl.constexpr,
) -> None:
    """Without the two gradients this writes `hidden`. With them, it reads the gradient of `hidden`."""
    cells = (tl.program_id(0) * _CELLS + tl.arange(0, _CELLS))[:, None]
    columns = (tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS))[None, :]
    exists = (cells < count) & (columns < WIDTH)
    frame, prediction = (
        tl.load(rows + 2 * cells, cells < count, 0),
        tl.load(rows + 2 * cells + 1, cells < count, 0),
    )
    x = tl.load(frames + frame * WIDTH + columns, exists, 0.0).to(tl.float32)
    y, slope = activated(
        x + tl.load(predictions + prediction * WIDTH + columns, exists, 0.0).to(tl.float32), ACTIVATION
    )
    if frame_grad is not None:
        y = slope * tl.load(hidden + cells * WIDTH + columns, exists, 0.0).to(tl.float32)
    if RATE > 0:
        y = dropped(y, row_keys(seed, frame << 32 | prediction), columns, RATE)
    if frame_grad is None:
        tl.store(hidden + cells * WIDTH + columns, y, exists)
    else:
        tl.atomic_add(prediction_grad + prediction * WIDTH + columns, y, exists, sem="relaxed")
        # Most of the cells share the first one's frame, and so one atomic addition.
        first = tl.load(rows + 2 * _CELLS * tl.program_id(0))
        shared = tl.sum(tl.where(frame == first, y, 0.0), 0, keep_dims=True)
        tl.atomic_add(frame_grad + first * WIDTH + columns, shared, columns < WIDTH, sem="relaxed")
        tl.atomic_add(frame_grad + frame * WIDTH + columns, y, exists & (frame != first), sem="relaxed")


@triton.jit
def _log_softmax(row: tl.tensor, COUNT: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    x = tl.where(lanes < COUNT, tl.load(row + lanes, lanes < COUNT).to(tl.float32), -float("inf"))
    x -= tl.max(x)
    return x - tl.log(tl.sum(tl.exp(x)))


@Kernel
def _scores(
    logits: tl.tensor,
    labels: tl.tensor,
    scores: tl.tensor,
    WIDTH: tl.constexpr,
    DURATIONS: tl.constexpr,
    JUMPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    CLASSES: tl.constexpr = WIDTH - DURATIONS
    cell = tl.program_id(0)
    row, own = logits + cell * WIDTH, scores + cell * (2 + DURATIONS)
    total = row_log_sum_exp(row, WIDTH, CLASSES, LANES)
    tl.store(own, tl.load(row + CLASSES - 1).to(tl.float32) - total)
    tl.store(own + 1, tl.load(row + tl.load(labels + cell)).to(tl.float32) - total)
    if DURATIONS > 0:
        jumps = tl.arange(0, JUMPS)
        tl.store(own + 2 + jumps, _log_softmax(row + CLASSES, DURATIONS, JUMPS), jumps < DURATIONS)


@Kernel
def _logit_gradients(
    logits: tl.tensor,
    labels: tl.tensor,
    occupancy: tl.tensor,
    scales: tl.tensor,
    fastemit: tl.float32,
    clamp: tl.float32,
    WIDTH: tl.constexpr,
    DURATIONS: tl.constexpr,
    JUMPS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    CLASSES: tl.constexpr = WIDTH - DURATIONS
    cell = tl.program_id(0)
    row, own = logits + cell * WIDTH, occupancy + cell * (2 + DURATIONS)
    total, scale, token = (
        row_log_sum_exp(row, WIDTH, CLASSES, LANES),
        tl.load(scales + cell),
        tl.load(labels + cell),
    )
    blank, emitted = tl.load(own), tl.load(own + 1)
    label = emitted * (1 + fastemit)
    for start in range(0, CLASSES, LANES):
        columns = start + tl.arange(0, LANES)
        grad = tl.exp(tl.load(row + columns, columns < CLASSES).to(tl.float32) - total) * (blank + label)
        grad -= tl.where(columns == token, label, 0.0) + tl.where(columns == CLASSES - 1, blank, 0.0)
        grad = tl.where(grad > clamp, clamp, tl.where(grad < -clamp, -clamp, grad))
        tl.debug_barrier()  # in a short row, several threads read the value that one overwrites
        tl.store(row + columns, grad * scale, columns < CLASSES)
    if DURATIONS > 0:
        jumps = tl.arange(0, JUMPS)
        shares = tl.exp(_log_softmax(row + CLASSES, DURATIONS, JUMPS)) * (blank + emitted)
        shares -= tl.load(own + 2 + jumps, jumps < DURATIONS)
        tl.debug_barrier()
        tl.store(row + CLASSES + jumps, shares * scale, jumps < DURATIONS)


@triton.jit
def _arcs(
    moves: tl.tensor, DURATIONS: tl.constexpr, ARCS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Arc 2d + e of a cell has duration d and emits e tokens. Returns their frames, tokens and validity."""
    arcs = tl.arange(0, ARCS)[None, :]
    is_arc = arcs < (2 * DURATIONS if DURATIONS > 0 else 2)
    moved = tl.load(moves + arcs, is_arc, 0)
    return moved, arcs % 2, is_arc & (moved + arcs % 2 > 0)


@triton.jit
def _arc_scores(
    scores: tl.tensor, cells: tl.tensor, exists: tl.tensor, DURATIONS: tl.constexpr, ARCS: tl.constexpr
) -> tl.tensor:
    arcs, own = tl.arange(0, ARCS)[None, :], scores + cells * (2 + DURATIONS)
    score = tl.load(own + arcs % 2, exists, -float("inf")).to(tl.float64)
    if DURATIONS > 0:
        score += tl.load(own + 2 + arcs // 2, exists, 0.0).to(tl.float64)
    return score


@triton.jit
def _log_sum(terms: tl.tensor) -> tl.tensor:
    """Only the differences between terms are rounded to fp32, whose functions are many times as fast."""
    peak = tl.max(terms, 1, keep_dims=True)
    peak = tl.where(peak == -float("inf"), 0.0, peak)
    return peak + tl.log(tl.sum(tl.exp((terms - peak).to(tl.float32)), 1, keep_dims=True)).to(tl.float64)


@triton.jit
def _paths_into(
    time: tl.tensor,
    tokens: tl.tensor,
    is_node: tl.tensor,
    lattice: tl.tuple,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
) -> tl.tensor:
    """Returns the log-probability of all paths from the start into these nodes, by their last arc."""
    scores, moves, totals, first, frames, width = lattice
    moved, emits, is_arc = _arcs(moves, DURATIONS, ARCS)
    exists = is_node & is_arc & (moved <= time) & (emits <= tokens) & ((time < frames) | (emits == 0))
    cells = first + (time - moved) * width + tokens - emits
    before = tl.load(totals + 2 * cells, exists, 0.0, volatile=True)
    return before + _arc_scores(scores, cells, exists, DURATIONS, ARCS)


@triton.jit
def _paths_from(
    time: tl.tensor,
    tokens: tl.tensor,
    is_node: tl.tensor,
    lattice: tl.tuple,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
) -> tl.tensor:
    """Returns the log-probability of all paths from these cells to the end, by their first arc."""
    scores, moves, totals, first, frames, width = lattice
    moved, emits, is_arc = _arcs(moves, DURATIONS, ARCS)
    is_inside = is_node & is_arc & (time + moved < frames) & (tokens + emits < width)
    is_last = is_node & is_arc & (time + moved == frames) & (tokens == width - 1) & (emits == 0)
    cells = first + time * width + tokens
    after = tl.load(totals + 2 * (cells + moved * width + emits) + 1, is_inside, 0.0, volatile=True)
    return after + _arc_scores(scores, cells, is_inside | is_last, DURATIONS, ARCS)


@Kernel
def _sweep(
    scores: tl.tensor,
    sizes: tl.tensor,
    moves: tl.tensor,
    totals: tl.tensor,
    losses: tl.tensor,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
) -> None:
    """Fills `totals` with each cell's forward or backward variable, one anti-diagonal after another."""
    own = sizes + 3 * tl.program_id(0)
    first, frames, width = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    lattice, is_forward = (scores, moves, totals, first, frames, width), tl.program_id(1) == 0
    for step in range(frames + width - 1):
        diagonal = tl.where(is_forward, step, frames + width - 2 - step)
        for start in range(tl.maximum(diagonal - frames + 1, 0), tl.minimum(diagonal + 1, width), _TOKENS):
            tokens = (start + tl.arange(0, _TOKENS))[:, None]
            time, is_cell = diagonal - tokens, (tokens <= diagonal) & (tokens < width)
            if is_forward:
                total = tl.where(
                    step == 0, 0.0, _log_sum(_paths_into(time, tokens, is_cell, lattice, DURATIONS, ARCS))
                )
            else:
                total = _log_sum(_paths_from(time, tokens, is_cell, lattice, DURATIONS, ARCS))
            tl.store(totals + 2 * (first + time * width + tokens) + tl.program_id(1), total, is_cell)
        tl.debug_barrier()
    if is_forward:
        zero = tl.zeros([1, 1], tl.int32)
        likelihood = _log_sum(
            _paths_into(zero + frames, zero + width - 1, zero == 0, lattice, DURATIONS, ARCS)
        )
        tl.store(losses + tl.program_id(0) + zero, -likelihood.to(tl.float32))


@Kernel
def _occupancy(
    scores: tl.tensor,
    sizes: tl.tensor,
    moves: tl.tensor,
    totals: tl.tensor,
    occupancy: tl.tensor,
    DURATIONS: tl.constexpr,
    ARCS: tl.constexpr,
) -> None:
    own = sizes + 3 * tl.program_id(1)
    first, frames, width = tl.load(own), tl.load(own + 1), tl.load(own + 2)
    cells = tl.program_id(0) * _TOKENS + tl.arange(0, _TOKENS)[:, None]
    is_cell, lattice = cells < frames * width, (scores, moves, totals, first, frames, width)
    likelihood = tl.load(totals + 2 * first + 1)
    paths = _paths_from(cells // width, cells % width, is_cell, lattice, DURATIONS, ARCS)
    paths += tl.load(totals + 2 * (first + cells), is_cell, 0.0) - tl.where(
        likelihood == -float("inf"), 0.0, likelihood
    )
    shares = tl.reshape(tl.exp(paths.to(tl.float32)), [_TOKENS, ARCS // 2, 2])
    occupancy += (first + cells) * (2 + DURATIONS)
    tl.store(occupancy + tl.arange(0, 2)[None, :], tl.sum(shares, 1), is_cell)
    if DURATIONS > 0:
        jumps = tl.arange(0, ARCS // 2)[None, :]
        tl.store(occupancy + 2 + jumps, tl.sum(shares, 2), is_cell & (jumps < DURATIONS))
