"""The words of a hypothesis, with their timestamps and confidences."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from halfstep.data.audio.decoders import Samples
from halfstep.data.text.normalization import has_unspaced_script, separates_words
from halfstep.data.text.vocabulary import Vocabulary
from halfstep.tasks.asr.decoding import Hypothesis

_MOST_ADDED_SECONDS = 0.4
LOUDNESS_REACH_SECONDS = 2 * _MOST_ADDED_SECONDS
_FADED_DECIBELS = 30
"""A word has ended where it is this much below its loudest frame."""
_NOISE_DECIBELS = 6
"""Frames within this of the quietest frame near a word count as noise."""


@dataclass(frozen=True)
class Word:
    word: str
    start: float
    end: float
    """Seconds from the start of the recording."""
    confidence: float
    """The probability of the word's least certain token, at that token's best frame."""


class Spike(NamedTuple):
    """A word, and the frames from its first token to its last."""

    word: str
    start: int
    end: int
    confidence: float
    first_token: int = 0
    """The index of its first token in the hypothesis."""


def timed_words(
    hypothesis: Hypothesis,
    vocabulary: Vocabulary,
    loudness: Samples,
    seconds_per_frame: float,
    offset: float,
    duration: float,
    is_causal: bool = False,
) -> list[Word]:
    """Groups tokens into words. `loudness` has each frame's power in decibels.

    With `is_causal`, a word's times depend on no audio after the next word's start, as a stream needs.
    """
    spikes = word_spikes(hypothesis, vocabulary, len(loudness))
    return widened_words(spikes, loudness, seconds_per_frame, offset, duration, is_causal)


def word_spikes(hypothesis: Hypothesis, vocabulary: Vocabulary, frames: int) -> list[Spike]:
    tokens = hypothesis.tokens
    words = [part for word in vocabulary.words(tokens) for part in _parts(word, tokens, vocabulary)]
    return [spike_of(*word, hypothesis, vocabulary, frames) for word in words]


def spike_of(
    word: str, first: int, last: int, hypothesis: Hypothesis, vocabulary: Vocabulary, frames: int
) -> Spike:
    """Returns the spike of the word that has the tokens `first` to `last`, among so many frames."""
    last = _last_spoken(hypothesis.tokens, first, last, vocabulary)
    end = min(max(hypothesis.ends[last], hypothesis.starts[last] + 1), frames)
    return Spike(word, hypothesis.starts[first], end, min(hypothesis.probabilities[first : last + 1]), first)


def widened_words(
    spikes: list[Spike],
    loudness: Samples,
    seconds_per_frame: float,
    offset: float,
    duration: float,
    is_causal: bool = False,
) -> list[Word]:
    def seconds(frame: int) -> float:
        return round(offset + min(frame * seconds_per_frame, duration), 3)

    most = round(_MOST_ADDED_SECONDS / seconds_per_frame)
    spans = _widened([(spike.start, spike.end) for spike in spikes], loudness.tolist(), most, is_causal)
    return [
        Word(spike.word, seconds(start), seconds(end), round(spike.confidence, 4))
        for spike, (start, end) in zip(spikes, spans, strict=True)
    ]


def joined_words(words: Sequence[Word], after: Sequence[Word] = ()) -> str:
    """Returns the words as text that continues those in `after`. Some scripts have no spaces."""
    text = last = after[-1].word if after else ""
    for each in words:
        is_unspaced = text and separates_words(text[-1], each.word[0])
        text += each.word if is_unspaced or not text else f" {each.word}"
    return text[len(last) :]


def _last_spoken(tokens: list[int], first: int, last: int, vocabulary: Vocabulary) -> int:
    """Punctuation has no sound, and a model may emit it only when the next word begins."""
    while last > first and vocabulary.is_silent(tokens[last]):
        last -= 1
    return last


def _parts(
    word: tuple[str, int, int], tokens: list[int], vocabulary: Vocabulary
) -> list[tuple[str, int, int]]:
    """In a script without spaces, a "word" may be a whole talk. There each token counts as one."""
    whole, first, last = word
    if not has_unspaced_script(whole):
        return [word]
    parts: list[tuple[str, int, int]] = []
    for index in range(first, last + 1):
        text = vocabulary.decode(tokens[first : index + 1])
        if text.endswith("\ufffd") and index < last:  # Only some of a character's bytes so far.
            continue
        if text and parts and not separates_words(parts[-1][0][-1], text[0]):
            earlier, first, _ = parts.pop()
            text = earlier + text
        parts += [(text, first, index)] if text else []
        first = index + 1
    # A label of several words cannot be shared out.
    return parts if "".join(text for text, _, _ in parts) == whole else [word]


def _widened(
    spikes: list[tuple[int, int]], loudness: list[float], most: int, is_causal: bool
) -> Iterator[tuple[int, int]]:
    """A token spans only a short spike, so each word is widened until it fades or meets another.

    A TDT's token can also reach into a pause, which is cut off.
    """
    previous_end = 0
    for index, (start, end) in enumerate(spikes):
        next_start = spikes[index + 1][0] if index + 1 < len(spikes) else len(loudness)
        start = min(max(start, previous_end), end)  # Words can share a token.
        earliest, latest = max(previous_end, start - most), min(next_start, end + most)
        known = max(next_start, end) if is_causal else len(loudness)
        near = loudness[max(0, start - 2 * most) : min(end + 2 * most, known)]
        peak = max(loudness[max(0, start - most // 2) : min(end + most // 2, known)], default=0)
        faded = max(peak - _FADED_DECIBELS, min(near) + _NOISE_DECIBELS)
        while end > start + 1 and loudness[end - 1] <= faded < peak:
            end -= 1
        while start < end - 1 and loudness[start] <= faded < peak:
            start += 1
        while start > earliest and loudness[start - 1] > faded:
            start -= 1
        while end < latest and loudness[end] > faded:
            end += 1
        previous_end = end
        yield start, end
