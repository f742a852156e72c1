"""The config of a run that trains a language model."""

import math
from string import Formatter
from typing import Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt, field_validator

from halfstep.config.schema import Probability, Section
from halfstep.config.training import OptimizerConfig, TrainingConfig
from halfstep.data.text.config import Blend, TextReading
from halfstep.models.gpt.config import GptConfig


class CorpusSplit(Section):
    sources: list[str] = Field(default_factory=list)
    """Text, JSON lines or prepared tokens.

    To blend them, put a weight before each: [0.7, web, 0.3, books].
    """
    limit_batches: NonNegativeInt | Probability | None = None
    """A whole number limits the batches per device (global batches, with `global_batch`).

    A fraction is a share of all batches.
    """

    @field_validator("sources", mode="before")
    @classmethod
    def _as_list(cls, sources: object) -> object:
        if isinstance(sources, list):
            return [str(each) if isinstance(each, int | float) else each for each in sources]
        return [] if sources is None else [sources]

    @field_validator("sources")
    @classmethod
    def _check_weights(cls, sources: list[str]) -> list[str]:
        paths, weights = Blend.of(sources)
        if weights and len(paths) != len(weights):
            raise ValueError("a blend has one weight before each path, as in [0.7, web, 0.3, books]")
        if weights and not (min(weights) >= 0 and 0 < sum(weights) < math.inf):
            raise ValueError("the weights of a blend must be 0 or more, and not all 0")
        return sources


class CorpusTrainSplit(CorpusSplit):
    batch_size: PositiveInt = 8
    """Sequences per micro-batch, in training and validation."""
    global_batch: PositiveInt | None = None
    """Sequences per optimizer step, regardless of `trainer.devices` and `trainer.accumulate`."""
    rampup: tuple[PositiveInt, PositiveInt, PositiveInt] | None = None
    """`[start, increment, samples]`: a step has `start` sequences at first, and grows to the global batch."""


class ExampleFormat(Section):
    """How JSON lines become the examples of supervised fine-tuning."""

    template: str | None = None
    """Joins a line's fields, of which the last is the response, as in `"Q: {question} A: {answer}"`.

    The default is `"{input} {output}"`, or `"{prompt}{completion}"` for lines with those fields.
    """
    chat_template: str | None = None
    """A Jinja template for lines of `messages`, which replaces the model's own."""
    response_only: bool = True
    """Compute the loss on the responses only."""
    add_start: bool | None = None
    """Put the start token before each prompt. The default is what the model's tokenizer does."""
    add_end: bool = True
    """Put the end token after each response."""
    truncate: list[str] | None = None
    """The fields of which the longest is shortened if an example exceeds `data.length`.

    The default is all fields of the prompt.
    """
    truncate_side: Literal["left", "right"] = "right"
    """The end at which that field is shortened."""

    @field_validator("template")
    @classmethod
    def _check_template(cls, template: str | None) -> str | None:
        if template is not None and not [("", None), *Formatter().parse(template)][-1][1]:
            raise ValueError('the template must end with the field of the response, as in "{input} {output}"')
        return template


class LanguageData(Section):
    """The text, and how it is cut into sequences."""

    train: CorpusTrainSplit = CorpusTrainSplit()
    """The training data."""
    val: CorpusSplit = CorpusSplit()
    """The validation data, evaluated during training."""
    test: CorpusSplit = CorpusSplit()
    """The test data, evaluated once after training."""
    split: tuple[NonNegativeFloat, NonNegativeFloat, NonNegativeFloat] = (98, 2, 0)
    """How each training source is divided into training, validation and test data.

    A split with its own sources takes no share.
    """
    length: PositiveInt | None = None
    """Tokens per sequence. The default is the model's context, which is also the limit."""
    text: TextReading = TextReading()
    examples: ExampleFormat | None = None
    """Fine-tune on examples instead of running text. The fields of the first training line switch it on."""
    reset_positions: bool = False
    """Restart positions from 0 after the end of a document."""
    reset_attention: bool = False
    """Prevent attention across document boundaries."""
    mask_ends: bool = False
    """Exclude from the loss the prediction that follows an end-of-document token."""
    workers: NonNegativeInt | None = None
    """Data loader threads per process."""

    @field_validator("split")
    @classmethod
    def _check_split(cls, shares: tuple[float, float, float]) -> tuple[float, float, float]:
        if not shares[0]:
            raise ValueError("the first share, which is for training, must be above 0")
        return shares


class LanguageOptimizerConfig(OptimizerConfig):
    decay_vectors: bool = False
    """Apply weight decay to biases and norm weights too."""


class LanguageConfig(TrainingConfig):
    """A language model that predicts the next token."""

    task: Literal["language"] = "language"
    """Selects this task."""
    init: str | None = None
    """A trained GPT to start from. It decides the architecture and the tokenizer."""
    model: GptConfig = GptConfig()
    tokenizer: str | None = None
    """`characters`, `gpt2`, a file, a folder or a repository. Prepared tokens must come from the same one."""
    default_tokenizer: str = "gpt2"
    """The tokenizer to use if neither `tokenizer`, `init` nor prepared tokens decide."""
    data: LanguageData = LanguageData()
    optimizer: LanguageOptimizerConfig = LanguageOptimizerConfig()
    """The same as for every task, except for the default of `decay_vectors`."""

    flag_keys = {  # noqa: RUF012
        "data.train.manifests": "data.train.sources",
        "data.val.manifests": "data.val.sources",
        **dict.fromkeys(["data.train.global_batch_seconds", "vocabulary.learn", "model.features.edges"]),
    }

    @property
    def length(self) -> int:
        return self.data.length or self.model.context

    @property
    def global_batch(self) -> int:
        train = self.data.train
        return train.global_batch or train.batch_size * self.trainer.devices * self.trainer.accumulate
