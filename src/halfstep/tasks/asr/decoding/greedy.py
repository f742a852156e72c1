"""Greedy decoding."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from halfstep.data.plan import Integers
from halfstep.kernels.layout import PackedLayout
from halfstep.tasks.asr.decoding import Decoder, Hypothesis
from halfstep.tasks.asr.heads.ctc import CtcHead
from halfstep.tasks.asr.heads.transducer import TransducerHead

_RESET_EVIDENCE = 0.5
_STEPS_FOR_A_READ = 16


class GreedyCtcDecoder(Decoder):
    """Takes each frame's likeliest class, merges repeats and drops blanks."""

    def __init__(self, blank: int) -> None:
        self._blank = blank

    def extend(self, hypotheses: Sequence[Hypothesis], frames: Tensor, layout: PackedLayout) -> None:
        # NumPy's argmax is vectorized and PyTorch's is not.
        best = torch.from_numpy(frames.detach().numpy().argmax(1)) if frames.is_cpu else frames.argmax(1)
        found = frames.gather(1, best[:, None])[:, 0], best
        all_scores, all_classes = (np.split(each.cpu().numpy(), layout.starts[1:]) for each in found)
        for hypothesis, classes, scores in zip(hypotheses, all_classes, all_scores, strict=True):
            self._add_path(hypothesis, hypothesis.frames, classes, scores)
            hypothesis.frames += len(classes)

    def _add_path(
        self, hypothesis: Hypothesis, first: int, classes: Integers, scores: NDArray[np.float32]
    ) -> None:
        """Adds the tokens of a path: a class and its log-probability for each frame from `first` on."""
        starts = np.flatnonzero(np.diff(classes, prepend=-1))
        bounds = first + np.append(starts, len(classes))
        runs = (classes[starts], bounds[:-1], bounds[1:], np.exp(np.maximum.reduceat(scores, starts)))
        is_new = runs[0] != self._blank
        if len(starts) and hypothesis.ends[-1:] == [first] and hypothesis.tokens[-1] == classes[0]:
            hypothesis.ends[-1], is_new[0] = int(bounds[1]), False  # one token across two chunks
            hypothesis.probabilities[-1] = max(hypothesis.probabilities[-1], float(runs[3][0]))
        for column, values in zip(hypothesis.columns, runs, strict=True):
            column += values[is_new].tolist()

    def boundary(self, earlier: Tensor, later: Tensor, cut: int) -> int:
        """Two windows may emit a token at different frames, and a boundary between those would drop or
        repeat it. That shows as a mismatch in the last token before the boundary and the first after it."""
        first, second = earlier.argmax(1).cpu().numpy(), later.argmax(1).cpu().numpy()
        before, after = self._mismatch(first, second), self._mismatch(first[::-1], second[::-1])[::-1]
        # Each window is least accurate at its own edge, so the distance from the cut counts too.
        distance = np.abs(np.arange(len(first)) - cut) / len(first)
        cost = distance + (first != second) + np.minimum(before, after) + 0.1 * np.maximum(before, after)
        return int(cost.argmin())

    def _mismatch(self, first: Integers, second: Integers) -> NDArray[np.float64]:
        """Scores each frame from 0, if both last emitted the same token at the same frame, to 1."""
        frames = np.arange(len(first))
        ours, theirs = (np.maximum.accumulate(frames * (each != self._blank)) for each in (first, second))
        return np.where(first[ours] == second[theirs], np.minimum(abs(ours - theirs) / 8, 1), 1)


class TransducerState(NamedTuple):
    prediction: Tensor
    predictor_state: Tensor
    skip: int
    """The frames of the next chunk that a TDT duration has already jumped over."""


class GreedyTransducerDecoder(Decoder):
    """Label looping (Bataev et al., 2024): each utterance skips blanks up to its next token, and then the
    prediction network takes one batched step. An RNN-T is a TDT whose durations are all 0."""

    def __init__(self, head: TransducerHead) -> None:
        self._head, self._durations = head, np.array(head.config.durations or [0])

    @torch.no_grad()
    def extend(self, hypotheses: Sequence[Hypothesis], frames: Tensor, layout: PackedLayout) -> None:
        if any(each.state is None for each in hypotheses):
            initial = self._initial_state()
        carried = [each.state or initial for each in hypotheses]
        predictions = torch.stack([each.prediction for each in carried])
        states = torch.stack([each.predictor_state for each in carried])
        times = np.array([each.skip for each in carried])
        search = self._search if frames.is_cpu else self._search_on_device
        predictions, states, times = search(hypotheses, frames, layout, predictions, states, times)
        for row, (hypothesis, length) in enumerate(zip(hypotheses, layout.lengths.tolist(), strict=True)):
            hypothesis.state = TransducerState(predictions[row], states[row], int(times[row]) - length)
            hypothesis.frames += length

    def _emit(self, hypothesis: Hypothesis, token: int, time: int, duration: int, probability: float) -> None:
        start = hypothesis.frames + time
        end = start + (duration if self._head.config.durations else 1)
        hypothesis.insert(len(hypothesis.tokens), token, start, end, probability)

    def _search_on_device(
        self,
        hypotheses: Sequence[Hypothesis],
        frames: Tensor,
        layout: PackedLayout,
        predictions: Tensor,
        states: Tensor,
        times: Integers,
    ) -> tuple[Tensor, Tensor, Integers]:
        """Works like `_search`. All utterances take every step, so the host need not see each result."""
        head, durations = self._head, layout.on_device(self._durations)
        at, ends = layout.on_device(np.stack([layout.starts + times, layout.starts + layout.lengths]))
        on_this_frame, last = torch.zeros_like(at), len(frames) - 1
        while (times < layout.lengths).any():
            found = []
            for _ in range(_STEPS_FOR_A_READ):
                logits = head.joint(frames[at.clamp_max(last)], predictions)
                probabilities, tokens = logits[:, : head.blank + 1].softmax(1, dtype=torch.float32).max(1)
                jumps = durations[logits[:, head.blank + 1 :].argmax(1)] if head.config.durations else 0 * at
                is_active = at < ends
                emits = (tokens != head.blank) & is_active
                found.append((tokens.where(emits, -1), at, jumps, probabilities.view(torch.int32).long()))
                advanced = zip(head.predict(tokens, states), (predictions, states), strict=True)
                predictions, states = (new.where(emits[:, None], old) for new, old in advanced)
                on_this_frame = on_this_frame + 1
                steps = jumps.maximum(~emits | (on_this_frame >= head.config.max_symbols)) * is_active
                at, on_this_frame = at + steps, on_this_frame * (steps == 0)
            read = torch.stack([*(column for step in found for column in step), at]).cpu().numpy()
            times, by_step = read[-1] - layout.starts, read[:-1].reshape(len(found), 4, -1)
            for step, row in zip(*np.nonzero(by_step[:, 0] >= 0), strict=True):
                token, place, duration, bits = by_step[step, :, row].tolist()
                time, probability = place - int(layout.starts[row]), float(np.int32(bits).view(np.float32))
                self._emit(hypotheses[row], token, time, duration, probability)
        return predictions, states, times

    def _search(
        self,
        hypotheses: Sequence[Hypothesis],
        frames: Tensor,
        layout: PackedLayout,
        predictions: Tensor,
        states: Tensor,
        times: Integers,
    ) -> tuple[Tensor, Tensor, Integers]:
        """Adds the tokens to the hypotheses, and returns the last three arguments as they are at the end."""
        head, on_device, on_this_frame = self._head, layout.on_device, np.zeros_like(times)
        while len(searching := np.flatnonzero(times < layout.lengths)):
            emitted = np.full_like(times, head.blank)
            while len(searching):
                at = on_device(layout.starts[searching] + times[searching])
                tokens, probabilities, durations = self._choose(frames[at], predictions[on_device(searching)])
                emitted[searching], is_blank = tokens, tokens == head.blank
                for row, token, probability, duration in zip(
                    searching.tolist(), tokens, probabilities, durations, strict=True
                ):
                    if token != head.blank:
                        self._emit(
                            hypotheses[row], int(token), int(times[row]), int(duration), float(probability)
                        )
                on_this_frame[searching] += 1
                must_advance = is_blank | (on_this_frame[searching] >= head.config.max_symbols)
                steps = np.maximum(durations, must_advance)
                times[searching] += steps
                on_this_frame[searching] *= steps == 0
                searching = searching[is_blank & (times[searching] < layout.lengths[searching])]
            if len(found := np.flatnonzero(emitted != head.blank)):
                rows = on_device(found)
                predictions[rows], states[rows] = head.predict(on_device(emitted[found]), states[rows])
        return predictions, states, times

    def next_window(self, hypothesis: Hypothesis, frames: Tensor, before: Tensor | None = None) -> None:
        if isinstance(state := hypothesis.state, TransducerState):
            hypothesis.state = self._replacement(state, frames, before) or state

    def _replacement(
        self, state: TransducerState, frames: Tensor, before: Tensor | None
    ) -> TransducerState | None:
        """A model that was trained on utterances can skip speech once it takes one to have ended. Its state
        then finds fewer confident tokens than the initial state, or one that has heard only `before`."""
        states = [state, self._initial_state()]
        if before is not None and len(before):
            layout = PackedLayout([len(before)], frames.device)
            GreedyTransducerDecoder.extend(self, [primed := Hypothesis()], before, layout)
            states.append(primed.state)
        trials = [Hypothesis(state=each) for each in states]
        layout = PackedLayout([len(frames)] * len(trials), frames.device)
        GreedyTransducerDecoder.extend(self, trials, frames.repeat(len(trials), 1), layout)
        best = int(np.argmax([each.evidence for each in trials]))
        return states[best] if trials[best].evidence > trials[0].evidence + _RESET_EVIDENCE else None

    @torch.no_grad()
    def _initial_state(self) -> TransducerState:
        state = self._head.predictor.initial_state(1)
        prediction, state = self._head.predict(torch.full([1], self._head.blank, device=state.device), state)
        return TransducerState(prediction[0], state[0], 0)

    def _choose(self, frames: Tensor, predictions: Tensor) -> tuple[Integers, NDArray[np.float32], Integers]:
        """Returns each row's likeliest token, its probability, and the likeliest duration."""
        logits, classes = self._head.joint(frames, predictions).float(), self._head.blank + 1
        # NumPy's argmax is vectorized and PyTorch's is not, which shows with thousands of classes.
        probabilities = logits[:, :classes].softmax(1).cpu().numpy()
        jumps = (
            logits[:, classes:].cpu().numpy().argmax(1) if self._head.config.durations else [0] * len(logits)
        )
        return probabilities.argmax(1), probabilities.max(1), self._durations[jumps]


def greedy_decoder(head: CtcHead | TransducerHead) -> Decoder:
    return GreedyCtcDecoder(head.blank) if isinstance(head, CtcHead) else GreedyTransducerDecoder(head)
