"""Splitting a text, and matching its words with a transcript's."""

import random
import tracemalloc
from functools import cache
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rapidfuzz.distance import Levenshtein

from halfstep.tasks.asr.alignment.matching import EDIT, MATCH, Words, match_words
from halfstep.tasks.asr.alignment.result import Passage
from halfstep.tasks.asr.alignment.text import split_text


@st.composite
def word_lists(draw):
    words = draw(st.lists(st.sampled_from(["a", "an", "ant", "plant", "planets", "xylophone"]), max_size=9))
    return Words(words, [draw(st.integers(1, 6)) for _ in range(len(words) + 1)])


def best_score(text, heard, may_jump):
    @cache
    def after(i, j):
        scores = []
        if i:
            scores.append(after(i - 1, j) - EDIT * len(text.spellings[i - 1]))
        if j:
            scores.append(after(i, j - 1) - EDIT * len(heard.spellings[j - 1]))
        if i and j:
            pair = text.spellings[i - 1], heard.spellings[j - 1]
            edits = Levenshtein.distance(*pair)
            scores.append(after(i - 1, j - 1) + MATCH * (max(map(len, pair)) - edits) - EDIT * edits)
        for a, b in ((a, b) for a in range(i + 1) for b in range(j + 1) if may_jump and (a, b) != (i, j)):
            scores.append(after(a, b) - text.cuts[a] - heard.cuts[b] - text.cuts[i] - heard.cuts[j])
        return max(scores, default=0)

    return after(len(text.spellings), len(heard.spellings))


@settings(max_examples=100)
@given(word_lists(), word_lists())
def test_the_matches_cover_both_sides_with_the_best_score(text, heard):
    matches, score = match_words(text, heard), 0
    assert [i for match in matches for i in match.text] == list(range(len(text.spellings)))
    assert [j for match in matches for j in match.heard] == list(range(len(heard.spellings)))
    for kind, *ranges in matches:
        sides = list(zip((text, heard), ranges, strict=True))
        parts = [Words([side.spellings[n] for n in span], []) for side, span in sides]
        if kind == "jump":
            score -= sum(side.cuts[span.start] + side.cuts[span.stop] for side, span in sides)
        else:
            score += best_score(*parts, may_jump=False)
        assert kind != "equal" or parts[0] == parts[1]
    assert score == best_score(text, heard, may_jump=True)


def plain(words):
    return Words(words, [10] * (len(words) + 1))


@pytest.mark.slow
def test_long_missing_passages_stay_whole_in_little_memory():
    rng = random.Random(0)
    vocabulary = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 7))) for _ in range(300)]
    first, unspoken, middle, extra, last = (rng.choices(vocabulary, k=k) for k in (700, 900, 30, 900, 700))
    tracemalloc.start()
    matches = match_words(plain(first + unspoken + middle + last), plain(first + middle + extra + last))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    sizes = [(kind, len(text), len(heard)) for kind, text, heard in matches]
    assert sizes == [
        ("equal", 700, 700),
        ("jump", 900, 0),
        ("equal", 30, 30),
        ("jump", 0, 900),
        ("equal", 700, 700),
    ]
    assert peak < 2330**2 * 2  # a quarter of the whole table


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            'Dr. J. R. Lee left at 3.30 p.m. today. "Why?" she asked. So did I. Go',
            ["Dr. J. R. Lee left at 3.30 p.m. today.", '"Why?" she asked.', "So did I.", "Go"],
        ),
        ("one line\r\nand another\n\n", ["one line", "and another"]),
        (
            "Title\n\nIt is wrapped. As\nLondon prints it. It\nends.",
            ["Title", "It is wrapped.", "As London prints it.", "It ends."],
        ),
        ("A heading\nOne sentence.\nAnd another.", ["A heading", "One sentence.", "And another."]),
        ("今日は晴れ。「明日」 も。", ["今日は晴れ。", "「明日」 も。"]),
        (" \n", []),
    ],
)
def test_sentences(text, expected):
    words = split_text(text)
    ends = [0, *(index for index, word in enumerate(words, 1) if word.ends_sentence)]
    assert [Passage(words[a:b]).text for a, b in pairwise(ends)] == expected


@given(st.text("aB1 .?\n\r\u00a0\u2028字。「é\u0301ก\u0e31"))
def test_splitting_loses_only_the_kind_of_space(text):
    words = split_text(text)
    assert Passage(words).text == " ".join(text.split())
    assert not words or words[-1].ends_sentence
