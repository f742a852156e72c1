"""Loading a CTC recogniser's micro-batches: waves, tokens and masks."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from halfstep.config.ctc import CtcConfig
from halfstep.data.augment import WaveAugmenter
from halfstep.data.clips import Clip
from halfstep.data.manifest import Utterance
from halfstep.data.plan import Draw
from halfstep.data.transcripts import alignment_fault, frames_needed
from halfstep.data.vocabulary import Vocabulary
from halfstep.models.ctc import CtcNetwork
from halfstep.nn.masks import Masks
from halfstep.tasks.speech_feed import ClipSource
from halfstep.tasks.task import MicroBatch


@dataclass(frozen=True)
class SpeechBatch(MicroBatch):
    waves: list[Tensor]
    tokens: list[list[int]]
    utterances: list[Utterance]
    sets: list[str | None]
    """Each utterance's validation or test set, if there are several."""
    masks: Masks


@dataclass(frozen=True)
class CtcLoader:
    config: CtcConfig
    network: CtcNetwork
    vocabulary: Vocabulary
    source: ClipSource
    augmenter: WaveAugmenter | None = None
    """For training only."""

    def __call__(self, draw: Draw) -> SpeechBatch:
        rng, features = np.random.default_rng(draw.seed), self.config.model.features
        loaded, faults = self.source.load(draw)
        waves, transcripts, utterances, sets = [], [], [], []
        for utterance, wave, source_rate, set_name in loaded:
            tokens = self.vocabulary.encode(utterance.text or "")
            if self.augmenter:
                clip = Clip(utterance, len(wave), features.sample_rate)
                if fault := alignment_fault(clip, tokens, self.vocabulary, self.network.frames_for):
                    faults.append(f"{fault}. Check that the text belongs to this clip.")
                    continue
                changed = self.augmenter.apply(wave, rng, source_rate)
                wave = changed if self.network.frames_for(len(changed)) >= frames_needed(tokens) else wave
            waves.append(torch.from_numpy(wave))
            transcripts.append(tokens)
            utterances.append(utterance)
            sets.append(set_name)
        masks = Masks([])
        if self.augmenter and waves:
            masks = self.network.draw_masks(self.config.augment.masks, list(map(len, waves)), rng)
        return SpeechBatch(
            seed=draw.seed,
            count=loss_count(transcripts, self.config.model.loss_per),
            size=sum(map(len, waves)) / features.sample_rate,
            sources=[utterance.where for utterance in utterances],
            faults=faults,
            waves=waves,
            tokens=transcripts,
            utterances=utterances,
            sets=sets,
            masks=masks,
        )


def loss_count(transcripts: Sequence[Sequence[int]], loss_per: str) -> int:
    """What a loss summed over these transcripts is divided by."""
    counts = {"token": max(sum(map(len, transcripts)), 1), "batch": 1}
    return counts.get(loss_per, len(transcripts)) if transcripts else 0
