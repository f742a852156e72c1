"""The chunked reader: many recordings as one stream of windows, decoded in the background."""

import sys
from collections.abc import Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import timedelta
from itertools import repeat

from torch import Tensor

from halfstep.data.audio.corpus import cut_short_warning, is_cut_short
from halfstep.data.audio.decoders import Samples
from halfstep.data.audio.io import Recording
from halfstep.data.audio.manifest import Utterance
from halfstep.data.audio.sources import stream_utterance
from halfstep.data.loader import prefetched
from halfstep.errors import AudioError
from halfstep.messages import counted, note, progress_bar, warn
from halfstep.tasks.asr.longform import Window, Windowing, in_windows, loudness

_SPARE_FRAMES = 4
"""An encoder's padding can give a few more frames than the samples fill."""


@dataclass(frozen=True, slots=True)
class AudioChunk:
    """A window of an utterance, or the error that ends it."""

    utterance: Utterance
    window: Window | AudioError
    seconds: float = 0.0
    """The duration of the utterance up to the end of this window."""
    source: Recording | None = None
    """The block that was decoded last, which has the file's sample rate, channels and length."""

    @property
    def is_last(self) -> bool:
        return isinstance(self.window, AudioError) or self.window.cut is None

    @property
    def expected_seconds(self) -> float | None:
        file_seconds = self.source.source_seconds if self.source else None
        return self.utterance.duration or (file_seconds and file_seconds - self.utterance.offset)


EncodedBatch = tuple[list[AudioChunk], list[Tensor]]
"""Chunks, and the frames of those that hold audio."""


def read_chunks(utterance: Utterance, windowing: Windowing, channel: int | None) -> Iterator[AudioChunk]:
    """Reads one utterance in windows."""
    source, rate, hop = None, windowing.rate, windowing.hop

    def blocks() -> Iterator[Samples]:
        nonlocal source
        for source in stream_utterance(utterance, rate, channel):
            yield source.samples

    try:
        for window in in_windows(blocks(), windowing):
            seconds = (window.start * hop + len(window.samples)) / rate
            levels = loudness(window.samples, hop, len(window.samples) // hop + _SPARE_FRAMES)
            yield AudioChunk(utterance, replace(window, levels=levels), seconds, source)
    except AudioError as error:
        # Without its traceback, the error keeps no samples alive.
        yield AudioChunk(utterance, AudioError(*error.args))


def read_all_chunks(
    utterances: Iterable[Utterance], windowing: Windowing, channel: int | None, workers: int
) -> Iterator[AudioChunk]:
    """Reads many utterances in order, with one note on resampling and one warning on short files."""

    def begin(utterance: Utterance) -> tuple[AudioChunk, Iterator[AudioChunk]]:
        windows = read_chunks(utterance, windowing, channel)
        return next(windows), windows

    rate, has_noted, cut_short = windowing.rate, False, list[str]()
    for chunk, rest in prefetched(begin, utterances, workers, ahead=4 * workers):
        utterance, source = chunk.utterance, chunk.source
        if source and not has_noted:
            channels = source.source_channels
            if has_noted := source.source_rate != rate or (channels > 1 and channel is None):
                how = "averaged to one channel and " * (channel is None)
                note(
                    f"{utterance.path} has {counted(channels, 'channel')} at {source.source_rate} Hz. "
                    f"Such audio is {how}resampled to {rate} Hz."
                )
        if source and is_cut_short(utterance, source.source_seconds):
            cut_short.append(utterance.where if len(cut_short) < 20 else "")  # The rest are only counted.
        yield chunk
        if not chunk.is_last:
            yield from _read_ahead(rest)
    if cut_short:
        warn(cut_short_warning(cut_short))


def _read_ahead(windows: Iterator[AudioChunk]) -> Generator[AudioChunk, None, None]:
    """Prefetches in a single thread, since the windows must be read in order."""
    for chunk in prefetched(lambda _: next(windows, None), repeat(None), workers=1, ahead=8):
        if chunk is None:
            return
        yield chunk


def in_batches(
    stream: Iterable[AudioChunk], most_clips: int, enough_samples: int
) -> Iterator[list[AudioChunk]]:
    batch: list[AudioChunk] = []
    samples = 0
    for chunk in stream:
        batch.append(chunk)
        samples += len(chunk.window.samples) if isinstance(chunk.window, Window) else 0
        if len(batch) >= most_clips or samples >= enough_samples:
            yield batch
            batch, samples = [], 0
    if batch:
        yield batch


def merged_batches(batches: Iterable[EncodedBatch], most_clips: int) -> Iterator[EncodedBatch]:
    """Merges batches that ended early for their amount of audio, except within a long recording."""
    chunks: list[AudioChunk] = []
    outputs: list[Tensor] = []
    for batch, frames in batches:
        chunks += batch
        outputs += frames
        if len(chunks) >= most_clips or not batch[-1].is_last:
            yield chunks, outputs
            chunks, outputs = [], []
    if chunks:
        yield chunks, outputs


class TranscriptionProgress:
    """A progress bar that counts recordings, including fractions, and the audio processed."""

    def __init__(self, verb: str, recordings: int, *, is_printed: bool = False) -> None:
        """`is_printed` says that the caller prints results, for which a terminal's bar must be hidden."""
        self._bar, self._verb = progress_bar(), verb
        self._task = self._bar.add_task(verb, total=recordings)
        self._shares_terminal = is_printed and sys.stdout is not None and sys.stdout.isatty()
        self._recordings, self._seconds = 0, 0.0

    def __enter__(self) -> "TranscriptionProgress":
        self._show(not self._shares_terminal)
        return self

    def __exit__(self, *exception: object) -> None:
        self._show(False)

    def advance(self, chunk: AudioChunk) -> None:
        if self._bar.disable:
            return
        seconds, share = self._seconds + chunk.seconds, 0.0
        if chunk.is_last:
            self._recordings, self._seconds = self._recordings + 1, seconds
        elif chunk.expected_seconds:
            share = min(chunk.seconds / chunk.expected_seconds, 0.99)
        description = f"{self._verb}: {timedelta(seconds=round(seconds))} of audio"
        self._bar.update(self._task, completed=self._recordings + share, description=description)
        if self._shares_terminal:
            self._show(not chunk.is_last)

    def _show(self, wanted: bool) -> None:
        if not self._bar.disable and wanted != self._bar.live.is_started:
            (self._bar.start if wanted else self._bar.stop)()
