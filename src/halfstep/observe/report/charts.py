"""The curves: which keys share a chart, and where their points go."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from halfstep.observe.report.axes import Axis, step_axis, value_axis
from halfstep.observe.report.numbers import step_labels
from halfstep.observe.report.quantities import meaning, quantity, rank
from halfstep.observe.report.runs import Run
from halfstep.observe.report.series import Series

SIZE = 1000
"""The width and height of a chart in its own units. The page stretches it."""
PARTS = 250
"""A long curve keeps two points of each."""
TREND_PARTS = 80
MOST_DOTS = 30


class Curve(NamedTuple):
    key: str
    label: str
    colour: int | None
    """None for a bound, such as chance."""
    series: Series


@dataclass(frozen=True)
class Line:
    curve: Curve
    points: list[str]
    trend: list[str]
    """Of a noisy curve, which is then drawn faintly behind it."""
    gaps: list[float]
    readings: dict[str, list[int] | list[str]]
    """The step and the value of each point, for the read-out."""

    @property
    def has_dots(self) -> bool:
        return len(self.points) <= (1 if self.curve.colour is None else MOST_DOTS)


@dataclass(frozen=True)
class Chart:
    title: str
    is_speed: bool
    is_log: bool
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    lines: list[Line]

    @property
    def not_finite(self) -> int:
        return sum(len(line.curve.series.gaps) for line in self.lines)


def draw_charts(runs: Sequence[Run]) -> tuple[list[Chart], list[str]]:
    """The charts, and the titles of those left out because they are zero throughout."""
    x = step_axis(max(run.step for run in runs))
    charts, zero = [], []
    for (metric, title), curves in sorted(_grouped(runs).items(), key=lambda item: rank(item[0][0])):
        is_zero = not any(curve.series.values.any() or len(curve.series.gaps) for curve in curves)
        if is_zero and not quantity(metric).better:
            zero.append(title)
        else:
            charts.append(_chart(metric, title, curves, x))
    return charts, zero


def _grouped(runs: Sequence[Run]) -> dict[tuple[str, str], list[Curve]]:
    """One run's splits share a chart. Where colour stands for the run, each split has its own."""
    keys = dict.fromkeys(key for run in runs for key in run.series)
    meanings = {
        key: meaning(key, keys)
        for key in keys
        if key != "epoch" and not key.startswith(("test_", "consumed_"))
    }
    measured = {key: meant for key, meant in meanings.items() if not meant.is_bound}
    splits = list(dict.fromkeys(["training", *(meant.label for meant in measured.values())]))
    groups: defaultdict[tuple[str, str], list[Curve]] = defaultdict(list)
    for key, (metric, split, _) in measured.items():
        title = quantity(metric).title
        if len(runs) > 1 and sum(other.metric == metric for other in measured.values()) > 1:
            title = f"{title}: {split}"
        for number, run in enumerate(runs):
            if key in run.series:
                label, colour = (run.label, number) if len(runs) > 1 else (split, splits.index(split))
                groups[metric, title].append(Curve(key, label, colour, run.series[key]))
    for (metric, _), curves in groups.items():
        bounds = [key for key, meant in meanings.items() if meant.is_bound and meant.metric == metric]
        for run in runs:
            if bound := next((key for key in bounds if key in run.series), None):
                label = meanings[bound].label + (f", {run.label}" if len(runs) > 1 else "")
                curves.append(Curve(bound, label, None, run.series[bound]))
    return groups


def _chart(metric: str, title: str, curves: list[Curve], x: Axis) -> Chart:
    kind = quantity(metric)
    thinned = [curve.series.thinned(PARTS) for curve in curves]
    values = np.concatenate([series.values for series in thinned])
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    y = value_axis(low, high, kind.from_zero)
    lines = [
        Line(
            curve,
            _points(shown, x, y),
            _points(_trend(curve.series), x, y) if _is_noisy(shown, y) else [],
            (x.place(shown.gaps) * SIZE).round(1).tolist(),
            {
                "steps": shown.steps.astype(int).tolist(),
                "values": [kind.spell(value) for value in shown.values.tolist()],
            },
        )
        for curve, shown in zip(curves, thinned, strict=True)
    ]
    x_ticks, y_ticks = _ticks(x, step_labels(x.ticks)), _ticks(y, [kind.spell(tick) for tick in y.ticks])
    return Chart(title, kind.is_speed, y.is_log, x_ticks, y_ticks, lines)


def _trend(series: Series) -> Series:
    return series.trend(min(TREND_PARTS, len(series.steps) // 5))


def _is_noisy(series: Series, y: Axis) -> bool:
    """Whether the line travels the chart's height more than three times over."""
    return len(series.steps) >= 100 and bool(np.abs(np.diff(y.place(series.values))).sum() > 3)


def _points(series: Series, x: Axis, y: Axis) -> list[str]:
    across, down = x.place(series.steps) * SIZE, (1 - y.place(series.values)) * SIZE
    return [f"{left:.1f},{top:.0f}" for left, top in zip(across.tolist(), down.tolist(), strict=True)]


def _ticks(axis: Axis, labels: list[str]) -> list[tuple[float, str]]:
    """Each label with its place, in percent."""
    return list(zip((100 * axis.place(axis.ticks)).round(2).tolist(), labels, strict=True))
