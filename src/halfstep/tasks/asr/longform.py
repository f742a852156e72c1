"""Long recordings: cutting them into overlapping windows, and merging the windows' frames."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import zip_longest
from numbers import Real

import numpy as np
import torch
from torch import Tensor

from halfstep.data.audio.decoders import Samples
from halfstep.errors import UserError
from halfstep.kernels.layout import PackedLayout
from halfstep.tasks.asr.decoding import Decoder, Hypothesis

_WHOLE_SECONDS = 60
SHORT_PAUSE_SECONDS = 0.4  # Longer than the silence inside a word, as before a "t".
_LONG_PAUSE_SECONDS, _PAUSE_DECIBELS = 0.8, 25
_MAX_SECONDS = 86_400
_STEADY_SECONDS, _STEADY_DECIBELS = 0.08, 1.5
_DIGITAL_SILENCE_DECIBELS = -99


@dataclass(frozen=True, slots=True)
class Windowing:
    """How one model's recordings are cut."""

    rate: int
    hop: int
    """The number of samples in an encoder frame."""
    window: float = 12
    """The most seconds between two cuts."""
    context: float = 1
    """The seconds beyond each cut that the encoder also sees."""
    whole: float = _WHOLE_SECONDS
    """A recording of up to this many seconds is not cut."""
    cuts_at_long_pauses: bool = False
    """Whether a window ends at its first long pause, however short that makes it."""

    def with_options(self, window: float | None, context: float | None) -> "Windowing":
        """Applies a user's settings. A window that was asked for also applies to short recordings."""
        for name, seconds, least in (("window", window, 1), ("context", context, 0)):
            if seconds is not None and not (isinstance(seconds, Real) and least <= seconds <= _MAX_SECONDS):
                raise UserError(
                    f"{name} is {seconds!r}; it must be from {least} to {_MAX_SECONDS:,} seconds."
                )
        context = self.context if context is None else context
        return replace(self, window=window or self.window, context=context, whole=window or self.whole)

    def frames(self, seconds: float) -> int:
        """Returns at least two, since an encoder without padding gives no frame for a window's very end."""
        return max(2, round(seconds * self.rate / self.hop))


@dataclass(frozen=True, slots=True)
class Window:
    samples: Samples
    start: int = 0
    """The frame of the recording at which the window begins."""
    cut: int | None = None
    """The frame around which the next window should take over, or None for the last window."""
    levels: Samples | None = None
    """The loudness of each frame, if a loader's thread has measured it."""


def loudness(samples: Samples, hop: int, frames: int) -> Samples:
    """Returns the power of each frame of `hop` samples, in decibels."""
    whole = min(frames, len(samples) // hop)
    power = np.zeros(frames, np.float32)
    with np.errstate(over="ignore"):
        rows = samples[: whole * hop].reshape(whole, hop)
        centered = rows - np.einsum("ij->i", rows)[:, None] / hop  # `var` takes three times as long
        power[:whole] = np.einsum("ij,ij->i", centered, centered) / hop
    return 10 * np.log10(power.clip(1e-10, 1e10))


def is_steady(samples: Samples, rate: int) -> bool:
    """Detects silence, hiss or hum. Speech changes the level even under noise that is 10 dB louder."""
    hop = round(_STEADY_SECONDS * rate)
    frames = len(samples) // hop - 1
    if frames < 4:
        return not samples.any()
    # The differences leave out low frequencies, whose hum could hide a faint voice.
    for signal in (samples, np.diff(samples)):
        levels = loudness(signal, hop, frames)
        levels = levels[levels > _DIGITAL_SILENCE_DECIBELS]
        if len(levels) and levels.max() - np.quantile(levels, 0.1) > _STEADY_DECIBELS:
            return False
    return True


def _first_long_pause(levels: Samples, length: int) -> int | None:
    """Returns the frame at which `length` quiet frames first follow at least as many loud ones."""
    is_loud = levels > np.quantile(levels, 0.9) - _PAUSE_DECIBELS
    loud_before = np.cumsum(np.append(0, is_loud))
    starts = loud_before[:-length]
    found = np.flatnonzero((starts >= length) & (loud_before[length:] == starts))
    return int(found[0]) if len(found) else None


def _steady_frames(samples: Samples, windowing: Windowing) -> int:
    """Returns the number of frames of silence or steady noise at the start."""
    hop, rate = windowing.hop, windowing.rate
    lengths = range(windowing.frames(_LONG_PAUSE_SECONDS), len(samples) // hop + 1)
    steady = bisect_left(lengths, True, key=lambda frames: not is_steady(samples[: frames * hop], rate))
    return lengths[steady - 1] - 1 if steady else 0


def in_windows(blocks: Iterable[Samples], windowing: Windowing) -> Iterator[Window]:
    """Cuts audio at its pauses into windows that begin on whole frames, however it arrives in blocks."""
    hop, frames = windowing.hop, windowing.frames
    shortest, longest = frames(windowing.window / 3), frames(windowing.window)
    context, pause = frames(windowing.context), frames(SHORT_PAUSE_SECONDS)
    held = np.empty(0, np.float32)
    start = lead = 0  # In frames: where `held` begins, and how much of it is context.
    # The last window is at least as long as the context, and as the pause that a cut needs.
    reach = (longest + context + max(context, pause)) * hop
    most = max(windowing.whole * windowing.rate, reach)
    for block in blocks:
        held = np.concatenate([held, block]) if len(held) else block
        while len(held) > most:
            first = lead + shortest - pause // 2
            levels = loudness(held[first * hop :], hop, longest - shortest + pause)
            cut = lead + shortest + int(np.convolve(levels, np.ones(pause), "valid").argmin())
            if windowing.cuts_at_long_pauses:
                levels = loudness(held[lead * hop :], hop, longest)
                long_pause = frames(_LONG_PAUSE_SECONDS)
                if (steady := _steady_frames(held[lead * hop :][: longest * hop], windowing)) >= long_pause:
                    cut = lead + steady - pause // 2
                elif (found := _first_long_pause(levels, long_pause)) is not None:
                    cut = lead + found + pause // 2
            # A copy, or each window in a batch would keep all of `held` alive.
            yield Window(held[: (cut + context) * hop].copy(), start, start + cut)
            lead = min(cut, context)
            held, start, most = held[(cut - lead) * hop :], start + cut - lead, lead * hop + reach
    yield Window(held, start)


class ChunkMerger:
    """Merges the frames of one recording's overlapping windows into a single sequence."""

    def __init__(self, decoder: Decoder | None, hop: int) -> None:
        self._decoder, self._hop = decoder, hop
        self._merged = self._cut = 0
        self._overlap: Tensor | None = None
        """The last window's frames from `_merged` on, which the next window may still replace."""
        self.loudness = np.empty(0, np.float32)
        """The power of each frame so far, in decibels."""
        self._boundaries: list[int] = []
        self._silent: set[int] = set()

    def add(self, window: Window, frames: Tensor) -> list[Tensor]:
        """Takes the next window's frames. Returns those that are now final, in one part for each window."""
        levels, boundary, earlier = window.levels, 0, frames[:0]
        if levels is None or len(levels) < len(frames):
            levels = loudness(window.samples, self._hop, len(frames))
        if self._overlap is not None:
            first = max(window.start, self._merged)  # A long context may reach back past the last boundary.
            later = frames[first - window.start :]
            shared = self._overlap[first - self._merged :][: len(later)]
            cut = max(self._cut - first, 0)
            if self._decoder:
                cut = self._decoder.boundary(shared, later[: len(shared)], cut)
            boundary, earlier = first + cut - window.start, self._overlap[: first + cut - self._merged]
            self._boundaries.append(window.start + boundary)
        self._merged, self._cut = window.start + boundary, window.cut or 0
        self.loudness = np.append(self.loudness[: self._merged], levels[boundary : len(frames)])
        self._overlap = frames[boundary:]
        return [earlier] * bool(self._boundaries) + [self._overlap] * (window.cut is None)

    def mark_silent(self) -> None:
        """Notes that the window that was added last holds no speech."""
        self._silent.add(len(self._boundaries))

    def drop_tokens_in_silence(self, hypothesis: Hypothesis) -> None:
        kept = [bisect_right(self._boundaries, start) not in self._silent for start in hypothesis.starts]
        hypothesis.keep(kept)

    def separate_words(self, hypothesis: Hypothesis, space: int, gap: float) -> None:
        """Across a pause of over `gap` frames no window sees both words, so none emits the space."""
        starts, ends = hypothesis.starts, hypothesis.ends
        for boundary in self._boundaries:
            after = bisect_left(starts, boundary)
            if 0 < after < len(starts) and starts[after] - ends[after - 1] > gap:
                hypothesis.insert(after, space, starts[after], starts[after], 1.0)


def extend_by_window(
    decoder: Decoder, hypotheses: Sequence[Hypothesis], parts: Sequence[Sequence[Tensor]]
) -> None:
    """Continues each recording's hypothesis with its parts from `ChunkMerger.add`, in batches."""
    for turn in zip_longest(*parts, fillvalue=torch.empty(0)):
        if not (due := [(each, part) for each, part in zip(hypotheses, turn, strict=True) if len(part)]):
            continue
        for hypothesis, part in due:
            if hypothesis.frames:
                decoder.next_window(hypothesis, part)
        frames = torch.cat([part for _, part in due])
        layout = PackedLayout([len(part) for _, part in due], frames.device)
        decoder.extend([each for each, _ in due], frames, layout)
