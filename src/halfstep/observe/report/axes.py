"""Axes that end at round numbers."""

import math
from dataclasses import dataclass

import numpy as np

from halfstep.observe.report.series import Numbers

LOG_RATIO = 12
"""Values that span more than this factor get a logarithmic axis."""

_LARGEST = 1e300  # so that differences do not overflow


@dataclass(frozen=True)
class Axis:
    low: float
    high: float
    ticks: list[float]
    is_log: bool = False

    def place(self, values: Numbers | list[float]) -> Numbers:
        """From 0 at the low end to 1 at the high end."""
        scaled = np.clip([self.low, self.high, *values], self.low, self.high)
        scaled = np.log10(scaled) if self.is_log else scaled
        return (scaled[2:] - scaled[0]) / (scaled[1] - scaled[0])


def step_axis(last_step: float) -> Axis:
    end = max(last_step, 1)
    gap = max(_round_gap(end / 5), 1)
    return Axis(0, end, [gap * count for count in range(int(end // gap) + 1)])


def value_axis(low: float, high: float, from_zero: bool) -> Axis:
    low, high = (min(max(end, -_LARGEST), _LARGEST) for end in (low, high))
    if not from_zero and low > 1 / _LARGEST and high > LOG_RATIO * low:
        return _log_axis(low, high)
    if from_zero or 0 <= low < high / 3:
        low = min(low, 0)
    # Labels have three or four digits, so a narrower range would repeat them.
    if high - low < (least := max(abs(low), abs(high)) / 25) or high - low < 1 / _LARGEST:
        margin = least if least > 1 / _LARGEST else 1
        low, high = (max(low - margin, 0) if low >= 0 else low - margin), high + margin
    gap = _round_gap((high - low) / 5)
    counts = range(math.floor(low / gap + 1e-9), math.ceil(high / gap - 1e-9) + 1)
    return Axis(counts[0] * gap, counts[-1] * gap, [count * gap for count in counts])


def _log_axis(low: float, high: float) -> Axis:
    powers = range(math.floor(math.log10(low)) - 1, math.ceil(math.log10(high)) + 2)
    factors = (1, 2, 5) if high / low < 45 else (1, 3) if high / low < 300 else (1,)
    ticks = [factor * 10.0**power for power in powers for factor in factors]
    # Curves settle at the low end, so it gets a label if one is near.
    low = max((tick for tick in ticks if low / 2 <= tick <= low), default=low / 1.15)
    high *= 1.15
    ticks = [tick for tick in ticks if low <= tick <= high]
    return Axis(low, high, ticks[:: math.ceil(len(ticks) / 6)], is_log=True)


def _round_gap(least: float) -> float:
    power = 10.0 ** math.floor(math.log10(least))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= least * (1 - 1e-9))
