"""A trained speech recogniser, ready for use."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import torch
from pydantic import ValidationError
from torch import Tensor

from halfstep.config.ctc import CtcModelConfig
from halfstep.config.document import assign
from halfstep.data.audio import Recording, load_audio
from halfstep.data.corpus import cut_short_warning, is_cut_short, located
from halfstep.data.manifest import Utterance, read_manifests
from halfstep.data.prefetch import prefetched
from halfstep.data.scoring import ErrorCounts
from halfstep.data.sources import Source, as_list, iter_utterances
from halfstep.data.vocabulary import Vocabulary, load_vocabulary
from halfstep.errors import AudioError, UserError
from halfstep.kernels.layout import PackedLayout
from halfstep.messages import counted, listed, note, tracked, warn
from halfstep.models.ctc import CtcNetwork
from halfstep.tasks.decoding import Word, best_paths
from halfstep.tasks.folder import CONFIG, fill, read_description, read_weights, write_model

BATCH_SIZE = 32
_BATCH_SECONDS = {"cpu": 60, "cuda": 600}
"""A batch also ends at this much audio, which bounds memory and keeps a CPU's work in its cache."""


@dataclass(frozen=True)
class Transcript:
    audio: str
    text: str = ""
    words: list[Word] = field(default_factory=list)
    fields: dict[str, object] = field(default_factory=dict)
    """The input's line, if it came from a manifest."""
    error: str | None = None
    """Why there is no text, if the recording could not be read."""


class Recognizer:
    def __init__(
        self, network: CtcNetwork, vocabulary: Vocabulary, dtype: torch.dtype = torch.float32
    ) -> None:
        self.network, self.vocabulary, self._dtype = network.eval(), vocabulary, dtype
        self.sample_rate = network.config.features.sample_rate

    def transcribe(
        self, audio: Source | Iterable[Source], *, batch_size: int | None = None
    ) -> list[Transcript]:
        """One transcript for each recording in these files, folders and manifests, in their order."""
        return list(self.iter_transcripts(audio, batch_size=batch_size))

    def iter_transcripts(
        self, audio: Source | Iterable[Source], *, batch_size: int | None = None
    ) -> Iterator[Transcript]:
        """As `transcribe`, but with results as they come and flat memory."""
        sources = as_list(audio)
        total = sum(1 for _ in iter_utterances(sources))  # also finds a manifest's faults before any work
        for transcript in tracked(
            self._transcribe(iter_utterances(sources), batch_size), "transcribing", total
        ):
            if transcript.error:
                warn(transcript.error)
            yield transcript

    def evaluate(
        self, manifests: Source | Iterable[Source], *, batch_size: int | None = None, clean_up: bool = True
    ) -> dict[str, float]:
        """Corpus error rates, as fractions. `clean_up` ignores case and punctuation on both sides."""
        utterances = read_manifests(as_list(manifests), need_text=True)
        transcripts = tracked(self._transcribe(utterances, batch_size), "evaluating", len(utterances))
        counts, faults = ErrorCounts(), []
        for utterance, transcript in zip(utterances, transcripts, strict=True):
            counts.add(utterance.text or "", transcript.text, clean_up=clean_up)
            faults += [transcript.error] if transcript.error else []
        if faults:
            raise UserError(f"{counted(len(faults), 'recording')} cannot be scored:{listed(faults)}")
        return {"wer": counts.wer, "cer": counts.cer, "words": counts.words, "utterances": counts.utterances}

    @torch.no_grad()
    def features(self, audio: Source) -> Tensor:
        """[features, time]."""
        wave = torch.from_numpy(load_audio(os.fspath(audio), self.sample_rate).samples)
        return self.network.features.packed([wave])[0].T.cpu()

    def log_probs(self, audio: Source) -> Tensor:
        """[time, classes], with blank as the last class."""
        return self._log_probs([load_audio(os.fspath(audio), self.sample_rate)])[0].cpu()

    @torch.no_grad()
    def _log_probs(self, recordings: list[Recording]) -> tuple[Tensor, PackedLayout]:
        features, layout = self.network.features.packed(
            [torch.from_numpy(each.samples) for each in recordings]
        )
        return self.network.log_probs(features, layout, self._dtype)

    def _transcribe(self, utterances: Iterable[Utterance], batch_size: int | None) -> Iterator[Transcript]:
        for batch in self._batches(utterances, batch_size or BATCH_SIZE):
            recordings = [recording for _, recording in batch if isinstance(recording, Recording)]
            paths = iter(best_paths(*self._log_probs(recordings)) if recordings else [])
            for utterance, recording in batch:
                if isinstance(recording, AudioError):
                    yield Transcript(
                        utterance.path, fields=utterance.fields, error=located(utterance, recording)
                    )
                    continue
                path, seconds = next(paths), len(recording.samples) / self.sample_rate
                words = path.words(self.vocabulary, self.network.seconds_per_frame, utterance.offset, seconds)
                yield Transcript(utterance.path, self.vocabulary.decode(path.tokens), words, utterance.fields)

    def _batches(
        self, utterances: Iterable[Utterance], batch_size: int
    ) -> Iterator[list[tuple[Utterance, Recording | AudioError]]]:
        def read(utterance: Utterance) -> tuple[Utterance, Recording | AudioError]:
            try:
                return utterance, load_audio(
                    utterance.path, self.sample_rate, offset=utterance.offset, duration=utterance.duration
                )
            except AudioError as error:
                return utterance, error

        device = self.network.head.weight.device.type
        workers = 1 if device == "cpu" else min(os.cpu_count() or 1, 8)
        batch: list[tuple[Utterance, Recording | AudioError]] = []
        samples, has_noted, cut_short = 0, False, []
        for utterance, recording in prefetched(read, utterances, workers, ahead=4 * workers):
            batch.append((utterance, recording))
            if isinstance(recording, Recording):
                samples += len(recording.samples)
                cut_short += [utterance.where] if is_cut_short(utterance, recording.source_seconds) else []
                if not has_noted and (recording.source_rate, recording.source_channels) != (
                    self.sample_rate,
                    1,
                ):
                    has_noted = True
                    note(
                        f"{utterance.path} has {counted(recording.source_channels, 'channel')} at "
                        f"{recording.source_rate} Hz. Such audio is averaged to one channel and resampled to "
                        f"{self.sample_rate} Hz."
                    )
            if len(batch) >= batch_size or samples >= _BATCH_SECONDS[device] * self.sample_rate:
                yield batch
                batch, samples = [], 0
        if batch:
            yield batch
        if cut_short:
            warn(cut_short_warning(cut_short))


def save_recognizer(folder: Path, network: CtcNetwork, vocabulary: Vocabulary) -> None:
    description = {
        "task": "ctc",
        "model": network.config.model_dump(mode="json"),
        "vocabulary": vocabulary.save(folder),
    }
    write_model(folder, description, network)


def read_recognizer(folder: Path, edges: str | None = None) -> tuple[CtcNetwork, Vocabulary]:
    """`edges` replaces that setting of the features."""
    description = read_description(folder)
    if edges:
        assign(description, "model.features.edges", edges)
    try:
        config = CtcModelConfig.model_validate(description["model"])
        vocabulary = load_vocabulary(folder, description["vocabulary"])
    except (KeyError, ValidationError) as error:
        raise UserError(f"{folder / CONFIG} was changed, or written by a later halfstep: {error}") from None
    network = CtcNetwork(config, len(vocabulary.symbols))
    weights = read_weights(folder)
    fill(network.to(weights.get("head.weight", network.head.weight).dtype), weights, folder)
    return network, vocabulary
