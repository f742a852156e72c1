"""A speech recognizer's output vocabulary, and conversion between its symbols and text."""

import copy
import io
import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any, Self

import sentencepiece

from halfstep.data.text.config import VocabularyConfig
from halfstep.data.text.normalization import (
    APOSTROPHES,
    UNKNOWN,
    UNKNOWN_PATTERN,
    is_punctuation,
    is_turkic_alphabet,
    looks_turkic,
    lowered,
    tidy,
    uppered,
)
from halfstep.data.text.tokenizers import (
    SPECIAL_SYMBOL,
    WORD_START,
    CharTokenizer,
    SentencePieceTokenizer,
    read_tokenizer_file,
)
from halfstep.errors import UserError
from halfstep.messages import counted, note

TOKENIZER_FILE = SentencePieceTokenizer.file


class Vocabulary:
    """A tokenizer with text normalization and word boundaries. Internally, blank's id is `len(symbols)`."""

    def __init__(
        self,
        tokenizer: CharTokenizer | SentencePieceTokenizer,
        blank: int | None = None,
        joins_punctuation: bool = False,
    ) -> None:
        """`joins_punctuation` is NeMo's rule: decoding removes one space before a punctuation mark."""
        self.tokenizer, self._joins_punctuation = tokenizer, joins_punctuation
        self.symbols = symbols = tokenizer.symbols
        self.blank = len(symbols) if blank is None else blank
        """The index of blank in the original model's outputs. Users see the classes in that order."""
        self.surfaces = tokenizer.surfaces
        """The bytes that each symbol adds to a transcript, which may be only part of a character."""
        self.model = tokenizer.content if isinstance(tokenizer, SentencePieceTokenizer) else b""
        """The serialized SentencePiece model. It is empty for a vocabulary of labels."""
        ordinary = [symbol for symbol in symbols if not SPECIAL_SYMBOL.fullmatch(symbol)]
        self._special = frozenset(symbols).difference(ordinary)
        letters = unicodedata.normalize("NFC", " ".join(ordinary))
        self._alphabet = frozenset(letters)
        self._case = lowered if letters.islower() else uppered if letters.isupper() else None
        self._is_turkic = False
        unknowns = (symbol.strip() for symbol in symbols if UNKNOWN_PATTERN.fullmatch(symbol.strip()))
        self._unknown_symbol = symbols[tokenizer.unknown or 0] if self.model else next(unknowns, UNKNOWN)
        inner = "".join(symbol for symbol in ordinary if not symbol.startswith((WORD_START, "##")))
        self._inner_punctuation = re.escape("".join(sorted(filter(is_punctuation, set(inner)))))

    @classmethod
    def from_labels(
        cls, labels: Sequence[str], blank: int | None = None, joins_punctuation: bool = False
    ) -> Self:
        return cls(CharTokenizer.from_symbols(labels), blank, joins_punctuation)

    @classmethod
    def from_sentencepiece(cls, model: bytes) -> Self:
        try:
            return cls(SentencePieceTokenizer(model))
        except (RuntimeError, ValueError):
            raise UserError("the tokenizer is damaged, or is not a SentencePiece model") from None

    @property
    def word_pattern(self) -> re.Pattern[str]:
        joins = self._joins_punctuation and self._inner_punctuation
        return re.compile(rf"\S+(?:\s[{self._inner_punctuation}]\S*)*" if joins else r"\S+")

    def with_nemo_spacing(self) -> Self:
        """Returns the vocabulary of a model that NeMo trained, which decodes as NeMo does."""
        vocabulary = copy.copy(self)
        vocabulary._joins_punctuation = True
        return vocabulary

    def with_tokenizer(self, tokenizer: CharTokenizer | SentencePieceTokenizer) -> "Vocabulary":
        """Returns the vocabulary of a tokenizer that has these symbols first. A last blank stays last."""
        blank = self.blank if self.blank < len(self.symbols) else None
        return Vocabulary(tokenizer, blank, self._joins_punctuation)

    def trained_on(self, texts: Iterable[str]) -> Self:
        """Returns the vocabulary with the casing rules of the texts' language, and with their spacing."""
        vocabulary, texts = copy.copy(self), list(texts)
        vocabulary._is_turkic = is_turkic_alphabet("".join(self._alphabet)) or looks_turkic(" ".join(texts))
        if self._joins_punctuation:
            words = (word for text in texts for word in self.word_pattern.findall(self.normalize(text)))
            vocabulary._joins_punctuation = not any(" " in word for word in words)
        return vocabulary

    @property
    def shown_order(self) -> list[int]:
        """The internal ids of all classes, in the original model's order."""
        count = len(self.symbols)
        return [*range(self.blank), count, *range(self.blank, count)]

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode_transcript(self.normalize(text))

    def unknown(self, text: str) -> Counter[str]:
        """Counts the characters that `encode` drops, or the words that a word model lacks."""
        return Counter(self.tokenizer.out_of_vocabulary(self.normalize(text)))

    def save(self, folder: Path) -> dict[str, Any]:
        """Writes the tokenizer's file, if any, and returns the description that `load_vocabulary` takes."""
        if self.model:
            (folder / TOKENIZER_FILE).write_bytes(self.model)
            return {"kind": "sentencepiece", "joins_marks": self._joins_punctuation}
        return {
            "kind": "characters",
            "labels": self.symbols,
            "blank": self.blank,
            "joins_marks": self._joins_punctuation,
        }

    def normalize(self, text: str) -> str:
        """Converts text to the case and Unicode form of the symbols, with single spaces between words."""
        is_turkic = not self._alphabet.isdisjoint("ıİ") and (self._is_turkic or looks_turkic(text))
        words = (
            word
            if word in self._special
            else self._unknown_symbol.join(
                self._spell(part, is_turkic) for part in UNKNOWN_PATTERN.split(word)
            )
            for word in tidy(text).split()
        )
        return " ".join(words)

    def _spell(self, word: str, is_turkic: bool) -> str:
        word = unicodedata.normalize("NFC", self._case(word, is_turkic)) if self._case else word
        return word if self._alphabet.issuperset(word) else "".join(self._respell(c, is_turkic) for c in word)

    def _respell(self, character: str, is_turkic: bool) -> str:
        """Returns an equivalent spelling of a character that the vocabulary lacks, if it has one."""
        if character in self._alphabet:
            return character
        spellings = list(APOSTROPHES) if character in APOSTROPHES else []
        for cased in (character, lowered(character, is_turkic), uppered(character, is_turkic)):
            parts = unicodedata.normalize("NFD", cased)
            spellings += [
                unicodedata.normalize("NFC", parts[:n]) + parts[n:] for n in range(len(parts), 0, -1)
            ]
        return next(filter(self._alphabet.issuperset, spellings), character)

    def decode(self, ids: Sequence[int]) -> str:
        """Returns the text of ids from which blanks and repeats have been removed."""
        text = b"".join([self.surfaces[token] for token in ids]).decode(errors="surrogateescape")
        return " ".join([_shown(word[0]) for word in self.word_pattern.finditer(text)])

    def is_silent(self, token: int) -> bool:
        """Returns whether the token writes nothing but punctuation."""
        if (known := self._silent_tokens.get(token)) is None:
            known = self._silent_tokens[token] = all(map(is_punctuation, self.decode([token])))
        return known

    @cached_property
    def _silent_tokens(self) -> dict[int, bool]:
        return {}

    def words(self, ids: Sequence[int]) -> list[tuple[str, int, int]]:
        """Returns each word of `decode(ids)`, with the indices in `ids` of its first and last tokens."""
        surfaces = [self.surfaces[token] for token in ids]
        ends = [*accumulate(map(len, surfaces))]
        text = b"".join(surfaces).decode(errors="surrogateescape")
        sizes = (len(character.encode(errors="surrogateescape")) for character in text)
        byte_at = range(len(text) + 1) if text.isascii() else [0, *accumulate(sizes)]
        return [
            (
                _shown(word[0]),
                bisect_right(ends, byte_at[word.start()]),
                bisect_right(ends, byte_at[word.end()] - 1),
            )
            for word in self.word_pattern.finditer(text)
        ]


def _shown(word: str) -> str:
    """Removes the spaces before marks, and replaces the bytes that form no character."""
    return "".join((word if word.isascii() else re.sub("[\udc80-\udcff]", "\ufffd", word)).split())


def load_vocabulary(folder: Path, description: Mapping[str, Any]) -> Vocabulary:
    """Loads the vocabulary that `Vocabulary.save` wrote to this folder."""
    match description:
        case {"kind": "characters", "labels": [*labels]} if all(isinstance(label, str) for label in labels):
            blank = description.get("blank", len(labels))
            if isinstance(blank, int) and 0 <= blank <= len(labels):
                with suppress(UnicodeError):
                    return Vocabulary.from_labels(labels, blank, bool(description.get("joins_marks", True)))
        case {"kind": "sentencepiece"}:
            vocabulary = read_sentencepiece(folder / TOKENIZER_FILE, "Copy the model's whole folder again.")
            return vocabulary.with_nemo_spacing() if description.get("joins_marks", True) else vocabulary
    raise UserError(f"{folder}: the model's vocabulary is damaged. Copy the model's whole folder again.")


def build_vocabulary(config: VocabularyConfig, texts: Iterable[str]) -> Vocabulary:
    """Returns the vocabulary that the config gives, or else builds one from the training text."""
    if config.is_given and config.kind == "characters" and config.labels is not None:
        return Vocabulary.from_labels(config.labels)
    if config.is_given and config.path is not None:
        remedy = "Name a SentencePiece model or its folder, or name none to have one learned from the text."
        return read_sentencepiece(Path(config.path).expanduser(), remedy)
    texts = list(texts)
    sentences = [sentence for text in texts if (sentence := tidy(UNKNOWN_PATTERN.sub(" ", text)))]
    if not sentences:
        raise UserError('no vocabulary can be learned: every training "text" is empty. Add the transcripts.')
    characters = sorted({" "}.union(*sentences))
    if config.kind == "characters":
        shown = "".join(characters[:100]) + ("..." if len(characters) > 100 else "")
        note(f'learned {counted(len(characters), "character")} from the training text: "{shown}"')
        return Vocabulary.from_labels(characters + [UNKNOWN] * any(map(UNKNOWN_PATTERN.search, texts)))
    if config.algorithm != "word" and config.size <= len(characters):
        raise UserError(
            f"a vocabulary of {counted(config.size, 'piece')} cannot hold the {len(characters):,} characters "
            f"of the training text and <unk>. Raise its size to {len(characters) + 1:,} or more."
        )
    vocabulary = Vocabulary.from_sentencepiece(train_sentencepiece(sentences, config))
    size = len(vocabulary.symbols)
    limit = f" (all that it allows, of up to {config.size:,})" if size < config.size else ""
    note(f"learned a {config.algorithm} tokenizer of {counted(size, 'piece')} from the training text{limit}")
    return vocabulary


def read_sentencepiece(path: Path, remedy: str) -> Vocabulary:
    """Reads a SentencePiece model, given its file or the folder that holds it."""
    if path.is_dir():
        found = list(path.glob(f"*{TOKENIZER_FILE}"))  # archives put a hash before the name
        path = found[0] if len(found) == 1 else path / TOKENIZER_FILE
    try:
        content = read_tokenizer_file(path)
    except OSError as error:
        raise UserError(f"the tokenizer {path} cannot be read: {error.strerror}. {remedy}") from None
    try:
        return Vocabulary.from_sentencepiece(content)
    except UserError as error:
        raise UserError(f"{path}: {error}. {remedy}") from None


def train_sentencepiece(sentences: list[str], config: VocabularyConfig) -> bytes:
    model = io.BytesIO()
    try:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(sentences),
            model_writer=model,
            model_type=config.algorithm,
            vocab_size=config.size,
            hard_vocab_limit=False,
            character_coverage=1.0,
            bos_id=-1,
            eos_id=-1,
            unk_surface=f" {UNKNOWN} ",
            normalization_rule_name="identity",  # The default rewrites joiners and compatibility characters.
            max_sentence_length=2**30,  # Longer ones would be skipped silently.
            num_threads=1,  # The pieces depend on the number of threads.
            minloglevel=2,
        )
    except (RuntimeError, ValueError) as error:
        raise UserError(
            f"no {config.algorithm} tokenizer can be learned from the training text ({error}). "
            "Use a vocabulary of characters, or name a tokenizer."
        ) from None
    return model.getvalue()
