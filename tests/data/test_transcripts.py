import string
from itertools import groupby, product

import pytest

from halfstep.data.corpus import Clip
from halfstep.data.manifest import Utterance
from halfstep.data.transcripts import check_text, frames_needed, keep_alignable
from halfstep.data.vocabulary import CharacterVocabulary
from halfstep.errors import UserError

ENGLISH = CharacterVocabulary(list(" " + string.ascii_lowercase))


def clips(*texts):
    return [
        Clip(Utterance(f"{line}.wav", text=text, manifest="train.json", line=line), samples=1600)
        for line, text in enumerate(texts, start=1)
    ]


def five_frames(samples):
    return samples // 320


def test_text_that_fits_draws_no_remark(said):
    check_text(clips("yes", "no"), ENGLISH, name="train")
    assert keep_alignable(clips("yes", "no"), ENGLISH, five_frames) == clips("yes", "no")
    assert said.text == ""


def test_changed_case_and_unknown_characters_are_reported(said):
    check_text(clips("YES", "room 101", "zero\u200bwidth"), ENGLISH, name="train")
    assert "case of 1 transcript" in said.text
    assert "train.json, line 2" in said.text
    assert "'1' × 2, '0' × 1, U+200B zero width space × 1" in said.text


@pytest.mark.parametrize(("texts", "cause"), [(["да нет", "ok"], r"'д' × 1.*Most"), (["", " "], "empty")])
def test_text_that_would_be_lost_stops_the_run(texts, cause):
    with pytest.raises(UserError, match=cause):
        check_text(clips(*texts), ENGLISH, name="train")


def test_silence_alone_can_be_scored(said):
    check_text(clips("", ""), ENGLISH, name="test")
    assert "2 clips with an empty transcript" in said.text


def test_frames_needed_is_the_length_of_the_shortest_ctc_path():
    shortest = {}
    for length in range(1, 8):
        for path in product((0, 1, "blank"), repeat=length):
            shortest.setdefault(tuple(token for token, _ in groupby(path) if token != "blank"), length)
    assert {tokens: frames_needed(tokens) for tokens in shortest} == shortest


def test_exactly_the_clips_that_cannot_be_aligned_are_named_and_left_out(said):
    kept = keep_alignable(clips("seven", "three", "", "good"), ENGLISH, five_frames)
    assert [clip.utterance.line for clip in kept] == [1, 3, 4]
    assert "train.json, line 2: 2.wav is 0.1 s long, too short for its 5-character transcript" in said.text
    assert "subwords" not in said.text


def test_many_such_clips_suggest_subwords_and_all_stop_the_run(said):
    keep_alignable(clips("one", "eleven", "twelve"), ENGLISH, five_frames)
    assert "subwords" in said.text
    with pytest.raises(UserError, match="less subsampling"):
        keep_alignable(clips("eleven"), ENGLISH, five_frames)
