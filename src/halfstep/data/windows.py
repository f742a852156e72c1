"""Cutting a long recording into overlapping windows, at its pauses."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from halfstep.data.decoders import Samples

WHOLE_SECONDS = 60
"""A recording up to this length is one window."""
# With their context, windows are as long as the utterances that models are trained on. Longer ones would
# also normalise several speakers together, and cost more attention.
_SHORTEST_SECONDS, _LONGEST_SECONDS = 4, 12
_CONTEXT_SECONDS = 1
_PAUSE_SECONDS = 0.4  # Longer than the silence inside a word, as before a "t".


@dataclass(frozen=True, slots=True)
class Window:
    samples: Samples
    start: int = 0
    """The frame of the recording at which the window begins."""
    cut: int | None = None
    """The frame around which the next window should take over. None if this is the last."""


def loudness(samples: Samples, hop: int, frames: int) -> Samples:
    """Decibels of each frame of `hop` samples."""
    whole = min(frames, len(samples) // hop)
    power = np.zeros(frames, np.float32)
    with np.errstate(over="ignore"):
        power[:whole] = samples[: whole * hop].reshape(whole, hop).var(axis=1)
    return 10 * np.log10(power.clip(1e-10, 1e10))


def in_windows(blocks: Iterable[Samples], rate: int, hop: int) -> Iterator[Window]:
    """Windows begin on a frame of `hop` samples. They depend on the sound alone, not on its blocks."""
    shortest, longest, context, pause = (
        max(2, round(seconds * rate / hop))
        for seconds in (_SHORTEST_SECONDS, _LONGEST_SECONDS, _CONTEXT_SECONDS, _PAUSE_SECONDS)
    )
    held = np.empty(0, np.float32)
    start = lead = 0  # In frames: where `held` begins, and how much of it is context.
    most = WHOLE_SECONDS * rate
    for block in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > most:
            first = lead + shortest - pause // 2
            levels = loudness(held[first * hop :], hop, longest - shortest + pause)
            cut = lead + shortest + int(np.convolve(levels, np.ones(pause), "valid").argmin())
            # A copy, or each window in a batch would keep all of `held` alive.
            yield Window(held[: (cut + context) * hop].copy(), start, start + cut)
            held, start, lead = held[(cut - context) * hop :], start + cut - context, context
            most = (longest + 3 * context) * hop
    yield Window(held, start)
