"""The CTC loss on packed frames, without PyTorch's blocking copies of the lengths.

State 2i of a transcript's lattice is the blank before token i, and state 2i + 1 is the token.
"""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray
from torch import Tensor

from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.triton.launch import Kernel, power_of_two

_MOST_STATES = 4096
_IMPOSSIBLE = tl.constexpr(-1e30)


def packed_ctc(
    log_probs: Tensor, layout: PackedLayout, tokens: NDArray[np.int64], lengths: list[int]
) -> Tensor | None:
    if log_probs.dtype != torch.float32 or 2 * max(lengths) >= _MOST_STATES:
        return None
    token_offsets = np.array([0, *accumulate(lengths)]) + 2 * (len(layout) + 1)
    table = np.concatenate([np.stack([layout.offsets.numpy(), token_offsets], 1).ravel(), tokens])
    states = max(power_of_two(2 * max(lengths) + 1), 128)
    return _Ctc.apply(log_probs.contiguous(), layout.on_device(table.astype(np.int32)), layout, states)


class _Ctc(torch.autograd.Function):
    """`table` has pairs of where each utterance's frames and tokens begin, and then the tokens."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, table: Tensor, layout: PackedLayout, states: int) -> Tensor:
        directions, (frames, classes) = 1 + ctx.needs_input_grad[0], log_probs.shape
        losses = log_probs.new_empty(len(layout))
        reach = log_probs.new_empty(frames, 2, states) if directions == 2 else None
        ctx.settings = {"CLASSES": classes, "STATES": states, "num_warps": max(states // 256, 4)}
        _sweep((len(layout), directions), log_probs, table, losses, reach, **ctx.settings)
        ctx.save_for_backward(log_probs, table, reach)
        ctx.grid = layout.longest(log_probs), len(layout)
        return losses

    @staticmethod
    def backward(ctx: Any, loss_grads: Tensor) -> tuple[Tensor | None, ...]:
        grad = torch.zeros_like(ctx.saved_tensors[0])
        _gradient(ctx.grid, *ctx.saved_tensors, loss_grads.contiguous(), grad, **ctx.settings)
        return grad, None, None, None


@triton.jit
def _utterance(table: tl.tensor, number: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first frame, the number of frames, the address of the tokens and the last state."""
    own = table + 2 * number
    first, tokens = tl.load(own), tl.load(own + 1)
    return first, tl.load(own + 2) - first, table + tokens, 2 * (tl.load(own + 3) - tokens)


@triton.jit
def _labels(tokens: tl.tensor, states: tl.tensor, last: tl.tensor, CLASSES: tl.constexpr) -> tl.tensor:
    return tl.load(tokens + states // 2, (states > 0) & (states < last) & (states % 2 == 1), CLASSES - 1)


@Kernel
def _sweep(
    log_probs: tl.tensor,
    table: tl.tensor,
    losses: tl.tensor,
    reach: tl.tensor,
    CLASSES: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    """Stores the log-probability of reaching each state before a frame's own emission, up to a shift.

    The second program of an utterance reverses both time and the transcript.
    """
    first, frames, tokens, last = _utterance(table, tl.program_id(0))
    is_reversed, steps = tl.program_id(1) == 1, tl.arange(0, STATES)
    states, step = tl.where(is_reversed, last - steps, steps), tl.where(is_reversed, -1, 1)
    labels = _labels(tokens, states, last, CLASSES)
    may_skip = (steps >= 2) & (labels != _labels(tokens, states - 2 * step, last, CLASSES))
    row = first + tl.where(is_reversed, frames - 1, 0)
    totals, shifts = tl.where(steps == 0, 0.0, _IMPOSSIBLE), tl.full([], 0.0, tl.float64)
    emitted = tl.load(log_probs + row * CLASSES + labels)
    for time in range(frames):
        following = tl.load(
            log_probs + (row + step) * CLASSES + labels, time + 1 < frames
        )  # hides the latency
        previous = tl.where(steps >= 1, tl.gather(totals, tl.maximum(steps - 1, 0), 0), _IMPOSSIBLE)
        skipped = tl.where(may_skip, tl.gather(totals, tl.maximum(steps - 2, 0), 0), _IMPOSSIBLE)
        peak = tl.maximum(totals, tl.maximum(previous, skipped))
        totals = peak + tl.log(tl.exp(totals - peak) + tl.exp(previous - peak) + tl.exp(skipped - peak))
        if reach is not None:
            tl.store(
                reach + (2 * row.to(tl.int64) + tl.program_id(1)) * STATES + states, totals, steps <= last
            )
        totals = tl.where(
            steps <= last, totals + tl.where(emitted < _IMPOSSIBLE, _IMPOSSIBLE, emitted), _IMPOSSIBLE
        )
        shift = tl.max(totals)  # keeps fp32 exact enough for long clips
        totals, shifts, emitted, row = totals - shift, shifts + shift.to(tl.float64), following, row + step
    ends = tl.where((steps == last) | (steps == last - 1), totals, _IMPOSSIBLE)
    best = tl.max(ends)
    loss = -(shifts + (best + tl.log(tl.sum(tl.exp(ends - best)))).to(tl.float64)).to(tl.float32)
    tl.store(losses + tl.program_id(0), tl.where(loss > _IMPOSSIBLE / -2, float("inf"), loss), ~is_reversed)


@Kernel
def _gradient(
    log_probs: tl.tensor,
    table: tl.tensor,
    reach: tl.tensor,
    loss_grads: tl.tensor,
    grad: tl.tensor,
    CLASSES: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    """A frame's gradient is minus the share of all paths that emit each class there."""
    first, frames, tokens, last = _utterance(table, tl.program_id(1))
    if tl.program_id(0) < frames:
        row, states = first + tl.program_id(0), tl.arange(0, STATES)
        labels, own = _labels(tokens, states, last, CLASSES), reach + 2 * row.to(tl.int64) * STATES + states
        paths = tl.load(own, states <= last, -float("inf")) + tl.load(own + STATES, states <= last, 0.0)
        paths += tl.load(log_probs + row * CLASSES + labels)
        shares = tl.exp(paths - tl.max(paths))
        shares *= -tl.load(loss_grads + tl.program_id(1)) / tl.sum(shares)
        tl.atomic_add(grad + row * CLASSES + labels, shares, labels < CLASSES - 1, sem="relaxed")
        tl.store(grad + row * CLASSES + CLASSES - 1, tl.sum(tl.where(labels == CLASSES - 1, shares, 0.0)))
