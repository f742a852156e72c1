"""Letter case: the rule that a label stands for, and the spellings that no rule gives."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from halfstep.data.marks import ends_sentence


def lowered(text: str) -> str:
    """Of the same length."""
    return text.replace("İ", "i").lower()


def has_capital(word: str) -> bool:
    """At its first letter or digit."""
    first = next((character for character in word if character.isalnum()), "")
    return first.isupper() or first.istitle()


def capitalized(word: str) -> str:
    """A letter without a capital of its own, such as ß, stays."""
    place = next((place for place, character in enumerate(word) if character.isalnum()), 0)
    capital = word[place : place + 1].title()
    return word[:place] + capital + word[place + 1 :] if capital.lower() == word[place] else word


def is_regular(word: str) -> bool:
    """Whether its lower-case form and its label give it back."""
    return word in (lowered(word), capitalized(lowered(word)))


def is_all_capitals(text: str) -> bool:
    """As some recognisers write. A few capitals amid a script without case are not that."""
    return text.isupper() and 2 * sum(map(str.isupper, text)) > sum(map(str.isalpha, text))


@dataclass
class Spellings:
    """Irregular spellings by the lower-case word."""

    always: dict[str, str] = field(default_factory=dict)
    """Of words that are seldom written otherwise: NASA, iPhone."""
    within: dict[str, str] = field(default_factory=dict)
    """Of others, when they get a capital within a sentence: US, IT."""
    opening: dict[str, str] = field(default_factory=dict)
    """The same at a sentence's start."""

    def spell(self, word: str, is_capital: bool, is_opening: bool) -> str:
        """Of a lower-case word."""
        if word in self.always or not is_capital:
            return self.always.get(word, word)
        return (self.opening if is_opening else self.within).get(word) or capitalized(word)

    def __or__(self, newer: "Spellings") -> "Spellings":
        return Spellings(self.always | newer.always, self.within | newer.within, self.opening | newer.opening)


def learn_spellings(lines: Iterable[tuple[Sequence[str], Sequence[str]]]) -> Spellings:
    """From each line's words, and the marks after them."""
    seen: Counter[tuple[str, str]] = Counter()
    for words, marks in lines:
        seen.update(zip(words, [".", *marks], strict=False))
    irregular = {lowered(word) for word, _ in seen if not is_regular(word)}
    forms: defaultdict[str, tuple[Counter[str], Counter[str]]] = defaultdict(lambda: (Counter(), Counter()))
    for (word, before), count in seen.items():
        if lowered(word) in irregular:
            forms[lowered(word)][ends_sentence(before)][word] += count
    spellings = Spellings()
    for word, (within, opening) in sorted(forms.items()):
        [(commonest, count)] = (within + opening).most_common(1)
        if not is_regular(commonest) and count > 0.7 * (within + opening).total():
            spellings.always[word] = commonest
            continue
        for table, counts in ((spellings.within, within), (spellings.opening, opening or within)):
            form = next((form for form, _ in counts.most_common() if form != word), word)
            if not is_regular(form):
                table[word] = form
    return spellings
