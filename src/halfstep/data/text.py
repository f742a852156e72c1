"""Unicode clean-up of transcripts, for any script."""

import re
import unicodedata
from functools import cache

APOSTROPHES = "'’‘ʼ"
_JOINERS = "\u200c\u200d"  # Part of the spelling in Persian and in Indic scripts.
_OUTER_APOSTROPHES = re.compile(r"(?<![^ ])'+|'+(?![^ ])")


def tidy(text: str) -> str:
    """Composed characters (NFC), and single spaces between words."""
    return " ".join(unicodedata.normalize("NFC", text).split())


def is_punctuation(character: str) -> bool:
    return unicodedata.category(character).startswith("P")


def clean_for_scoring(text: str) -> str:
    """Fold case and remove punctuation, except apostrophes inside words. `Twenty-one` is two words."""
    folded = unicodedata.normalize("NFD", text).casefold()
    return tidy(_OUTER_APOSTROPHES.sub("", "".join(map(_scored_as, folded))))


@cache
def _scored_as(character: str) -> str:
    if character in APOSTROPHES:
        return "'"
    if character.isspace() or is_punctuation(character):
        return " "
    is_invisible = unicodedata.category(character) == "Cf" and character not in _JOINERS
    return "" if is_invisible else character
