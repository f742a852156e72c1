"""The joint network of a transducer, fused with the RNN-T or TDT loss.

An utterance's lattice has a cell for each frame and each number of tokens emitted so far, and every cell has
a row of logits. Those are computed in tiles and dropped. The forward pass keeps a few scores of each cell,
and the backward pass computes the logits again.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.dropout import draw_seed
from halfstep.kernels.flops import recomputing
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.linear import linear, linear_gradients

_TILE_LOGITS = 2**24
_MAX_TILE_CELLS = 2**15


@dataclass(frozen=True)
class TransducerOptions:
    activation: str = "relu"
    dropout: float = 0.0
    durations: tuple[int, ...] = ()
    """A TDT's durations, whose logits follow the blank's."""
    sigma: float = 0.0
    """It is subtracted from the log-probability of every token and blank."""
    fastemit: float = 0.0
    """The gradient of the tokens' log-probabilities, and the loss, are multiplied by one plus this."""
    clamp: float | None = None
    """The limit of an utterance's gradient on the logits of tokens and blank."""


@dataclass
class SkippedCells:
    """Receives the number of cells that the backward pass leaves out, so that FLOPs can be counted."""

    count: int = 0


class Joint(NamedTuple):
    """The inputs of the joint network, apart from the frames."""

    predictions: Tensor
    activation: str
    rate: float
    seed: int


class Lattice:
    """The cells of a batch, ordered by utterance, then by frame, then by the number of tokens emitted."""

    def __init__(self, layout: PackedLayout, transcripts: Sequence[Sequence[int]], blank: int) -> None:
        labels = np.concatenate([[*tokens, blank] for tokens in transcripts])
        assert len(transcripts) == len(layout) == (labels >= blank).sum() and labels.min() >= 0
        self.frames = layout
        self.predictions = PackedLayout([len(tokens) + 1 for tokens in transcripts], layout.device)
        self.cells = PackedLayout(layout.lengths * self.predictions.lengths, layout.device)
        self.labels = layout.on_device(labels)
        """The token that follows each prediction, and blank after the last."""
        spread = self.cells.sequence_ids
        widths, numbers = layout.on_device(self.predictions.lengths)[spread], self.cells.positions(spread)
        self.places = torch.stack([numbers // widths, numbers % widths], 1)
        """Each cell's frame and prediction, counted within its utterance."""
        self.rows = (
            self.places + layout.on_device(np.stack([layout.starts, self.predictions.starts], 1))[spread]
        )
        """Each cell's frame and prediction, as rows of the packed matrices."""


def transducer_losses(
    frames: Tensor,
    predictions: Tensor,
    weight: Tensor,
    bias: Tensor,
    layout: PackedLayout,
    transcripts: Sequence[Sequence[int]],
    options: TransducerOptions,
    skipped: SkippedCells | None = None,
) -> Tensor:
    """Returns each utterance's loss, where the logits are `linear(activation(frame + prediction))`.

    An utterance has one more row of `predictions` than it has tokens. The weight's rows are the tokens, blank
    and the durations. The matmuls run in the dtype of `frames`, and the rest in at least fp32.
    """
    lattice = Lattice(layout, transcripts, len(weight) - len(options.durations) - 1)
    assert frames.shape == (layout.frames, weight.shape[1])
    assert predictions.shape == (lattice.predictions.frames, weight.shape[1])
    inputs = frames.contiguous(), predictions.to(frames.dtype).contiguous(), weight, bias
    needs_gradients = torch.is_grad_enabled() and any(each.requires_grad for each in inputs)
    return _TransducerLoss.apply(*inputs, lattice, options, skipped or SkippedCells(), needs_gradients)


def transducer_log_likelihoods(
    frames: Tensor,
    predictions: Tensor,
    layer: Callable[[Tensor], Tensor],
    outputs: int,
    layout: PackedLayout,
    transcripts: Sequence[Sequence[int]],
    options: TransducerOptions,
) -> Tensor:
    """Returns ln P(transcript) without gradients, for an output `layer` that may be prepacked."""
    lattice = Lattice(layout, transcripts, outputs - len(options.durations) - 1)
    joint = Joint(predictions.to(frames.dtype).contiguous(), options.activation, 0.0, 0)
    scores = _all_scores(frames.contiguous(), joint, layer, outputs, lattice, len(options.durations))
    return -sum_paths(scores, lattice, options.durations, False)[0]


def _all_scores(
    frames: Tensor,
    joint: Joint,
    layer: Callable[[Tensor], Tensor],
    outputs: int,
    lattice: Lattice,
    durations: int,
) -> Tensor:
    parts = []
    for number, cells in enumerate(tiles(frames, len(lattice.rows), outputs, None)):
        rows = lattice.rows[cells]
        hidden = joint_hidden(frames, joint, rows, number)
        parts.append(cell_scores(layer(hidden), lattice.labels[rows[:, 1]], durations))
    return torch.cat(parts)


class _TransducerLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        frames: Tensor,
        predictions: Tensor,
        weight: Tensor,
        bias: Tensor,
        lattice: Lattice,
        options: TransducerOptions,
        skipped: SkippedCells,
        needs_gradients: bool,
    ) -> Tensor:
        weight, bias = weight.to(frames.dtype), bias.to(frames.dtype)
        joint = Joint(predictions, options.activation, options.dropout, draw_seed(options.dropout))
        layer = partial(linear, weight=weight, bias=bias)
        scores = _all_scores(frames, joint, layer, len(weight), lattice, len(options.durations))
        scores[:, :2] -= options.sigma
        losses, occupancy = sum_paths(scores, lattice, options.durations, needs_gradients)
        ctx.save_for_backward(frames, predictions, weight, bias, occupancy)
        ctx.lattice, ctx.options, ctx.seed, ctx.skipped = lattice, options, joint.seed, skipped
        return losses * (1 + options.fastemit)

    @staticmethod
    def backward(ctx: Any, loss_grads: Tensor) -> tuple[Tensor | None, ...]:
        frames, predictions, weight, bias, occupancy = ctx.saved_tensors
        lattice, options, trains_weight = ctx.lattice, ctx.options, ctx.needs_input_grad[2]
        joint = Joint(predictions, options.activation, options.dropout, ctx.seed)
        frame_grad, prediction_grad, bias_grad = (
            occupancy.new_zeros(each.shape) for each in (frames, predictions, bias)
        )
        weight_grad = occupancy.new_zeros(weight.shape) if trains_weight else None
        ctx.skipped.count = len(occupancy)
        for number, cells in enumerate(tiles(frames, len(occupancy), len(weight), occupancy)):
            rows, scales = lattice.rows[cells], loss_grads[lattice.cells.sequence_ids[cells]]
            ctx.skipped.count -= len(rows)
            with recomputing():
                hidden = joint_hidden(frames, joint, rows, number)
                grad = linear(hidden, weight, bias)
            labels = lattice.labels[rows[:, 1]]
            bias_grad += to_logit_gradients(grad, labels, occupancy[cells], scales, options)
            if weight_grad is None:
                hidden_grad: Any = linear(grad, weight.T)
            else:
                hidden_grad, part = linear_gradients(grad, hidden, weight, for_x=True)
                weight_grad += part
                del part
            add_hidden_gradients(frames, joint, rows, number, hidden_grad, frame_grad, prediction_grad)
            del hidden, grad, hidden_grad
        return frame_grad, prediction_grad, weight_grad, bias_grad, None, None, None, None


@operation("cpu")
def tiles(frames: Tensor, cells: int, outputs: int, occupancy: Tensor | None) -> Sequence[slice | Tensor]:
    """Cuts the cells into tiles. Given their `occupancy`, a back end may leave out those with no gradient."""
    size = min(max(_TILE_LOGITS // outputs, 1), _MAX_TILE_CELLS)
    return [slice(start, start + size) for start in range(0, cells, size)]


def _activated(frames: Tensor, joint: Joint, rows: Tensor) -> Tensor:
    activated: Tensor = getattr(torch, joint.activation)(frames[rows[:, 0]] + joint.predictions[rows[:, 1]])
    return activated


def _dropped(x: Tensor, joint: Joint, tile: int) -> Tensor:
    """Applies the tile's dropout mask, which is drawn again in the backward pass."""
    if not joint.rate:
        return x
    generator = None if x.is_meta else torch.Generator(x.device).manual_seed(joint.seed + tile)
    return x * (torch.rand(x.shape, generator=generator, device=x.device) >= joint.rate) / (1 - joint.rate)


@operation("cpu", "triton")
def joint_hidden(frames: Tensor, joint: Joint, rows: Tensor, tile: int) -> Tensor:
    """Returns the input of the joint's output layer, for the cells at these [cells, 2] rows."""
    return _dropped(_activated(frames, joint, rows), joint, tile)


@operation("cpu", "triton")
def add_hidden_gradients(
    frames: Tensor,
    joint: Joint,
    rows: Tensor,
    tile: int,
    grad: Tensor,
    frame_grad: Tensor,
    prediction_grad: Tensor,
) -> Tensor:
    """Adds the gradient of `joint_hidden` to those of the frames and the predictions. Returns the first."""
    y = _activated(frames, joint, rows)
    slope = y > 0 if joint.activation == "relu" else 1 - y * y if joint.activation == "tanh" else y * (1 - y)
    grad = _dropped(grad.to(frame_grad.dtype) * slope, joint, tile)
    prediction_grad.index_add_(0, rows[:, 1], grad)
    return frame_grad.index_add_(0, rows[:, 0], grad)


@operation("cpu", "triton")
def cell_scores(logits: Tensor, labels: Tensor, durations: int) -> Tensor:
    """Returns each cell's log-probabilities of blank, of its label and of each duration."""
    exact, classes = torch.promote_types(logits.dtype, torch.float32), logits.shape[1] - durations
    tokens = logits[:, :classes].log_softmax(1, dtype=exact)
    jumps = logits[:, classes:].log_softmax(1, dtype=exact)
    return torch.cat([tokens[:, -1:], tokens.gather(1, labels[:, None]), jumps], 1)


@operation("cpu", "triton")
def to_logit_gradients(
    logits: Tensor, labels: Tensor, occupancy: Tensor, scales: Tensor, options: TransducerOptions
) -> Tensor:
    """Overwrites the logits with their gradients, times each cell's scale. Returns their sum over cells."""
    classes = logits.shape[1] - len(options.durations)
    blank, label, jumps = occupancy[:, :1], occupancy[:, 1:2] * (1 + options.fastemit), occupancy[:, 2:]
    tokens = logits[:, :classes].softmax(1, dtype=occupancy.dtype).mul_(blank + label)
    tokens.scatter_add_(1, labels[:, None], -label)[:, -1:].sub_(blank)
    if options.clamp:
        tokens.clamp_(-options.clamp, options.clamp)
    jumps = logits[:, classes:].softmax(1, dtype=occupancy.dtype) * jumps.sum(1, keepdim=True) - jumps
    logits[:, :classes], logits[:, classes:] = tokens.mul_(scales[:, None]), jumps.mul_(scales[:, None])
    return torch.cat([tokens.sum(0), jumps.sum(0)])


@operation("cpu", "triton")
def sum_paths(
    scores: Tensor, lattice: Lattice, durations: tuple[int, ...], with_occupancy: bool
) -> tuple[Tensor, Tensor | None]:
    """Returns each utterance's negative log-likelihood, and the occupancy of each of the cells' scores.

    The occupancy is the posterior probability that the path uses a score. An utterance's paths start at its
    first cell, and end with a blank that lands just after its last frame.
    """
    on_device, utterances, owners = lattice.frames.on_device, len(lattice.frames), lattice.cells.sequence_ids
    # A cell has an arc for blank and for its label with each duration, which moves by frames and tokens.
    moves = np.array([[frames, emits] for emits in (0, 1) for frames in durations or [1 - emits]])
    ends = np.stack([lattice.frames.lengths, lattice.predictions.lengths - 1], 1)
    sources, end = lattice.places[:, None], on_device(ends)[owners, None]
    targets = sources + on_device(moves)
    is_inside = (targets[..., 0] < end[..., 0]) & (targets[..., 1] <= end[..., 1])
    is_last = (targets == end).all(2) & on_device(moves[:, 1] == 0)
    arcs = scores[:, :2, None].double() + (scores[:, None, 2:] if durations else 0)
    arcs = arcs.flatten(1).where((is_inside | is_last) & on_device(moves.sum(1) > 0), -torch.inf)

    # The backward variables are the forward variables of the reversed lattice, so one sweep gives both.
    lattices, reach = 1 + with_occupancy, int(moves.sum(1).max())
    diagonals, width = int(ends.sum(1).max()) + 1, int(ends[:, 1].max()) + 2
    arriving = arcs.new_full((diagonals + reach, lattices * utterances, width, len(moves)), -torch.inf)
    kinds = torch.arange(len(moves), device=arcs.device)
    for number, heads in enumerate([targets, end - sources][:lattices]):
        arriving[heads.sum(2), owners[:, None] + number * utterances, heads[..., 1], kinds] = arcs
    totals = _sweep(arriving[:diagonals], on_device(moves), reach)

    def total_at(places: Tensor, columns: Tensor) -> Tensor:
        return totals[places.sum(-1).clamp_min(0), columns, places[..., 1].clamp_min(0)]

    likelihoods = total_at(on_device(ends), torch.arange(utterances, device=arcs.device))
    if not with_occupancy:
        return -likelihoods.to(scores.dtype), None
    paths = total_at(sources, owners[:, None]) + arcs + total_at(end - targets, owners[:, None] + utterances)
    shares = (paths - likelihoods.nan_to_num(neginf=0)[owners, None]).exp().unflatten(1, (2, -1))
    occupancy = torch.cat([shares.sum(2), shares.sum(1)[:, : len(durations)]], 1)
    return -likelihoods.to(scores.dtype), occupancy.to(scores.dtype)


def _sweep(arriving: Tensor, moves: Tensor, reach: int) -> Tensor:
    """Maps the arcs into each node, [anti-diagonals, lattices, tokens, arcs], to its forward variable."""
    diagonals, lattices, width, _ = arriving.shape
    totals = arriving.new_full((reach + diagonals, lattices, 1 + width), -torch.inf)
    totals[reach, :, 1] = 0
    nodes = torch.arange(totals[0].numel(), device=moves.device).view(lattices, -1)[:, 1:, None]
    sources = nodes + (reach - moves.sum(1)) * totals[0].numel() - moves[:, 1]
    for diagonal in range(1, diagonals):
        before = totals[diagonal:].view(-1)[sources]
        totals[reach + diagonal, :, 1:] = (before + arriving[diagonal]).logsumexp(2)
    return totals[reach:, :, 1:]
