"""A trained speech recogniser, ready for use."""

import math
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
from halfstep.data.corpus import located
from halfstep.data.manifest import Utterance, read_manifests
from halfstep.data.prefetch import loader_threads
from halfstep.data.scoring import ErrorCounts
from halfstep.data.sources import Source, Sources, as_list, in_batches, iter_utterances, read_all
from halfstep.data.vocabulary import Vocabulary, load_vocabulary
from halfstep.errors import UserError
from halfstep.kernels.layout import PackedLayout
from halfstep.messages import counted, listed, tracked, warn
from halfstep.models.ctc import CtcNetwork
from halfstep.tasks.decoding import BestPath, Word, best_paths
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
    """Why there is no text, if the recording could not be transcribed."""


class Recognizer:
    def __init__(
        self, network: CtcNetwork, vocabulary: Vocabulary, dtype: torch.dtype = torch.float32
    ) -> None:
        self.network, self.vocabulary, self._dtype = network.eval(), vocabulary, dtype
        self.sample_rate = network.config.features.sample_rate

    def transcribe(
        self, audio: Sources, *, batch_size: int | None = None, channel: int | None = None
    ) -> list[Transcript]:
        """One transcript for each recording in these files, folders and manifests, in their order.

        Channels are averaged, unless `channel` picks one.
        """
        return list(self.iter_transcripts(audio, batch_size=batch_size, channel=channel))

    def iter_transcripts(
        self, audio: Sources, *, batch_size: int | None = None, channel: int | None = None
    ) -> Iterator[Transcript]:
        """As `transcribe`, but with results as they come and flat memory."""
        sources = as_list(audio)
        total = sum(1 for _ in iter_utterances(sources))  # also finds a manifest's faults before any work
        transcripts = self._transcribe(iter_utterances(sources), batch_size, channel)
        for transcript in tracked(transcripts, "transcribing", total):
            if transcript.error:
                warn(transcript.error)
            yield transcript

    def evaluate(
        self,
        manifests: Sources,
        *,
        batch_size: int | None = None,
        channel: int | None = None,
        clean_up: bool = True,
    ) -> dict[str, float]:
        """Corpus error rates, as fractions. `clean_up` ignores case and punctuation on both sides."""
        if not (utterances := read_manifests(as_list(manifests), need_text=True)):
            raise UserError("there is nothing to score. Give at least one manifest.")
        transcripts = tracked(
            self._transcribe(utterances, batch_size, channel), "evaluating", len(utterances)
        )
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
        features, layout = self.network.features.packed([torch.from_numpy(r.samples) for r in recordings])
        log_probs, out_layout = self.network.log_probs(features, layout, self._dtype)
        if self._dtype != features.dtype and log_probs.isnan().any():
            warn("the model overflows in 16 bits, so it runs in fp32 from here on.")
            self._dtype = features.dtype
            return self.network.log_probs(features, layout)
        return log_probs, out_layout

    def _transcribe(
        self, utterances: Iterable[Utterance], batch_size: int | None, channel: int | None
    ) -> Iterator[Transcript]:
        if (batch_size or 1) < 1 or (channel or 0) < 0:
            raise UserError(f"batch_size is {batch_size} and channel is {channel}; neither can be negative.")
        device = self.network.head.weight.device.type
        workers = loader_threads(device)
        heard = read_all(utterances, self.sample_rate, channel, workers)
        for batch in in_batches(heard, batch_size or BATCH_SIZE, _BATCH_SECONDS[device] * self.sample_rate):
            recordings = [recording for _, recording in batch if isinstance(recording, Recording)]
            paths = iter(best_paths(*self._log_probs(recordings)) if recordings else [])
            for utterance, recording in batch:
                if isinstance(recording, Recording):
                    yield self._transcript(utterance, recording, next(paths))
                else:
                    yield Transcript(
                        utterance.path, fields=utterance.fields, error=located(utterance, recording)
                    )

    def _transcript(self, utterance: Utterance, recording: Recording, path: BestPath) -> Transcript:
        if any(map(math.isnan, path.probabilities)):
            error = f"{utterance.where}: the model gives NaN. It has diverged; use an earlier checkpoint."
            return Transcript(utterance.path, fields=utterance.fields, error=error)
        seconds = len(recording.samples) / self.sample_rate
        words = path.words(self.vocabulary, self.network.seconds_per_frame, utterance.offset, seconds)
        return Transcript(utterance.path, " ".join(word.word for word in words), words, utterance.fields)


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
