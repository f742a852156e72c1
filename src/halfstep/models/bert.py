"""BERT (Devlin et al., 2019) on packed text, with a head for each word's mark and one for its case."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from halfstep.config.bert import BertConfig, HeadConfig, PunctuationModelConfig
from halfstep.kernels.dropout import dropout
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.nn.norms import LayerNorm
from halfstep.nn.transformer import DEVIATION, Transformer
from halfstep.nn.weights import Linear, Weighted, module_list


class Embeddings(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.tokens = Weighted((config.vocabulary_size, config.width), False, DEVIATION)
        self.positions = Weighted((config.positions, config.width), False, DEVIATION)
        self.norm, self.rate = LayerNorm(config.width, config.norm_eps), config.dropout

    def forward(self, tokens: Tensor, layout: Layout) -> Tensor:
        x = F.embedding(tokens, self.tokens.weight)
        x = x + F.embedding(layout.positions(tokens), self.positions.weight)
        return dropout(self.norm(x, None, x.dtype)[1], self.rate * self.training)


class Bert(nn.Module):
    def __init__(self, config: BertConfig) -> None:
        super().__init__()
        self.embeddings, self.transformer = Embeddings(config), Transformer(config)

    def forward(self, tokens: Tensor, layout: Layout, dtype: torch.dtype) -> Tensor:
        """[tokens] -> [tokens, width]."""
        return self.transformer(self.embeddings(tokens, layout), layout, dtype)


class Head(nn.Module):
    def __init__(self, config: HeadConfig, width: int, classes: int) -> None:
        super().__init__()
        self.config = config
        self.hidden = module_list(Linear(width, width, init=DEVIATION) for _ in range(config.layers - 1))
        self.out = Linear(width, classes, init=DEVIATION)

    def forward(self, x: Tensor) -> Tensor:
        x = dropout(x, self.config.dropout * self.training)
        for layer in self.hidden:
            x = getattr(F, self.config.activation)(layer(x))
        return self.out(x).log_softmax(1)

    def flops(self, rows: int) -> int:
        return sum(layer.flops(rows) for layer in (*self.hidden, self.out))


class PunctuationNetwork(nn.Module):
    def __init__(self, config: PunctuationModelConfig, marks: int, cases: int) -> None:
        """The numbers of classes, each with that of no label."""
        super().__init__()
        self.config, self.encoder = config, Bert(config.encoder)
        self.mark_head = Head(config.mark_head, config.encoder.width, marks)
        self.case_head = Head(config.case_head, config.encoder.width, cases)

    def forward(self, tokens: Tensor, layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Log-probabilities [tokens, marks] and [tokens, cases]. The heads compute in the weights' type."""
        states = self.encoder(tokens, layout, dtype)
        return self.mark_head(states), self.case_head(states)

    def freeze(self, embeddings: bool, layers: int) -> None:
        self.encoder.embeddings.requires_grad_(not (embeddings or layers))
        for layer in self.encoder.transformer.layers[:layers]:
            layer.requires_grad_(False)

    def training_flops(self, layout: PackedLayout) -> int:
        """The gradients of a layer's input and of its weights each cost one more forward pass."""
        transformer = self.encoder.transformer
        passes = [3 if layer.expand.weight.requires_grad else 1 for layer in transformer.layers]
        total = transformer.flops(layout) * sum(passes) // len(passes)
        if 3 in passes and not self.encoder.embeddings.tokens.weight.requires_grad:
            total -= 3 * transformer.layers[0].attention.query.flops(layout.frames)  # its input needs none
        heads = self.mark_head.flops(layout.frames) + self.case_head.flops(layout.frames)
        return total + 3 * heads
