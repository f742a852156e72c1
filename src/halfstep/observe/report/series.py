"""`metrics.jsonl` as one series for each key, and the thinning of long ones."""

import codecs
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pydantic_core import from_json

Numbers = NDArray[np.float64]

_CHUNK_BYTES = 1 << 18


@dataclass(frozen=True)
class Series:
    steps: Numbers
    """In rising order."""
    values: Numbers
    """All finite."""
    gaps: Numbers
    """The steps whose value was not finite."""

    def thinned(self, parts: int) -> "Series":
        """The ends, and the lowest and highest point of each part, so that no spike is lost."""
        kept = list(range(min(len(self.steps), 2 * parts + 1)))
        if len(self.steps) > 2 * parts:
            kept = [0, len(self.steps) - 1]
            for start, end in pairwise(_edges(len(self.steps), parts).tolist()):
                part = self.values[start:end]
                kept += [start + int(part.argmin()), start + int(part.argmax())]
        kept = sorted(set(kept))
        gaps = self.gaps
        if len(gaps) > parts:
            gaps = gaps[np.unique((gaps - gaps[0]) * parts // max(np.ptp(gaps), 1), return_index=True)[1]]
        return Series(self.steps[kept], self.values[kept], gaps)

    def trend(self, parts: int) -> "Series":
        """The median of each part."""
        spans = list(pairwise(_edges(len(self.steps), parts).tolist()))
        steps = [(self.steps[start] + self.steps[end - 1]) / 2 for start, end in spans]
        medians = [np.sort(self.values[start:end])[(end - start) // 2] for start, end in spans]
        return Series(np.array(steps), np.array(medians), self.gaps[:0])


def _edges(count: int, parts: int) -> NDArray[np.int64]:
    return np.arange(parts + 1) * count // parts


def read_series(path: Path) -> tuple[dict[str, Series], int]:
    """The numeric keys in the order of their first rows, and the count of lines that are not rows."""
    pieces: defaultdict[str, list[tuple[Numbers, Numbers]]] = defaultdict(list)
    unread = 0
    with path.open("rb") as file:
        while lines := file.readlines(_CHUNK_BYTES):
            alike: defaultdict[tuple[str, ...], list[list[Any]]] = defaultdict(list)
            for row in _parsed(lines):
                if (
                    isinstance(row, dict)
                    and type(row.get("step")) in (int, float)
                    and 0 <= row["step"] < 1e15
                ):
                    alike[tuple(row)].append([*row.values()])
                else:
                    unread += 1
            for keys, rows in alike.items():
                for key, steps, values in _columns(keys, rows):
                    pieces[key].append((steps, values))
    return {key: _joined(pieces.pop(key)) for key in list(pieces) if key != "step"}, unread


def _parsed(lines: list[bytes]) -> Iterator[Any]:
    """None for a line that is not JSON."""
    with suppress(ValueError):
        yield from from_json(b"[" + b",".join(lines) + b"]")
        return
    for line in filter(bytes.strip, lines):
        try:
            yield from_json(line.removeprefix(codecs.BOM_UTF8))
        except ValueError:
            yield None


def _columns(keys: tuple[str, ...], rows: list[list[Any]]) -> Iterator[tuple[str, Numbers, Numbers]]:
    """Null becomes NaN. A key with text or lists for values is not a curve."""
    steps = np.array([row[keys.index("step")] for row in rows], np.float64)
    table = _numbers(rows, dimensions=2)
    for place, key in enumerate(keys):
        column = _numbers([row[place] for row in rows], dimensions=1) if table is None else table[:, place]
        if column is not None:
            yield key, steps, column.copy()


def _numbers(values: list[Any], dimensions: int) -> Numbers | None:
    try:
        array = np.array(values, np.float64)
    except (ValueError, TypeError, OverflowError):
        return None
    return array if array.ndim == dimensions else None


def _joined(pieces: list[tuple[Numbers, Numbers]]) -> Series:
    steps, values = (np.concatenate(part) for part in zip(*pieces, strict=True))
    order = np.argsort(steps, kind="stable")
    steps, values = steps[order], values[order]
    finite = np.isfinite(values)
    return Series(steps[finite], values[finite], steps[~finite])
