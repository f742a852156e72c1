"""Training a CTC recogniser: its data, its loss and its validation."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from halfstep.config.ctc import CtcConfig
from halfstep.config.speech_data import SpeechSplit
from halfstep.data.augment import WaveAugmenter
from halfstep.data.corpus import Clip, load_clip
from halfstep.data.plan import Draw
from halfstep.data.scoring import ErrorCounts
from halfstep.data.transcripts import frames_needed
from halfstep.errors import AudioError
from halfstep.kernels.ctc import ctc_losses
from halfstep.kernels.layout import PackedLayout
from halfstep.models.ctc import CtcNetwork
from halfstep.nn.masks import Masks, draw_masks
from halfstep.phases import phase
from halfstep.tasks.decoding import best_paths
from halfstep.tasks.recognizer import save_recognizer
from halfstep.tasks.speech_data import SpeechCorpus
from halfstep.tasks.speech_feed import plan_batches
from halfstep.tasks.task import Feed, Metrics, MicroBatch, Score

BLANK_VALIDATIONS = 5
"""After this many validations in a row with next to no output, the user is warned."""


@dataclass(frozen=True)
class SpeechBatch(MicroBatch):
    waves: list[Tensor]
    tokens: list[list[int]]
    texts: list[str]
    masks: Masks


class CtcTask:
    size_unit = "audio_seconds"
    metric_names: tuple[str, ...] = ("wer", "cer", "loss", "empty_share")

    def __init__(self, config: CtcConfig, model: CtcNetwork, corpus: SpeechCorpus) -> None:
        self.config, self.model, self.vocabulary = config, model, corpus.vocabulary
        self._augmenter = WaveAugmenter(config.augment, config.model.features.sample_rate)
        data = config.data
        self.train = self._feed(corpus.train, data.train, augment=True)
        self.val = self._feed(corpus.val, data.val) if corpus.val else None
        self.test = self._feed(corpus.test, data.test) if corpus.test else None

    def _feed(self, clips: Sequence[Clip], split: SpeechSplit, augment: bool = False) -> Feed[SpeechBatch]:
        lengths = np.array([clip.samples for clip in clips])
        plan = plan_batches(lengths, split, self.config, self.config.model.features.sample_rate)
        content = "\n".join(f"{clip.samples} {clip.utterance.text}" for clip in clips)
        return Feed(
            plan,
            partial(self._load, clips, split, augment),
            hashlib.sha256(content.encode()).hexdigest(),
            plan.largest(lengths) if augment else None,
        )

    def _load(self, clips: Sequence[Clip], split: SpeechSplit, augment: bool, draw: Draw) -> SpeechBatch:
        rng, features = np.random.default_rng(draw.seed), self.config.model.features
        waves, transcripts, utterances, faults = [], [], [], []
        for index in draw.indices:
            utterance = clips[index].utterance
            try:
                wave = load_clip(utterance, split, features.sample_rate)
            except AudioError as error:
                faults.append(str(error))
                continue
            tokens = self.vocabulary.encode(utterance.text or "")
            if augment:
                changed = self._augmenter.apply(wave, rng)
                wave = changed if self.model.frames_for(len(changed)) >= frames_needed(tokens) else wave
            waves.append(torch.from_numpy(wave))
            transcripts.append(tokens)
            utterances.append(utterance)
        lengths = [self.model.features.frames_for(len(wave)) for wave in waves]
        masks = Masks([])
        if augment and waves:
            masks = draw_masks(self.config.augment.masks, lengths, features.width, rng)
        return SpeechBatch(
            seed=draw.seed,
            count=self._count(transcripts),
            size=sum(map(len, waves)) / features.sample_rate,
            sources=[utterance.where for utterance in utterances],
            faults=faults,
            waves=waves,
            tokens=transcripts,
            texts=[utterance.text or "" for utterance in utterances],
            masks=masks,
        )

    def _count(self, transcripts: Sequence[Sequence[int]]) -> int:
        """What a loss summed over these transcripts is divided by."""
        counts = {"token": max(sum(map(len, transcripts)), 1), "batch": 1}
        return counts.get(self.config.model.loss_per, len(transcripts)) if transcripts else 0

    def _forward(self, batch: SpeechBatch, dtype: torch.dtype) -> tuple[Tensor, PackedLayout, Tensor]:
        with phase("features"):
            features, layout = self.model.features.packed(batch.waves)
            features = batch.masks.apply(features)
        log_probs, layout = self.model.log_probs(features, layout, dtype)
        losses = ctc_losses(log_probs, layout, batch.tokens)
        if self.config.model.loss_per == "utterance_token":
            losses = losses / layout.on_device(np.array([max(len(tokens), 1) for tokens in batch.tokens]))
        return log_probs, layout, losses

    def loss(self, batch: SpeechBatch, dtype: torch.dtype) -> Tensor:
        return self._forward(batch, dtype)[2].sum()

    def flops(self, batch: SpeechBatch) -> int:
        """The gradients of a layer's input and of its weights each cost one more forward pass."""
        layout = PackedLayout([self.model.features.frames_for(len(wave)) for wave in batch.waves])
        forward = self.model.flops(layout)
        return 2 * forward - self.model.encoder.flops(layout) if self.config.freeze.encoder else 3 * forward

    def score(self, batch: SpeechBatch) -> Score:
        # In the weights' own type, so that the result equals that of evaluating the checkpoint.
        log_probs, layout, losses = self._forward(batch, self.model.head.weight.dtype)
        counts = ErrorCounts()
        for text, path in zip(batch.texts, best_paths(log_probs, layout), strict=True):
            counts.add(text, self.vocabulary.decode(path.tokens), clean_up=self.config.data.clean_up_scoring)
        # A clip that is too short for its transcript has no loss, but its errors count.
        fits = [
            frames >= frames_needed(tokens)
            for frames, tokens in zip(layout.lengths, batch.tokens, strict=True)
        ]
        count = self._count([tokens for tokens, fit in zip(batch.tokens, fits, strict=True) if fit])
        loss = losses.cpu()[torch.tensor(fits)].sum().item()
        return Score({"loss": loss, "count": count, **dataclasses.asdict(counts)})

    def summarize(self, sums: Mapping[str, float]) -> Metrics:
        counts = ErrorCounts(
            **{field.name: int(sums[field.name]) for field in dataclasses.fields(ErrorCounts)}
        )
        return {
            "loss": sums["loss"] / max(sums["count"], 1),
            "wer": counts.wer,
            "cer": counts.cer,
            "empty_share": counts.empty_transcripts / max(counts.utterances, 1),
        }

    def review(self, validations: Sequence[Metrics]) -> str | None:
        recent = validations[-BLANK_VALIDATIONS:]
        if len(recent) < BLANK_VALIDATIONS or any(metrics["empty_share"] < 0.9 for metrics in recent):
            return None
        return (
            f"nearly all transcripts were empty in the last {BLANK_VALIDATIONS} validations. A CTC model "
            "starts out so, for some hundreds of steps. If it lasts, the likely causes are a learning rate "
            "that is too low or too high, a long warm-up, heavy augmentation, a model too large for the "
            "data, or transcripts that do not belong to their audio."
        )

    def save(self, folder: Path) -> None:
        save_recognizer(folder, self.model, self.vocabulary)
