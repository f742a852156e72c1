"""Settings of BERT, and of the two heads that punctuate with it."""

from typing import Literal

from pydantic import PositiveFloat, PositiveInt

from halfstep.config.section import DropoutRate, Section
from halfstep.config.transformer import TransformerConfig


class BertConfig(TransformerConfig):
    """The defaults are BERT-base's."""

    vocabulary_size: PositiveInt = 30522
    positions: PositiveInt = 512
    norm_first: Literal[False] = False
    norm_eps: PositiveFloat = 1e-12


class HeadConfig(Section):
    layers: PositiveInt = 1
    dropout: DropoutRate = 0.1
    activation: Literal["relu", "gelu", "silu", "tanh", "sigmoid"] = "relu"
    """Between its layers."""


class PunctuationModelConfig(Section):
    encoder: BertConfig = BertConfig()
    mark_head: HeadConfig = HeadConfig()
    case_head: HeadConfig = HeadConfig()
    mark_token: Literal["first", "last"] = "last"
    """Which of a word's tokens gives the mark after it. The first gives its case."""
