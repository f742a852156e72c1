"""Settings of BERT, and of the two heads that punctuate with it."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from halfstep.config.section import DropoutRate, Section
from halfstep.config.transformer import TransformerConfig


class BertConfig(TransformerConfig):
    """The encoder. The defaults are BERT-base's."""

    vocabulary_size: PositiveInt = 30522
    """Rows of the token embedding, and the most pieces of a tokenizer that is learnt."""
    positions: PositiveInt = 512
    """The most tokens that the encoder can read at once."""
    norm_first: Literal[False] = False
    """BERT normalises the sum that comes out of each half of a layer."""
    norm_eps: PositiveFloat = 1e-12
    """Added to the variance in each layer norm."""


class HeadConfig(Section):
    layers: PositiveInt = 1
    """Linear layers."""
    dropout: DropoutRate = 0.1
    """On the head's input."""
    activation: Literal["relu", "gelu", "silu", "tanh", "sigmoid"] = "relu"
    """Between its layers."""


class PunctuationModelConfig(Section):
    """An encoder with two heads."""

    encoder: BertConfig = BertConfig()
    mark_head: HeadConfig = HeadConfig()
    """Gives the mark after each word."""
    case_head: HeadConfig = HeadConfig()
    """Gives each word's case."""
    mark_token: Literal["first", "last"] = "last"
    """Which of a word's tokens gives the mark after it. The first gives its case."""
