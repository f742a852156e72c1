"""Augmenting waveforms."""

import numpy as np

from halfstep.config.augment import AugmentConfig
from halfstep.data.audio import stretch
from halfstep.data.decoders import Samples


class WaveAugmenter:
    """Everything random comes from the generator that is passed in. Loader threads share one augmenter."""

    def __init__(self, config: AugmentConfig, sample_rate: int) -> None:
        self.config, self.sample_rate = config, sample_rate

    def apply(self, wave: Samples, rng: np.random.Generator) -> Samples:
        factor = self._draw_stretch(rng)
        return wave if factor == 1 else stretch(wave, factor, self.sample_rate)

    def _draw_stretch(self, rng: np.random.Generator) -> float:
        speed = self.config.speed
        if speed is None or rng.random() >= speed.probability:
            return 1.0
        if speed.choices:
            return round(
                float(rng.choice(np.linspace(speed.min_stretch, speed.max_stretch, speed.choices))), 6
            )
        return speed.min_stretch + rng.random() * (speed.max_stretch - speed.min_stretch)
