"""Settings of the speech that a run trains, validates and tests on."""

from typing import Annotated

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from halfstep.config.section import Probability, Section


class SpeechSplit(Section):
    manifests: list[str] = Field(default_factory=list)
    batch_size: PositiveInt = 32
    """Utterances in a micro-batch."""
    min_duration: NonNegativeFloat | None = None
    max_duration: PositiveFloat | None = None
    max_clips: PositiveInt | None = None
    """Use only the first clips that pass the duration limits."""
    trim_silence: bool = False
    """Cut off both ends where they are 60 dB below the loudest part."""
    channel: NonNegativeInt | None = None
    """The channel to use; all are averaged if absent."""
    limit_batches: NonNegativeInt | Probability | None = None
    """Batches for each device in an epoch if a whole number, else the share of the epoch."""


class TrainSplit(SpeechSplit):
    shuffle: bool = True
    drop_last: bool = False
    """Leave out an epoch's short last micro-batch."""


class SpeechData(Section):
    train: TrainSplit = TrainSplit()
    val: SpeechSplit = SpeechSplit()
    test: SpeechSplit = SpeechSplit()
    """Scored once, after training."""
    hold_out: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the training clips to validate on when `val` has no manifest."""
    workers: NonNegativeInt | None = None
    """Threads that decode audio, at most one for each core. They never change a result."""
    clean_up_scoring: bool = True
    """Ignore case and punctuation when comparing transcripts."""
