"""Flash attention with relative positions and context limits, for all utterances in one launch.

The batch is treated as one sequence in which each query sees a range of keys. So the kernels depend on no
utterance's length, and distances are those between rows.

A tile of B queries and B keys has 2B - 1 distances. Its queries are multiplied with two tiles of positions,
and each row takes its B scores from those by a rotation. The second tile is the next step's first.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from halfstep.config.layers import AttentionContext
from halfstep.kernels.attention import RelativePositions, packed_causal_attention, visible_pairs
from halfstep.kernels.dropout import draw_seed
from halfstep.kernels.layout import DeviceLayout, Layout, PackedLayout
from halfstep.kernels.operators import operator
from halfstep.kernels.triton.functions import dropped, matmul, row_keys
from halfstep.kernels.triton.launch import Kernel, blocks, power_of_two, with_warps, zeros

LARGEST_HEAD = 128
_UNLIMITED = 2**29
_TILINGS = {
    (True, 64, 2): [(64, 4, 2), (32, 4, 2), (32, 4, 2)],
    (True, 128, 2): [(16, 4, 2), (16, 4, 2), (32, 8, 2)],
    (True, 64, 4): [(16, 4, 2), (16, 4, 2), (32, 8, 2)],
    (True, 128, 4): [(16, 4, 1), (16, 8, 1), (16, 4, 2)],
    (False, 64, 2): [(64, 4, 2), (32, 4, 2), (32, 4, 2)],
    (False, 128, 2): [(64, 8, 2), (32, 4, 2), (32, 4, 2)],
    (False, 64, 4): [(64, 8, 2), (32, 4, 2), (32, 4, 2)],
    (False, 128, 4): [(16, 4, 2), (32, 8, 1), (32, 8, 1)],
}
"""Each kernel's tile side, warps and stages, by whether there are positions, a head's size and a value's.
They are the largest that fit in the registers of Ampere, Hopper and Blackwell, and have not been timed."""


def attention(
    qkv: Tensor,
    layout: Layout,
    heads: int,
    context: AttentionContext,
    relative: RelativePositions | None,
    rate: float,
) -> Tensor | None:
    if not isinstance(layout, PackedLayout | DeviceLayout) or qkv.shape[1] // 3 // heads > LARGEST_HEAD:
        return None
    limits, pairs = (context.left, context.right, context.chunk), 0
    if isinstance(layout, PackedLayout):
        pairs = layout.derive(("pairs", limits), lambda: visible_pairs(layout.lengths, *limits))
    sizes = [heads, *(_UNLIMITED if limit is None else min(limit, _UNLIMITED) for limit in limits), pairs]
    # A CUDA graph would replay a number that was drawn on the host.
    is_compiling = torch.compiler.is_compiling()
    seeds = torch.randint(2**62, (1,), device=qkv.device) if rate and is_compiling else None
    seed = 0 if is_compiling else draw_seed(rate)
    positions, biases = (relative.positions, relative.biases) if relative else (None, None)
    return _Attention.apply(qkv, positions, biases, layout.bounds, seeds, sizes, float(rate), seed)


def causal_attention(
    grouped: Tensor,
    rope: Tensor | None,
    layout: PackedLayout,
    length: int | None,
    mask: Tensor | None,
    rate: float,
) -> Tensor | None:
    """On a GPU, sequences of one length are left to PyTorch, whose kernels suit each generation."""
    return None if length and not grouped.is_cpu else packed_causal_attention(grouped, rope, layout, rate)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        qkv: Tensor,
        positions: Tensor | None,
        biases: Tensor | None,
        bounds: Tensor,
        seeds: Tensor | None,
        sizes: list[int],
        rate: float,
        seed: int,
    ) -> Tensor:
        qkv = qkv.contiguous()
        if positions is not None and biases is not None:
            positions, biases = positions.to(qkv.dtype).contiguous(), biases.contiguous()
        out, totals = _triton_attention(qkv, positions, biases, bounds, seeds, sizes, rate, seed)
        ctx.save_for_backward(out, totals, qkv, positions, biases, bounds, seeds)
        ctx.settings = sizes, rate, seed
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        sums: list[Any] = [None if each is None else zeros(grad, *each.shape) for each in saved[3:5]]
        qkv_grad = _triton_attention_backward(grad.contiguous(), *sums, *saved, *ctx.settings)
        return qkv_grad, *sums, None, None, None, None, None


def _flops(score_matmuls: int, value_matmuls: int, *arguments: Any) -> int:
    qkv, positions, _, _, _, sizes = arguments[:6]
    matmuls = score_matmuls * (1 + (positions is not None)) + value_matmuls
    return 2 * matmuls * (qkv.shape[1] // 3) * sizes[4]


def _launch(kernel_number: int, outputs: list[Tensor | None], *arguments: Any) -> None:
    qkv, positions, biases, bounds, seeds, (heads, left, right, chunk, _), rate, seed = arguments
    size, distances = qkv.shape[1] // 3 // heads, 0 if positions is None else positions.shape[0]
    lanes = max(power_of_two(size), 16)
    block, warps, stages = _TILINGS[positions is not None, max(lanes, 64), qkv.element_size()][kernel_number]
    (_forward, _query_gradients, _key_gradients)[kernel_number](
        (blocks(qkv.shape[0], block), heads),
        *(qkv, positions, biases, bounds, *outputs, seed if seeds is None else seeds),
        *(qkv.shape[0], distances, left, right, chunk, heads, size, rate, lanes, block),
        num_stages=stages,
        **with_warps(warps),
    )


@operator("CompositeExplicitAutograd", flops=lambda *arguments: _flops(1, 1, *arguments))
def _triton_attention(
    qkv: Tensor,
    positions: Tensor | None,
    biases: Tensor | None,
    bounds: Tensor,
    seeds: Tensor | None,
    sizes: list[int],
    rate: float,
    seed: int,
) -> tuple[Tensor, Tensor]:
    """Returns the output, and each query's base-2 log-sum-exp."""
    out = qkv.new_empty(qkv.shape[0], qkv.shape[1] // 3)
    totals = qkv.new_empty(sizes[0], qkv.shape[0], dtype=torch.float32)
    _launch(0, [out, totals], qkv, positions, biases, bounds, seeds, sizes, rate, seed)
    return out, totals


@operator(
    "CompositeExplicitAutograd",
    "position_grad",
    "bias_grad",
    flops=lambda *arguments: _flops(4, 3, *arguments[5:]),
    recomputed=lambda *arguments: _flops(2, 1, *arguments[5:]),
)
def _triton_attention_backward(
    grad: Tensor,
    position_grad: Tensor | None,
    bias_grad: Tensor | None,
    out: Tensor,
    totals: Tensor,
    qkv: Tensor,
    positions: Tensor | None,
    biases: Tensor | None,
    bounds: Tensor,
    seeds: Tensor | None,
    sizes: list[int],
    rate: float,
    seed: int,
) -> Tensor:
    qkv_grad, means = torch.empty_like(qkv), torch.empty_like(totals)
    inputs = qkv, positions, biases, bounds, seeds, sizes, rate, seed
    q_grad, kv_grad = qkv_grad.split([out.shape[1], 2 * out.shape[1]], 1)
    _launch(1, [grad, totals, means, q_grad, out, position_grad, bias_grad], *inputs)
    _launch(2, [grad, totals, means, kv_grad, bias_grad], *inputs)
    return qkv_grad


@triton.jit
def _tile(
    matrix: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Returns the addresses of this program's head in these rows, and which of them exist."""
    lanes = tl.arange(0, LANES)
    exists = ((rows >= 0) & (rows < count))[:, None] & (lanes < SIZE)[None, :]
    return matrix + tl.program_id(1) * SIZE + rows[:, None] * PITCH + lanes[None, :], exists


@triton.jit
def _load(
    matrix: tl.tensor,
    rows: tl.tensor,
    count: tl.tensor,
    PITCH: tl.constexpr,
    SIZE: tl.constexpr,
    LANES: tl.constexpr,
) -> tl.tensor:
    addresses, exists = _tile(matrix, rows, count, PITCH, SIZE, LANES)
    return tl.load(addresses, exists, 0.0)


@triton.jit
def _biased(q: tl.tensor, bias: tl.tensor, SIZE: tl.constexpr, LANES: tl.constexpr) -> tl.tensor:
    lanes = tl.arange(0, LANES)
    own = tl.load(bias + tl.program_id(1) * SIZE + lanes, lanes < SIZE, 0.0)
    return (q.to(tl.float32) + own.to(tl.float32)[None, :]).to(q.dtype)


@triton.jit
def _seen_by(
    rows: tl.tensor,
    bounds: tl.tensor,
    frames: tl.tensor,
    left: tl.tensor,
    right: tl.tensor,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns where each query's utterance begins, and where the keys that it sees begin and end."""
    rows = tl.minimum(rows, frames - 1)
    begin, end = tl.load(bounds + 2 * rows), tl.load(bounds + 2 * rows + 1)
    start = rows - (rows - begin) % CHUNK
    return begin, tl.maximum(begin, start - left), start + tl.minimum(end - start, CHUNK + right)


@triton.jit
def _indices(start: tl.tensor, B: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's rows and columns. They seem to depend on the loop, or the compiler would keep all
    that is derived from them in registers."""
    return (tl.arange(0, B) + (start >> 31))[:, None], tl.arange(0, B)[None, :]


@triton.jit
def _rotated(lower: tl.tensor, upper: tl.tensor, start: tl.tensor, B: tl.constexpr) -> tl.tensor:
    """Returns [i, j] = the two tiles side by side at [i, j - i + B - 1]."""
    i, j = _indices(start, B)
    return tl.gather(tl.where(j >= B - 1 - i, lower, upper), (j - i - 1) & (B - 1), 1)


@Kernel
def _forward(
    qkv: tl.tensor,
    positions: tl.tensor,
    biases: tl.tensor,
    bounds: tl.tensor,
    out: tl.tensor,
    totals: tl.tensor,
    seed: tl.tensor,
    frames: tl.int32,
    distances: tl.int32,
    left: tl.int32,
    right: tl.int32,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    LANES: tl.constexpr,
    B: tl.constexpr,
) -> None:
    WIDTH: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = 1.4426950408889634 / SIZE**0.5
    top, steps = tl.program_id(0) * B, tl.arange(0, B)
    rows = top + steps
    begin, low, high = _seen_by(rows, bounds, frames, left, right, CHUNK)
    first, last = tl.min(low), tl.max(high)
    q = _load(qkv, rows, frames, 3 * WIDTH, SIZE, LANES)
    if positions is not None:
        q, position_q = _biased(q, biases, SIZE, LANES), _biased(q, biases + WIDTH, SIZE, LANES)
        corner = distances // 2 - top - (B - 1) + steps
        table = _load(positions, corner + first, distances, WIDTH, SIZE, LANES)
        lower = matmul(position_q, table.T)
    if RATE > 0:
        row_key = row_keys(seed, rows * HEADS + tl.program_id(1))[:, None]
    peak, total = tl.full([B], -1e30, tl.float32), tl.zeros([B], tl.float32)
    mixed = tl.zeros([B, LANES], tl.float32)
    for start in range(first, last, B):
        keys = start + steps
        scores = matmul(q, _load(qkv + WIDTH, keys, last, 3 * WIDTH, SIZE, LANES).T)
        if positions is not None:
            table = _load(positions, corner + start + B, distances, WIDTH, SIZE, LANES)
            upper = matmul(position_q, table.T)
            scores += _rotated(lower, upper, start, B)
            lower = upper
        is_seen = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
        scores = tl.where(is_seen, scores * SCALE, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * decay + tl.sum(weights, 1)
        if RATE > 0:
            weights = dropped(weights, row_key, keys[None, :] - begin[:, None], RATE)
        v = _load(qkv + 2 * WIDTH, keys, last, 3 * WIDTH, SIZE, LANES)
        mixed = matmul(weights.to(v.dtype), v, mixed * decay[:, None])
    addresses, exists = _tile(out, rows, frames, WIDTH, SIZE, LANES)
    tl.store(addresses, mixed / total[:, None], exists)
    tl.store(totals + tl.program_id(1) * frames + rows, peak + tl.log2(total), rows < frames)


@Kernel
def _query_gradients(
    qkv: tl.tensor,
    positions: tl.tensor,
    biases: tl.tensor,
    bounds: tl.tensor,
    grad: tl.tensor,
    totals: tl.tensor,
    means: tl.tensor,
    qkv_grad: tl.tensor,
    out: tl.tensor,
    position_grad: tl.tensor,
    bias_grad: tl.tensor,
    seed: tl.tensor,
    frames: tl.int32,
    distances: tl.int32,
    left: tl.int32,
    right: tl.int32,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    LANES: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Also gives the gradient of the positions, and `means`: each row of `out` times its own."""
    WIDTH: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = 1 / SIZE**0.5
    top, steps, head = tl.program_id(0) * B, tl.arange(0, B), tl.program_id(1)
    rows = top + steps
    begin, low, high = _seen_by(rows, bounds, frames, left, right, CHUNK)
    first, last = tl.min(low), tl.max(high)
    q = _load(qkv, rows, frames, 3 * WIDTH, SIZE, LANES)
    out_grad = _load(grad, rows, frames, WIDTH, SIZE, LANES)
    mean = tl.sum(out_grad.to(tl.float32) * _load(out, rows, frames, WIDTH, SIZE, LANES).to(tl.float32), 1)
    tl.store(means + head * frames + rows, mean, rows < frames)
    total = tl.load(totals + head * frames + rows, rows < frames, float("inf"))
    q_grad, beyond = tl.zeros([B, LANES], tl.float32), last
    if positions is not None:
        q, position_q = _biased(q, biases, SIZE, LANES), _biased(q, biases + WIDTH, SIZE, LANES)
        corner = distances // 2 - top - (B - 1) + steps
        table = _load(positions, corner + first, distances, WIDTH, SIZE, LANES)
        lower, carried = matmul(position_q, table.T), tl.zeros([B, B], q.dtype)
        beyond = last + B  # one more step, without keys, for the last tile of positions
    if RATE > 0:
        row_key = row_keys(seed, rows * HEADS + head)[:, None]
    for start in range(first, beyond, B):
        keys = start + steps
        k = _load(qkv + WIDTH, keys, last, 3 * WIDTH, SIZE, LANES)
        scores = matmul(q, k.T)
        if positions is not None:
            next_table = _load(positions, corner + start + B, distances, WIDTH, SIZE, LANES)
            upper = matmul(position_q, next_table.T)
            scores += _rotated(lower, upper, start, B)
        is_seen = (keys[None, :] >= low[:, None]) & (keys[None, :] < high[:, None])
        weights = tl.exp2(
            tl.where(is_seen, scores * (SCALE * 1.4426950408889634), -float("inf")) - total[:, None]
        )
        weight_grad = matmul(out_grad, _load(qkv + 2 * WIDTH, keys, last, 3 * WIDTH, SIZE, LANES).T)
        if RATE > 0:
            weight_grad = dropped(weight_grad, row_key, keys[None, :] - begin[:, None], RATE)
        score_grad = (weights * (weight_grad - mean[:, None]) * SCALE).to(q.dtype)
        q_grad = matmul(score_grad, k, q_grad)
        if positions is not None:
            i, j = _indices(start, B)
            turned = tl.gather(score_grad, (i + j + 1) & (B - 1), 1)
            by_distance = tl.where(j >= B - 1 - i, turned, carried)
            table = _load(positions, corner + start, distances, WIDTH, SIZE, LANES)
            q_grad = matmul(by_distance, table, q_grad)
            addresses, exists = _tile(position_grad, corner + start, distances, WIDTH, SIZE, LANES)
            tl.atomic_add(addresses, matmul(by_distance.T, position_q), exists, sem="relaxed")
            lower, carried = upper, turned
    if positions is not None:
        lanes = tl.arange(0, LANES)
        tl.atomic_add(bias_grad + WIDTH + head * SIZE + lanes, tl.sum(q_grad, 0), lanes < SIZE, sem="relaxed")
    addresses, exists = _tile(qkv_grad, rows, frames, 3 * WIDTH, SIZE, LANES)
    tl.store(addresses, q_grad, exists)


@Kernel
def _key_gradients(
    qkv: tl.tensor,
    positions: tl.tensor,
    biases: tl.tensor,
    bounds: tl.tensor,
    grad: tl.tensor,
    totals: tl.tensor,
    means: tl.tensor,
    kv_grad: tl.tensor,
    bias_grad: tl.tensor,
    seed: tl.tensor,
    frames: tl.int32,
    distances: tl.int32,
    left: tl.int32,
    right: tl.int32,
    CHUNK: tl.constexpr,
    HEADS: tl.constexpr,
    SIZE: tl.constexpr,
    RATE: tl.constexpr,
    LANES: tl.constexpr,
    B: tl.constexpr,
) -> None:
    """Gives the gradients of the keys and the values. Its tiles are [keys, queries].

    The queries' gradient has been added to the position bias's whole. This moves the content bias's part.
    """
    WIDTH: tl.constexpr = HEADS * SIZE
    SCALE: tl.constexpr = 1 / SIZE**0.5
    top, steps, head = tl.program_id(0) * B, tl.arange(0, B), tl.program_id(1)
    keys = top + steps
    # The queries that see a key are those that it would see if the context were mirrored.
    _, earliest, latest = _seen_by(keys, bounds, frames, right + CHUNK - 1, left + CHUNK - 1, 1)
    first, last = tl.min(earliest), tl.max(latest)
    k = _load(qkv + WIDTH, keys, frames, 3 * WIDTH, SIZE, LANES)
    v = _load(qkv + 2 * WIDTH, keys, frames, 3 * WIDTH, SIZE, LANES)
    k_grad, v_grad = tl.zeros([B, LANES], tl.float32), tl.zeros([B, LANES], tl.float32)
    key_sums = tl.zeros([B], tl.float32)
    for start in range(first, last, B):
        rows = start + steps
        begin, low, high = _seen_by(rows, bounds, frames, left, right, CHUNK)
        q = _load(qkv, rows, last, 3 * WIDTH, SIZE, LANES)
        if positions is not None:
            q, position_q = _biased(q, biases, SIZE, LANES), _biased(q, biases + WIDTH, SIZE, LANES)
            corner = distances // 2 + top - start - (B - 1) + steps
            lower = matmul(position_q, _load(positions, corner, distances, WIDTH, SIZE, LANES).T)
            upper = matmul(position_q, _load(positions, corner + B, distances, WIDTH, SIZE, LANES).T)
            scores = matmul(k, q.T, _rotated(lower, upper, start, B).T)
        else:
            scores = matmul(k, q.T)
        total = tl.load(totals + head * frames + rows, rows < last, float("inf"))
        is_seen = (keys[:, None] >= low[None, :]) & (keys[:, None] < high[None, :])
        weights = tl.exp2(
            tl.where(is_seen, scores * (SCALE * 1.4426950408889634), -float("inf")) - total[None, :]
        )
        out_grad = _load(grad, rows, last, WIDTH, SIZE, LANES)
        kept = weights
        if RATE > 0:
            kept = dropped(
                weights, row_keys(seed, rows * HEADS + head)[None, :], keys[:, None] - begin[None, :], RATE
            )
        v_grad = matmul(kept.to(q.dtype), out_grad, v_grad)
        mean = tl.load(means + head * frames + rows, rows < last, 0.0)
        score_grad = (kept * matmul(v, out_grad.T) - weights * mean[None, :]) * SCALE
        k_grad = matmul(score_grad.to(q.dtype), q, k_grad)
        key_sums += tl.sum(score_grad, 1)
    if positions is not None:
        lanes, k = tl.arange(0, LANES), _load(qkv + WIDTH, keys, frames, 3 * WIDTH, SIZE, LANES)
        content = tl.sum(key_sums[:, None] * k.to(tl.float32), 0)
        tl.atomic_add(bias_grad + head * SIZE + lanes, content, lanes < SIZE, sem="relaxed")
        tl.atomic_add(bias_grad + WIDTH + head * SIZE + lanes, -content, lanes < SIZE, sem="relaxed")
    addresses, exists = _tile(kv_grad, keys, frames, 3 * WIDTH, SIZE, LANES)
    tl.store(addresses, k_grad, exists)
    tl.store(addresses + WIDTH, v_grad, exists)
