"""Decoders, which search a head's frames for the likeliest tokens."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:  # This package has a config, which is read without PyTorch.
    from torch import Tensor

    from halfstep.kernels.layout import PackedLayout


@dataclass
class Hypothesis:
    """The tokens decoded so far for one utterance, each with its span of frames and its probability."""

    tokens: list[int] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)
    frames: int = 0
    """The number of frames consumed."""
    score: float = field(default=0.0, compare=False)
    """After a beam search, the log-probability of the tokens plus what an LM and boosting add."""
    state: Any = field(default=None, compare=False, repr=False)
    """Whatever else the decoder carries from one chunk to the next."""

    @property
    def evidence(self) -> float:
        """It grows by 0.5 with each certain token, and falls with each doubtful one."""
        return sum(self.probabilities) - len(self.probabilities) / 2

    @property
    def columns(self) -> tuple[list[Any], ...]:
        """The lists that have an entry for each token."""
        return self.tokens, self.starts, self.ends, self.probabilities

    def insert(self, index: int, token: int, start: int, end: int, probability: float) -> None:
        self.tokens.insert(index, token)
        self.starts.insert(index, start)
        self.ends.insert(index, end)
        self.probabilities.insert(index, probability)

    def keep(self, is_kept: Sequence[bool]) -> None:
        for column in self.columns:
            column[:] = compress(column, is_kept)

    def copy(self) -> Hypothesis:
        return Hypothesis(self.tokens[:], self.starts[:], self.ends[:], self.probabilities[:], self.frames)


class Decoder(ABC):
    """Consumes frames in chunks, so the same decoder serves a clip, a long recording and a stream."""

    @abstractmethod
    def extend(self, hypotheses: Sequence[Hypothesis], frames: Tensor, layout: PackedLayout) -> None:
        """Continues each hypothesis with the next frames of its utterance."""

    def finish(self, hypothesis: Hypothesis) -> list[Hypothesis]:
        """Ends an utterance, and returns the hypothesis and its runners-up. Until then a beam search adds
        only the tokens on which its whole beam agrees, so no token is ever taken back."""
        return [hypothesis]

    def settle(self, hypothesis: Hypothesis) -> None:
        """Makes the best text so far final, and goes on from that alone."""
        return

    def decode(self, frames: Tensor, layout: PackedLayout) -> list[Hypothesis]:
        """Decodes whole utterances."""
        hypotheses = [Hypothesis() for _ in range(len(layout))]
        self.extend(hypotheses, frames, layout)
        return [self.finish(each)[0] for each in hypotheses]

    def next_window(self, hypothesis: Hypothesis, frames: Tensor, before: Tensor | None = None) -> None:
        """Prepares the hypothesis for these frames, which were encoded apart from the earlier ones.

        `before` is the left context that was encoded with them.
        """
        return

    def boundary(self, earlier: Tensor, later: Tensor, cut: int) -> int:
        """Given two windows' versions of the same frames, picks where near `cut` the later takes over."""
        return cut
