"""Joining the frames of overlapping windows so that no token is lost or doubled."""

from bisect import bisect_left

import numpy as np
from numpy.typing import NDArray

from halfstep.data.decoders import Samples
from halfstep.data.vocabulary import Vocabulary
from halfstep.data.windows import Window, loudness
from halfstep.tasks.decoding import BestClasses, BestPath

Classes = NDArray[np.int64]
_WORD_GAP_SECONDS = 0.6


class Reading:
    """What a network made of one recording, put together window by window. It keeps no samples."""

    def __init__(self, vocabulary: Vocabulary, hop: int, rate: int) -> None:
        self._symbols, self._blank = vocabulary.symbols, len(vocabulary.symbols)
        self._hop, self._word_gap = hop, _WORD_GAP_SECONDS * rate / hop
        self._best: list[BestClasses] = []
        self._loudness: list[Samples] = []
        self._seams: list[int] = []
        self._start = self._cut = 0
        self.kept: list[slice] = []
        """The frames of each window that, end to end, are the recording's."""
        self.has_nan = False

    def add(self, window: Window, best: BestClasses) -> None:
        seam = 0
        if self._best:
            shift = window.start - self._start
            shared = self._best[-1].classes[shift:][: len(best.classes)]
            seam = _seam(shared, best.classes[: len(shared)], self._cut - window.start, self._blank)
            self.kept[-1] = slice(self.kept[-1].start, shift + seam)
            self._seams.append(window.start + seam)
        self.kept.append(slice(seam, None))
        self._best.append(best)
        self._loudness.append(loudness(window.samples, self._hop, len(best.classes)))
        self._start, self._cut = window.start, window.cut or 0
        self.has_nan |= best.has_nan

    def loudness(self) -> Samples:
        return np.concatenate([part[kept] for part, kept in zip(self._loudness, self.kept, strict=True)])

    def path(self) -> BestPath:
        path = BestClasses.joined(zip(self._best, self.kept, strict=True)).path(self._blank)
        if self._seams and " " in self._symbols:
            # Across a long pause no window hears both words, so none writes the space between them.
            for seam in self._seams:
                after = bisect_left(path.starts, seam)
                if (
                    0 < after < len(path.starts)
                    and path.starts[after] - path.ends[after - 1] > self._word_gap
                ):
                    path.insert(after, self._symbols.index(" "))
        return path


def _seam(earlier: Classes, later: Classes, cut: int, blank: int) -> int:
    """The frame near `cut` from which the later of two readings of the same frames is used.

    The two may put a token at different frames, and a seam between those would drop or repeat it. That
    shows as a difference in the last token before the seam, and in the first after it.
    """
    before, after = _mismatch(earlier, later, blank), _mismatch(earlier[::-1], later[::-1], blank)[::-1]
    # Either reading is poor at its own edge, so the distance counts too.
    distance = np.abs(np.arange(len(earlier)) - cut) / len(earlier)
    cost = distance + (earlier != later) + np.minimum(before, after) + 0.1 * np.maximum(before, after)
    return int(cost.argmin())


def _mismatch(first: Classes, second: Classes, blank: int) -> NDArray[np.float64]:
    """For each frame, from 0 if both readings last had the same token at the same frame, to 1 if another."""
    frames = np.arange(len(first))
    at_first, at_second = (np.maximum.accumulate(frames * (each != blank)) for each in (first, second))
    return np.where(first[at_first] == second[at_second], np.minimum(abs(at_first - at_second) / 8, 1), 1)
