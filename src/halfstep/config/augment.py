"""Settings of the augmentation of speech."""

from pydantic import NonNegativeInt, PositiveFloat

from halfstep.config.section import Probability, Section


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


class SpeedConfig(Section):
    """Speed perturbation: a clip is resampled to a drawn multiple of its length."""

    probability: Probability = 1.0
    min_stretch: PositiveFloat = 0.9
    max_stretch: PositiveFloat = 1.1
    choices: NonNegativeInt = 5
    """How many evenly spaced stretches to draw from; 0 draws from the whole range."""


class AugmentConfig(Section):
    masks: MaskConfig = MaskConfig()
    speed: SpeedConfig | None = None
