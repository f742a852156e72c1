"""GPT: an embedding, blocks and an output part, with one [tokens, width] residual stream between them.

Each part can be called alone, and no layer asks the config how many heads or channels it holds. So the parts
can be pipeline stages, and each layer can be a tensor-parallel shard.
"""

import functools
import zlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.config.layers import AttentionContext
from halfstep.kernels.attention import attention, causal_attention
from halfstep.kernels.cross_entropy import IGNORED, Combine, linear_cross_entropy
from halfstep.kernels.devices import seed_generators
from halfstep.kernels.dropout import dropout
from halfstep.kernels.gating import gated
from halfstep.kernels.layer_norm import Branch, add_and_norm
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.linear import linear
from halfstep.kernels.rope import grouped_to_qkv, split_heads
from halfstep.models.gpt.attention import KVCache, rope_angles
from halfstep.models.gpt.config import BiasedPart, GptConfig
from halfstep.models.gpt.parallel import GptParallelPlan
from halfstep.nn.casting import CastWeights
from halfstep.nn.parallel import SequenceParallelOps, TensorParallelOps
from halfstep.nn.weights import Linear, Weighted, layer_stack

EMBEDDING, HEAD = "embedding.tokens.weight", "output.head.weight"
_GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu"}
_SCORED_ROWS = 256


class ForwardContext:
    """Holds all that a part needs besides the stream. It has no weights, so any process can make it."""

    def __init__(
        self,
        config: GptConfig,
        layout: PackedLayout,
        positions: Tensor,
        dtype: torch.dtype,
        seed: int = 0,
        cache: KVCache | None = None,
    ) -> None:
        """A token attends to earlier ones in its sequence of `layout`, and to the KV cache."""
        self.layout, self.positions, self.dtype = layout, positions, dtype
        self.seed, self.cache, self.window = seed, cache, config.window
        self.stream_dtype = torch.promote_types(dtype, torch.float32) if config.fp32_residuals else dtype
        self.rope = rope_angles(positions, config, dtype) if config.positions == "rotary" else None
        self.length = int(layout.lengths[0]) if (layout.lengths == layout.lengths[0]).all() else None
        self.mask: Tensor | None = None
        self.compiles = False
        self.scored_rows: Tensor | None = None
        """If it is set, the other tokens have no target, and skip the output layer."""

    def compile_for(self, length: int) -> None:
        """Selects the compiled blocks, which take samples of this length and a mask instead of the layout."""
        if self.length != length or (self.window or length) < length:
            sequence_ids = self.layout.sequence_ids.view(-1, 1, length)
            self.mask = (sequence_ids[..., None] == sequence_ids[..., None, :]).tril()
            self.mask = self.mask.triu(1 - self.window) if self.window else self.mask
        self.length, self.compiles = length, True


class GptModule(nn.Module):
    """A module whose dropout depends on the context's seed and its layer number, not on what ran before."""

    group: TensorParallelOps | None = None
    """It is set if the module holds only a shard of its heads or channels."""
    sequence: SequenceParallelOps | None = None

    def __init__(self, config: GptConfig, number: int) -> None:
        super().__init__()
        self.config, self.number = config, number

    def sequence_for(self, context: ForwardContext) -> SequenceParallelOps | None:
        """Returns the collectives if this pass shards its tokens, which leaves no process without one."""
        if self.sequence and self.group and self.training and not context.compiles:
            return self.sequence if len(context.positions) >= self.group.size**2 else None
        return None

    def seeded(self, rate: float, context: ForwardContext, site: str, shard: int = 0) -> float:
        """Seeds the dropout at this site, and returns the rate to apply."""
        if not (self.training and rate):
            return 0.0
        if not context.compiles:
            self.seed_dropout(context, site, shard)
        return rate

    def as_unsharded(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Puts zeros in the place of the other shards, so that dropout masks this one as in one process."""
        if not self.group:
            return function(x)
        rank, size = self.group.rank, self.group.size
        widths = (0, 0) * (x.ndim - 2) + (rank * x.shape[1], (size - 1 - rank) * x.shape[1])
        return function(F.pad(x, widths)).chunk(size, dim=1)[rank].contiguous()

    def seed_dropout(self, context: ForwardContext, site: str, shard: int = 0) -> None:
        seed = zlib.crc32(f"{context.seed} {self.number} {site} {shard}".encode())
        seed_generators(seed, context.positions.device)


class Norm(nn.Module):
    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.weight = nn.Parameter(torch.ones(config.width))
        self.bias = nn.Parameter(torch.zeros(config.width)) if config.norm == "layer" else None

    def forward(
        self,
        stream: Tensor,
        branch: Branch | None,
        dtype: torch.dtype,
        group: TensorParallelOps | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Returns the stream with the branch added, and its norm in `dtype`. A `group` shares the tokens."""
        weight: Tensor = group.replicate(self.weight) if group else self.weight
        bias = group.replicate(self.bias) if group and self.bias is not None else self.bias
        if stream.dtype == weight.dtype:
            return add_and_norm(stream, branch, weight, bias, self.eps, dtype)
        stream = stream if branch is None else branch.added_to(stream).to(stream.dtype)
        weight = weight.to(stream.dtype)
        if bias is None:
            return stream, F.rms_norm(stream, weight.shape, weight, self.eps)
        return stream, F.layer_norm(stream, weight.shape, weight, bias.to(stream.dtype), self.eps)


class Projection(Linear):
    """Projects back to the stream. The block adds the bias, so that the shards' outputs can be summed."""

    def __init__(self, inputs: int, config: GptConfig, part: BiasedPart) -> None:
        shrink = (2 * config.layers) ** 0.5 if config.scaled_init else 1.0
        super().__init__(inputs, config.width, bias=config.has_bias(part), init=config.deviation / shrink)

    def forward(self, x: Tensor) -> Tensor:
        return self.matmul(x, with_bias=False)


class QKNorm(nn.Module):
    """Applies RMSNorm to each query and key among grouped heads."""

    def __init__(self, config: GptConfig) -> None:
        super().__init__()
        self.eps = config.norm_eps
        self.query = nn.Parameter(torch.ones(config.head_width))
        self.key = nn.Parameter(torch.ones(config.head_width))

    def forward(self, grouped: Tensor, group: TensorParallelOps | None) -> Tensor:
        gains = torch.stack([*[self.query] * (grouped.shape[2] - 2), self.key])
        heads, values = grouped.split([len(gains), 1], dim=2)
        heads = F.rms_norm(heads.to(gains.dtype), gains.shape[1:], eps=self.eps)
        heads = heads * (group.replicate(gains) if group else gains)
        return torch.cat([heads.to(values.dtype), values], dim=2)


class CausalSelfAttention(GptModule):
    def __init__(self, config: GptConfig, number: int) -> None:
        super().__init__(config, number)
        self.group_shape = (config.heads // config.group_count + 2, config.head_width)
        """The rows of `qkv` are ordered by group: its queries, then its key, then its value."""
        rows = (config.heads + 2 * config.group_count) * config.head_width
        self.qkv = Linear(config.width, rows, bias=config.has_bias("qkv"), init=config.deviation)
        self.qk_norm = QKNorm(config) if config.qk_norm else None
        self.out = Projection(config.heads * config.head_width, config, "attention")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        is_trained = self.training and not self.qkv.frozen
        qkv = linear(x, self.qkv.weight_for(x), self._bias()) if is_trained else self.qkv(x)
        grouped = qkv.unflatten(1, (-1, *self.group_shape))
        if self.qk_norm:
            grouped = self.qk_norm(grouped, self.group)
        if cache := context.cache:
            q, k, v = split_heads(grouped, context.rope)
            if cache.length:
                return self.out(cache.extend(self.number, q, k, v, context.positions))
            cache.start(self.number, k, v, context.layout, context.positions)
        # On a GPU each shard draws its own masks, since attending with all heads would cost too much.
        shard = self.group.rank if self.group and not x.is_cpu else 0
        rate = self.seeded(self.config.attention_dropout, context, "attention", shard)
        if rate and x.is_cpu:
            return self.out(self.as_unsharded(lambda heads: self._attend(heads, context, rate), grouped))
        return self.out(self._attend(grouped, context, rate))

    def _attend(self, grouped: Tensor, context: ForwardContext, rate: float) -> Tensor:
        layout, window = context.layout, self.config.window
        if window and not context.compiles and layout.longest(grouped) > window:
            heads, seen = (
                grouped.shape[1] * (grouped.shape[2] - 2),
                AttentionContext(left=window - 1, right=0),
            )
            return attention(grouped_to_qkv(grouped, context.rope), layout, heads, seen, None, rate)
        return causal_attention(grouped, context.rope, layout, context.length, context.mask, rate)

    def _bias(self) -> Tensor | None:
        """Returns the bias with the keys' part detached. The softmax cancels it, so its gradient is noise."""
        if self.qkv.bias is None or self.qk_norm:
            return self.qkv.bias
        bias, unrotated = self.qkv.bias.view(-1, *self.group_shape).clone(), self.config.rotated_channels
        bias[:, -2, unrotated:] = self.qkv.bias.detach().view_as(bias)[:, -2, unrotated:]
        return bias.flatten()


class MLP(GptModule):
    def __init__(self, config: GptConfig, number: int) -> None:
        super().__init__(config, number)
        sizes, bias = (config.width, config.inner_width), config.has_bias("feed_forward")
        self.activation = _GATES.get(config.activation, config.activation)
        self.expand = Linear(*sizes, bias=bias, init=config.deviation)
        is_gated = config.activation in _GATES
        self.factor = Linear(*sizes, bias=bias, init=config.deviation) if is_gated else None
        self.out = Projection(config.inner_width, config, "feed_forward")

    def forward(self, x: Tensor, context: ForwardContext) -> Tensor:
        x = gated(self.expand(x), self.activation, None if self.factor is None else self.factor(x))
        if rate := self.seeded(self.config.activation_dropout, context, "activation"):
            x = self.as_unsharded(lambda channels: dropout(channels, rate), x)
        return self.out(x)


class Block(GptModule):
    is_compiled = False
    """Whether training runs the block through `torch.compile`."""

    def __init__(self, config: GptConfig, number: int) -> None:
        super().__init__(config, number)
        self.attention_norm, self.attention = Norm(config), CausalSelfAttention(config, number)
        self.feed_forward_norm, self.feed_forward = Norm(config), MLP(config, number)

    def forward(self, stream: Tensor, context: ForwardContext) -> Tensor:
        if self.sequence_for(context):
            return self._compute_own_tokens(stream, context)
        if not context.compiles:
            with CastWeights(self, stream, context.dtype):
                return self.compute(stream, context)
        self.seed_dropout(context, "block")
        return _compiled_block()(self, stream, context)

    def compute(self, stream: Tensor, context: ForwardContext) -> Tensor:
        stream, x = self.attention_norm(stream, None, context.dtype)
        x = self.attention(x, context)
        branch = Branch(x, self.attention.out.bias, rate=self.seeded(self.config.dropout, context, "first"))
        stream, x = self.feed_forward_norm(stream, branch, context.dtype)
        x = self.feed_forward(x, context)
        branch = Branch(x, self.feed_forward.out.bias, rate=self.seeded(self.config.dropout, context, "last"))
        return branch.added_to(stream).to(stream.dtype)

    def _compute_own_tokens(self, stream: Tensor, context: ForwardContext) -> Tensor:
        """Sequence parallelism: `stream` is a shard of the tokens, and each half gathers them all."""
        assert self.group
        before = self.group.rank * -(-len(context.positions) // self.group.size)
        halves: dict[str, tuple[Norm, CausalSelfAttention | MLP]] = {
            "first": (self.attention_norm, self.attention),
            "last": (self.feed_forward_norm, self.feed_forward),
        }
        for site, (norm, half) in halves.items():
            x = half(norm(stream, None, context.dtype, self.group)[1], context).to(stream.dtype)
            x = x if half.out.bias is None else x + self.group.replicate(half.out.bias).to(x.dtype)
            if rate := self.seeded(self.config.dropout, context, site):  # with the mask of one process
                x = dropout(F.pad(x, (0, 0, before, len(context.positions) - before - len(x))), rate)[
                    before:
                ][: len(x)]
            stream = stream + x
        return stream


@functools.cache
def _compiled_block() -> Callable[[Block, Tensor, ForwardContext], Tensor]:
    """Compiles one function that all blocks share."""
    return torch.compile(Block.compute)


class Embedding(Weighted):
    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class GptEmbeddings(GptModule):
    def __init__(self, config: GptConfig, vocabulary: int) -> None:
        super().__init__(config, 0)
        self.tokens = Embedding((config.padded(vocabulary), config.width), False, config.deviation)
        is_learned = config.positions == "learned"
        self.positions = (
            Embedding((config.context, config.width), False, config.deviation) if is_learned else None
        )

    def forward(self, tokens: Tensor, context: ForwardContext) -> Tensor:
        stream = self.tokens(tokens)
        stream = stream.to(torch.promote_types(stream.dtype, context.stream_dtype))
        if self.positions is not None:
            stream = stream + self.positions(context.positions)
        if rate := self.config.dropout * self.training:
            self.seed_dropout(context, "embedding")
        stream, sequence = dropout(stream, rate).to(context.stream_dtype), self.sequence_for(context)
        return sequence.scatter(stream, is_partial=False) if sequence else stream


class LMHead(Linear):
    combine: Combine | None = None
    """It is set if the head holds only a shard of the vocabulary."""

    def __init__(self, config: GptConfig, vocabulary: int) -> None:
        super().__init__(config.width, config.padded(vocabulary), bias=False, init=config.deviation)
        self.classes = range(vocabulary)
        """The weight's first rows belong to these tokens. Any other rows are padding."""

    def forward(self, x: Tensor, targets: Tensor | None = None) -> Tensor:
        if targets is None:
            return self.matmul(x, with_bias=False)[:, : len(self.classes)]
        if not self.prepacked:
            return linear_cross_entropy(x, self.weight, targets, self.classes, self.combine)
        chunks = zip(x.split(_SCORED_ROWS), targets.split(_SCORED_ROWS), strict=True)
        return torch.stack([self._prepacked_loss(*chunk) for chunk in chunks]).sum()

    def _prepacked_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits, columns = self.matmul(x, with_bias=False).float(), targets - self.classes.start
        places = columns.clamp(0, logits.shape[1] - 1)
        picked = logits.gather(1, places[:, None])[:, 0].where(places == columns, 0)
        totals = logits[:, : len(self.classes)].logsumexp(1)
        if self.combine:
            totals, picked = self.combine(totals, picked)
        return (totals - picked).where(targets != IGNORED, 0).sum()


class Output(GptModule):
    def __init__(self, config: GptConfig, vocabulary: int) -> None:
        super().__init__(config, config.layers)
        self.norm, self.head = Norm(config), LMHead(config, vocabulary)

    def forward(self, stream: Tensor, context: ForwardContext, targets: Tensor | None = None) -> Tensor:
        if sequence := self.sequence_for(context):
            stream = sequence.gather(stream, len(context.positions), is_partial=False)
        if targets is not None and (rows := context.scored_rows) is not None:
            stream, targets = stream[rows], targets[rows]
        return self.head(self.norm(stream, None, context.dtype)[1], targets)


class Gpt(nn.Module):
    """The GPT model. `weights.py` initializes its parameters."""

    def __init__(self, config: GptConfig, vocabulary: int) -> None:
        super().__init__()
        self.config, self.vocabulary = config, vocabulary
        self.embedding = GptEmbeddings(config, vocabulary)
        self.blocks = layer_stack(Block(config, number) for number in range(config.layers))
        self.output = Output(config, vocabulary)
        self.tie()

    @property
    def parallel_plan(self) -> GptParallelPlan:
        config = self.config
        head = 2 * config.context * config.width * config.padded(self.vocabulary)
        return GptParallelPlan(self, head / forward_flops(config, self.vocabulary, 1, config.context))

    def tie(self) -> None:
        if self.config.tie_embeddings:
            self.output.head.weight = self.embedding.tokens.weight

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *others: Any) -> None:
        """Fills in the tied weight, which is saved only once."""
        if self.config.tie_embeddings and prefix + EMBEDDING in state_dict:
            state_dict.setdefault(prefix + HEAD, state_dict[prefix + EMBEDDING])
        super()._load_from_state_dict(state_dict, prefix, *others)

    def forward(
        self,
        tokens: Tensor,
        context: ForwardContext,
        targets: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Returns the summed loss or, without targets, the logits of all tokens or of those in `rows`."""
        stream = self.embedding(tokens, context)
        for block in self.blocks:
            stream = block(stream, context)
        return self.output(stream if rows is None else stream[rows], context, targets)


def forward_flops(config: GptConfig, vocabulary: int, sequences: int, length: int) -> int:
    """Counts FLOPs as Megatron does: with the padded vocabulary, and with the masked pairs of tokens."""
    projections = 2 * (config.heads + config.group_count) * config.head_width
    feed_forward = (2 + (config.activation in _GATES)) * config.inner_width
    block = config.width * (projections + feed_forward) + 2 * length * config.heads * config.head_width
    return 2 * sequences * length * (config.layers * block + config.width * config.padded(vocabulary))
