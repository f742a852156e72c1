"""Scripts that put no spaces between words: Chinese, Japanese, Thai, Lao, Khmer, Burmese and Tibetan."""

import re
import unicodedata

_UNSPACED = re.compile(
    "[\u0e00-\u109f\u1780-\u17ff\u3001-\u30ff\u3400-\u9fff\uf900-\ufaff\uff01-\uff9f\U00020000-\U0003ffff]"
)
_NEVER_FIRST = (
    "ぁぃぅぇぉっゃゅょァィゥェォッャュョー々ะาำๅๆະາຳ"  # Small kana, and signs that lengthen or repeat.
)
_NEVER_LAST = "เแโใไເແໂໃໄ\u17d2\u1039"  # Vowels that precede their consonant, and signs that stack the next.


def has_unspaced_script(text: str) -> bool:
    return _UNSPACED.search(text) is not None


def belong_together(before: str, after: str) -> bool:
    """Whether two adjacent characters must stay on one line."""
    kind_before, kind_after = unicodedata.category(before), unicodedata.category(after)
    return (
        kind_before in ("Ps", "Pi", "Cf")
        or kind_after in ("Mn", "Mc", "Me", "Cf", "Pe", "Pf", "Po")
        or before in _NEVER_LAST
        or after in _NEVER_FIRST
    )


def parts_words(before: str, after: str) -> bool:
    """Whether a word may end between two adjacent characters, although there is no space."""
    return has_unspaced_script(before + after) and not belong_together(before, after)
