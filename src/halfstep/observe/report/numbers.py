"""Numbers as a reader wants them."""

from collections.abc import Sequence

_PREFIXES = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"))
# From how many seconds on each is used, and how many it holds.
_TIME_UNITS = (
    (6000, 3600, "h"),
    (120, 60, "min"),
    (0.9995, 1, "s"),
    (9.995e-4, 1e-3, "ms"),
    (1e-9, 1e-6, "µs"),
)


def plain(value: float) -> str:
    """`0.001234`, `12.35`, `12,346`, `1.2e-5`."""
    if 1000 <= abs(value) < 1e9:
        return f"{value:,.0f}"
    return f"{value:.4g}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def brief(value: float) -> str:
    """Three digits, for a measured speed."""
    return plain(value if abs(value) >= 1000 else float(f"{value:.3g}"))


def percent(value: float) -> str:
    return f"{brief(100 * value)}%"


def share(value: float) -> str:
    """With one decimal, so that a column lines up."""
    return f"{value:.1%}"


def prefixed(value: float, unit: str) -> str:
    """`1.25 GB`."""
    size, prefix = next((step for step in _PREFIXES if abs(value) >= step[0] * 0.9995), (1, ""))
    return f"{brief(value / size)} {prefix}{unit}"


def memory(value: float) -> str:
    return prefixed(value, "B")


def duration(seconds: float) -> str:
    """`350 µs`, `12.5 ms`, `42 s`, `3.33 min`, `26.1 h`."""
    size, unit = next(((size, unit) for least, size, unit in _TIME_UNITS if seconds >= least), (1, "s"))
    return f"{brief(seconds / size)} {unit}"


def step_labels(steps: Sequence[float]) -> list[str]:
    """All in the same unit: `0`, `50k`, `100k`."""
    size, suffix = (1e6, "M") if steps[-1] >= 2e6 else (1e3, "k") if steps[-1] >= 1e4 else (1, "")
    return [f"{step / size:,g}{suffix}" if step else "0" for step in steps]
