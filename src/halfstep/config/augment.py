"""Settings of the augmentation of speech."""

from typing import Annotated, Literal, get_args

from pydantic import BeforeValidator, Discriminator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from halfstep.config.section import Probability, Section

Decibels = Annotated[float, Field(ge=-200, le=200)]
Seconds = Annotated[float, Field(ge=0, le=600)]
Codec = Literal["g711", "ogg"]


class MaskConfig(Section):
    """SpecAugment. Each mask's size is drawn up to its width, and shrinks to fit a short clip."""

    freq_masks: NonNegativeInt = 0
    freq_width: NonNegativeInt = 10
    time_masks: NonNegativeInt = 0
    time_width: NonNegativeInt | Probability = 10
    """In frames if a whole number, else as a share of the clip."""
    rect_masks: NonNegativeInt = 0
    rect_freq: NonNegativeInt = 20
    rect_time: NonNegativeInt = 5
    value: float = 0.0
    """What frequency and time masks are filled with; rectangles are filled with zero."""


class Effect(Section):
    """A change to the waveform. Whatever has a `min_` and a `max_` is drawn evenly between the two."""

    probability: Probability = 1.0


class SpeedConfig(Effect):
    """Speed perturbation: a clip is resampled to a drawn multiple of its length."""

    kind: Literal["speed"] = "speed"
    min_stretch: PositiveFloat = 0.9
    max_stretch: PositiveFloat = 1.1
    choices: NonNegativeInt = 5
    """How many evenly spaced stretches to draw from; 0 draws from the whole range."""


class GainConfig(Effect):
    kind: Literal["gain"] = "gain"
    min_db: Decibels = -10.0
    max_db: Decibels = 10.0


class ShiftConfig(Effect):
    """The sound moves earlier, or later for a negative time, and the clip keeps its length."""

    kind: Literal["shift"] = "shift"
    min_ms: float = -5.0
    max_ms: float = 5.0


class PadConfig(Effect):
    """Silence is added before and after the clip."""

    kind: Literal["pad"] = "pad"
    min_start_seconds: Seconds = 0.0
    max_start_seconds: Seconds = 0.0
    min_end_seconds: Seconds = 0.0
    max_end_seconds: Seconds = 0.0
    value: Annotated[float, Field(ge=-1, le=1)] = 0.0


class WhiteNoiseConfig(Effect):
    """The level is relative to full scale, and rounded down to whole decibels."""

    kind: Literal["white_noise"] = "white_noise"
    min_db: Decibels = -90.0
    max_db: Decibels = -46.0


class TranscodeConfig(Effect):
    """The clip is encoded with one of the codecs and decoded again."""

    kind: Literal["transcode"] = "transcode"
    codecs: list[Codec] = Field(default=list(get_args(Codec)), min_length=1)


class Sounds(Section):
    """Recordings of noise or of impulse responses, each as likely to be drawn as any other."""

    manifests: list[str] = Field(min_length=1)
    tars: list[str] = Field(default_factory=list)
    """The archives that hold the recordings, unless they lie beside a tarred manifest."""


class Noises(Sounds):
    min_snr_db: Decibels = 10.0
    max_snr_db: Decibels = 50.0


class NoiseConfig(Noises, Effect):
    """A drawn stretch of a noise is added. A noise shorter than the clip lies somewhere within it."""

    kind: Literal["noise"] = "noise"
    max_gain_db: float = 300.0
    """The most that a quiet noise is amplified."""
    fill: bool = False
    """Follow a short noise with others to the clip's end, and measure each only where it is used."""


class LoopedNoiseConfig(Noises, Effect):
    """A noise is added from its start, and repeated to the clip's end."""

    kind: Literal["looped_noise"] = "looped_noise"
    snr_choices_db: list[Decibels] = Field(default_factory=list)
    """Ratios to draw from in place of the range."""
    level_db: Decibels | None = None
    """The level that the speech is brought to first, relative to full scale."""


class ImpulseConfig(Sounds, Effect):
    """The clip is convolved with an impulse response, cut to its length and scaled to a peak of 1."""

    kind: Literal["impulse"] = "impulse"
    remove_offset: bool = False
    """Subtract the response's mean."""
    remove_delay: bool = False
    """Move the result earlier by the time to the response's peak."""


class RoomNoises(Noises):
    source_rate: PositiveInt = 16000
    """These are for clips recorded at this rate. A rate that has none takes those of the highest."""


class RoomConfig(Effect):
    """Reverberation, then short bursts of a foreground noise, then a background noise."""

    kind: Literal["room"] = "room"
    impulses: Sounds | None = None
    impulse_probability: Probability = 0.5
    foreground: list[RoomNoises] = Field(default_factory=list)
    foreground_probability: Probability = 1.0
    max_bursts: Annotated[int, Field(ge=1, le=1000)] = 5
    max_burst_seconds: Seconds = 2.0
    reverberate_foreground: bool = False
    background: list[RoomNoises] = Field(default_factory=list)
    background_probability: Probability = 1.0


AnyEffect = (
    SpeedConfig
    | GainConfig
    | ShiftConfig
    | PadConfig
    | WhiteNoiseConfig
    | TranscodeConfig
    | NoiseConfig
    | LoopedNoiseConfig
    | ImpulseConfig
    | RoomConfig
)


def _check_kind(effect: object) -> object:
    kinds = [known.model_fields["kind"].default for known in get_args(AnyEffect)]
    if isinstance(effect, dict) and effect.get("kind") not in kinds:
        raise ValueError(f"its kind must be one of {', '.join(kinds)}")
    return effect


class AugmentConfig(Section):
    masks: MaskConfig = MaskConfig()
    speed: SpeedConfig | None = None
    effects: list[Annotated[AnyEffect, Discriminator("kind"), BeforeValidator(_check_kind)]] = Field(
        default_factory=list
    )
    """They follow `speed`, in this order."""
