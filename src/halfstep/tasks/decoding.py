"""Greedy CTC decoding."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from halfstep.data.vocabulary import Vocabulary
from halfstep.kernels.layout import PackedLayout


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float
    """Seconds from the start of the recording."""
    confidence: float
    """The probability of the word's least certain token, at that token's best frame."""


@dataclass(frozen=True)
class BestPath:
    """The tokens of one utterance, each with the frames in which it is the likeliest class."""

    tokens: list[int]
    starts: list[int]
    ends: list[int]
    probabilities: list[float]

    def words(
        self, vocabulary: Vocabulary, seconds_per_frame: float, offset: float, duration: float
    ) -> list[Word]:
        def seconds(frame: int) -> float:
            return round(offset + min(frame * seconds_per_frame, duration), 3)

        return [
            Word(
                word,
                seconds(self.starts[first]),
                seconds(self.ends[last]),
                round(min(self.probabilities[first : last + 1]), 4),
            )
            for word, first, last in vocabulary.words(self.tokens)
        ]


def best_paths(log_probs: Tensor, layout: PackedLayout) -> list[BestPath]:
    """From [frames, classes], with blank as the last class."""
    best = log_probs.max(1)
    cuts = layout.starts[1:]
    all_classes, all_scores = best.indices.cpu().numpy(), best.values.cpu().numpy()
    paths = []
    for classes, scores in zip(np.split(all_classes, cuts), np.split(all_scores, cuts), strict=True):
        starts = np.flatnonzero(np.diff(classes, prepend=-1))
        runs = (
            classes[starts],
            starts,
            np.append(starts[1:], len(classes)),
            np.exp(np.maximum.reduceat(scores, starts)),
        )
        is_token = classes[starts] != log_probs.shape[1] - 1
        paths.append(BestPath(*(column[is_token].tolist() for column in runs)))
    return paths
