import pytest
from hypothesis import given
from hypothesis import strategies as st

from halfstep.data.corpus import Clip
from halfstep.data.hold_out import hold_out
from halfstep.data.manifest import Utterance
from halfstep.errors import UserError


def corpus(sizes, root="/data", key=None):
    """Each clip's `line` is its speaker's number."""
    return [
        Clip(
            Utterance(f"{root}/{'all' if key else who}/{who}-{n}.wav", line=who, fields={key: who}),
            samples=1,
        )
        for who, size in enumerate(sizes)
        for n in range(size)
    ]


@pytest.mark.parametrize("key", [None, "speaker", "speaker_id"])
def test_whole_speakers_are_held_out(key, said):
    train, val = hold_out(corpus([10] * 20, key=key), 0.1)
    assert len(val) == 20
    assert {clip.utterance.line for clip in train}.isdisjoint(clip.utterance.line for clip in val)
    assert "2 of the 20 speakers" in said.text


def test_single_clips_are_held_out_of_few_speakers(said):
    assert len(hold_out(corpus([50, 50]), 0.1)[1]) == 10
    assert "too few speakers" in said.text


@given(st.lists(st.integers(1, 30), min_size=2, max_size=12), st.floats(0.01, 0.99))
def test_the_split_is_a_partition_that_does_not_depend_on_the_place(sizes, share):
    clips, moved = corpus(sizes), corpus(sizes, root="/mnt/elsewhere")
    train, val = hold_out(clips, share)
    assert train
    assert val
    assert sorted(map(clips.index, train + val)) == list(range(len(clips)))
    assert list(map(clips.index, val)) == list(map(moved.index, hold_out(moved, share)[1]))


def test_one_clip_cannot_be_split():
    assert hold_out(corpus([1]), 0) == (corpus([1]), [])
    with pytest.raises(UserError, match="--val"):
        hold_out(corpus([1]), 0.1)
