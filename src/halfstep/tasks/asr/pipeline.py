"""From windows of audio to texts: batching, the encoder, merging frames, and the decoders."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from halfstep.data.audio.corpus import located
from halfstep.data.audio.decoders import Samples
from halfstep.data.audio.manifest import Utterance
from halfstep.data.loader import loader_threads
from halfstep.errors import AudioError
from halfstep.kernels.devices import fast_fp32
from halfstep.kernels.layout import PackedLayout
from halfstep.nn.features import Waveform
from halfstep.tasks.asr.alignment.frames import FrameFile
from halfstep.tasks.asr.decoding import Hypothesis
from halfstep.tasks.asr.decoding.greedy import greedy_decoder
from halfstep.tasks.asr.decoding.search import Search
from halfstep.tasks.asr.empty_output import retry_empty
from halfstep.tasks.asr.heads.config import HeadName
from halfstep.tasks.asr.longform import ChunkMerger, Window, Windowing, extend_by_window, is_steady
from halfstep.tasks.asr.model import AsrNetwork
from halfstep.tasks.asr.reader import (
    AudioChunk,
    EncodedBatch,
    TranscriptionProgress,
    in_batches,
    merged_batches,
    read_all_chunks,
    read_chunks,
)
from halfstep.tasks.asr.replicas import Replicas, have_nan
from halfstep.tasks.asr.timestamps import timed_words
from halfstep.tasks.asr.transcript import Transcript

BATCH_SIZE = 32
_XL_WIDTH = 1024
"""Conformers this wide, such as Parakeet, were trained on long clips and gain from longer windows."""
_BATCH_SECONDS = {"cpu": 60, "cuda": 600}
"""A batch also ends at this much audio, which bounds memory and keeps a CPU's work in its cache."""
_MOST_WAVEFORM_SECONDS = 120
"""The first layer of wav2vec 2.0 takes 20 MB of a GPU for each second."""
_WORD_GAP_SECONDS = 0.6


@dataclass(frozen=True)
class Options:
    """The checked arguments of one call."""

    batch_size: int
    channel: int | None
    head: HeadName
    windowing: Windowing
    searches: list[Search]
    """There are several when weights are compared on the same frames."""
    keeps_frames: bool = False


class Decoding:
    """The state of one utterance while its windows are decoded."""

    def __init__(self, options: Options, merger: ChunkMerger) -> None:
        self.options, self.merger = options, merger
        self.hypotheses = [Hypothesis() for _ in options.searches]
        self.texts: list[list[tuple[str, Hypothesis]]] = []
        """At the end, each search's best texts."""
        self.error: str | None = None
        self.utterance, self.seconds = Utterance(""), 0.0
        self.frames = FrameFile() if options.keeps_frames else None


class Pipeline:
    def __init__(self, networks: Sequence[AsrNetwork], dtype: torch.dtype) -> None:
        """The networks are copies of one, on different devices."""
        self.network, self.replicas, self.dtype = networks[0], Replicas(networks, dtype), dtype
        self.sample_rate = self.network.config.features.sample_rate
        self.hop = round(self.network.seconds_per_frame * self.sample_rate)
        self._greedy = {name: greedy_decoder(head) for name, head in self.network.heads.items()}
        seconds = _BATCH_SECONDS[self.replicas.device.type]
        if isinstance(self.network.features, Waveform):
            seconds = min(seconds, _MOST_WAVEFORM_SECONDS)
        self.batch_samples = seconds * self.sample_rate

    def windowing(self, head: HeadName | None) -> Windowing:
        """Chosen on LibriSpeech. A transducer can lose a whole window whose edge cuts through speech."""
        if (head or next(iter(self._greedy))) == "transducer":
            return Windowing(self.sample_rate, self.hop, window=15, context=0, cuts_at_long_pauses=True)
        if self.network.config.encoder.kind == "conformer" and self.network.encoder.width >= _XL_WIDTH:
            return Windowing(self.sample_rate, self.hop, window=30, context=2)
        return Windowing(self.sample_rate, self.hop)

    def frames(self, utterance: Utterance, head: HeadName | None) -> Tensor:
        """Returns the head's frames for a whole utterance, or without a head the encoder's."""
        merger, parts = ChunkMerger(self._greedy[head] if head else None, self.hop), []
        chunks = read_chunks(utterance, self.windowing(head), None)
        for batch, outputs in self.encode_chunks(chunks, BATCH_SIZE, head):
            for chunk in batch:
                if isinstance(chunk.window, AudioError):
                    raise chunk.window
                parts += [part.cpu() for part in merger.add(chunk.window, outputs.pop(0))]
        return torch.cat(parts)

    def decode(
        self, utterances: Iterable[Utterance], options: Options, bar: TranscriptionProgress
    ) -> Iterator[Decoding]:
        """Yields each utterance's finished decoding, in order."""
        workers = loader_threads(self.replicas.device.type)
        chunks = read_all_chunks(utterances, options.windowing, options.channel, workers)
        decoding = self.begin(options)
        for batch, outputs in self.encode_chunks(chunks, options.batch_size, options.head):
            decodings = []
            for chunk in batch:
                decodings.append(decoding)
                decoding = self.begin(options) if chunk.is_last else decoding
            self.advance(decodings, batch, outputs)
            for chunk, each in zip(batch, decodings, strict=True):
                bar.advance(chunk)
                if chunk.is_last:
                    yield each

    def encode_chunks(
        self, chunks: Iterable[AudioChunk], batch_size: int, head: HeadName | None
    ) -> Iterator[EncodedBatch]:
        """Yields batches of chunks, with the head's frames for those that hold audio."""
        batches = self.replicas.run(in_batches(chunks, batch_size, self.batch_samples), _waves, head)
        # A step of a transducer's decoder costs nearly the same for one utterance as for many.
        return merged_batches(batches, batch_size) if head == "transducer" else batches

    def encode(self, waves: list[Samples], head: HeadName) -> list[Tensor]:
        """Returns the head's frames for each wave, and encodes one at a time."""
        return [frames for _, [frames] in self.replicas.run(waves, lambda wave: [wave], head)]

    def begin(self, options: Options) -> Decoding:
        return Decoding(options, ChunkMerger(self._greedy[options.head], self.hop))

    def advance(self, decodings: Sequence[Decoding], chunks: list[AudioChunk], outputs: list[Tensor]) -> None:
        """Continues each decoding with its chunk. They share a head, and `outputs` has its frames."""
        with fast_fp32(self.replicas.device):
            outputs = self._with_retries(_waves(chunks), outputs, decodings[0].options)
            frames = zip(outputs, have_nan(outputs), strict=True)
            parts = defaultdict[Decoding, list[Tensor]](list)
            for decoding, chunk in zip(decodings, chunks, strict=True):
                parts[decoding] += self._merge(decoding, chunk, frames)
            by_search = defaultdict[int, list[tuple[Search, Hypothesis, list[Tensor]]]](list)
            for decoding, own in parts.items():
                for search, hypothesis in zip(decoding.options.searches, decoding.hypotheses, strict=True):
                    by_search[id(search)].append((search, hypothesis, own))
            for group in by_search.values():
                searches, hypotheses, all_parts = zip(*group, strict=True)
                extend_by_window(searches[0].decoder, hypotheses, all_parts)
            for decoding, chunk in zip(decodings, chunks, strict=True):
                if chunk.is_last:
                    pairs = zip(decoding.options.searches, decoding.hypotheses, strict=True)
                    decoding.texts = [self._finish(*pair, decoding.merger) for pair in pairs]

    def transcript(self, decoding: Decoding) -> Transcript:
        utterance, search, ranked = decoding.utterance, decoding.options.searches[0], []
        if decoding.error:
            return Transcript(utterance.path, fields=utterance.fields, error=decoding.error)
        times = (self.network.seconds_per_frame, utterance.offset, decoding.seconds)
        is_causal = bool(self.network.stream_latencies)
        for text, hypothesis in decoding.texts[0]:
            words = timed_words(hypothesis, search.vocabulary, decoding.merger.loudness, *times, is_causal)
            score = hypothesis.score if search.n_best else None
            ranked.append(
                Transcript(utterance.path, text, search.respelled(words), utterance.fields, score=score)
            )
        return replace(ranked[0], n_best=ranked) if search.n_best else ranked[0]

    def text_so_far(self, decoding: Decoding) -> str:
        """Returns the beginning of an unfinished decoding's text, which later windows cannot change."""
        search, hypothesis = decoding.options.searches[0], decoding.hypotheses[0].copy()
        self._tidy(hypothesis, search, decoding.merger)
        words = search.vocabulary.decode(hypothesis.tokens).split()[:-1]
        if not search.phrases:
            return " ".join(words)
        return search.phrases.respell_text(" ".join(words[: search.phrases.first_open(words)]))

    def _with_retries(self, waves: list[Samples], outputs: list[Tensor], options: Options) -> list[Tensor]:
        if (head := options.head) != "transducer" or not outputs:
            return outputs
        return retry_empty(
            waves, outputs, self._greedy[head], lambda each: self.encode(each, head), options.windowing
        )

    def greedy_tokens(self, frames: Tensor) -> Hypothesis:
        """Returns what the transducer finds in these frames alone."""
        if not len(frames):
            return Hypothesis()
        return self._greedy["transducer"].decode(frames, PackedLayout([len(frames)], frames.device))[0]

    def _merge(
        self, decoding: Decoding, chunk: AudioChunk, outputs: Iterator[tuple[Tensor, bool]]
    ) -> list[Tensor]:
        """Takes the chunk's output, and returns the frames that it makes final."""
        decoding.utterance, decoding.seconds = chunk.utterance, chunk.seconds
        if isinstance(window := chunk.window, AudioError):
            decoding.error = located(chunk.utterance, window)
            return []
        frames, has_nan = next(outputs)
        if has_nan:
            decoding.error = (
                f"{chunk.utterance.where}: the model gives NaN. It has diverged; use an earlier checkpoint."
            )
        if decoding.error:
            return []
        parts, is_cut = decoding.merger.add(window, frames), window.start > 0 or not chunk.is_last
        may_invent = is_cut or decoding.options.head == "transducer" or decoding.options.searches[0].is_biased
        if may_invent and is_steady(window.samples, self.sample_rate):
            decoding.merger.mark_silent()
        for part in parts:
            if decoding.frames:
                decoding.frames.append(part)
        return parts

    def _finish(
        self, search: Search, hypothesis: Hypothesis, merger: ChunkMerger
    ) -> list[tuple[str, Hypothesis]]:
        ranked = search.decoder.finish(hypothesis)
        for each in ranked:
            self._tidy(each, search, merger)
        return search.texts(ranked)

    def _tidy(self, hypothesis: Hypothesis, search: Search, merger: ChunkMerger) -> None:
        merger.drop_tokens_in_silence(hypothesis)
        if " " in (symbols := search.vocabulary.symbols):
            merger.separate_words(
                hypothesis, symbols.index(" "), _WORD_GAP_SECONDS * self.sample_rate / self.hop
            )


def _waves(batch: list[AudioChunk]) -> list[Samples]:
    return [chunk.window.samples for chunk in batch if isinstance(chunk.window, Window)]
