"""A reference and an output, word by word."""

import unicodedata
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from rapidfuzz.distance import Levenshtein

from halfstep.data.text import clean_for_scoring, tidy


class Stretch(NamedTuple):
    kind: str
    """`equal`, `replace`, `delete` or `insert`."""
    words: list[str]


@dataclass(frozen=True)
class Differences:
    reference: list[Stretch]
    output: list[Stretch]
    words: int
    """Of the reference."""
    errors: Counter[str]
    """Words, by kind."""
    is_right_to_left: bool


def differences(reference: str, output: str, clean_up: bool) -> Differences:
    """With the alignment and the clean-up of the word error rate, so that the counts agree with it."""
    prepare = clean_for_scoring if clean_up else tidy
    wanted, got = prepare(reference).split(), prepare(output).split()
    above, below, errors = [], [], Counter[str]()
    for edit in Levenshtein.opcodes(wanted, got):
        old, new = wanted[edit.src_start : edit.src_end], got[edit.dest_start : edit.dest_end]
        above += [Stretch(edit.tag, old)] if old else []
        below += [Stretch(edit.tag, new)] if new else []
        if edit.tag != "equal":
            errors[edit.tag] += max(len(old), len(new))
    # By most letters: a browser would go by the first, and a Persian sentence may begin with a Latin name.
    letters = Counter(map(unicodedata.bidirectional, reference if wanted else output))
    return Differences(above, below, len(wanted), errors, letters["R"] + letters["AL"] > letters["L"])
