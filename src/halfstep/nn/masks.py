"""SpecAugment. Masks are drawn on the host, from the micro-batch's own generator."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.config.augment import MaskConfig


@dataclass(frozen=True)
class Masks:
    """Pairs of a [frames, mels] selection and the value to put there."""

    fills: list[tuple[Tensor, float]]

    def apply(self, features: Tensor) -> Tensor:
        for selection, value in self.fills:
            features = features.masked_fill(selection.to(features.device, non_blocking=True), value)
        return features


def draw_masks(config: MaskConfig, lengths: Sequence[int], mels: int, rng: np.random.Generator) -> Masks:
    def spans(count: int, widest: float, size: int) -> list[slice]:
        widths = (rng.random(count) * min(widest, size)).astype(int)
        starts = (rng.random(count) * (size - widths + 1)).astype(int)
        return [slice(start, start + width) for start, width in zip(starts, widths, strict=True)]

    rectangles, bands = np.zeros((2, sum(lengths), mels), bool)
    ends = np.cumsum(lengths)[:-1]
    for own_rectangles, own_bands in zip(np.split(rectangles, ends), np.split(bands, ends), strict=True):
        frames = len(own_bands)
        # A rectangle's sides can reach their limits, and a band stays below its own, as in NeMo.
        times = spans(config.rect_masks, config.rect_time + 1, frames)
        for time, frequencies in zip(
            times, spans(config.rect_masks, config.rect_freq + 1, mels), strict=True
        ):
            own_rectangles[time, frequencies] = True
        time_width = config.time_width * frames if isinstance(config.time_width, float) else config.time_width
        for time in spans(config.time_masks, time_width, frames):
            own_bands[time] = True
        for frequencies in spans(config.freq_masks, config.freq_width, mels):
            own_bands[:, frequencies] = True
    fills = [(rectangles, 0.0), (bands, config.value)]
    return Masks([(torch.from_numpy(selection), value) for selection, value in fills if selection.any()])
