"""Turning documents into tokens, a few megabytes at a time."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from halfstep.config.language import TextReading
from halfstep.data.documents import Piece, read_pieces
from halfstep.data.prefetch import prefetched
from halfstep.data.text_tokenizers import Characters, Ids, Tokenizer
from halfstep.messages import counted, note, warn

_CHARACTERS_AT_ONCE = 1 << 21
_PIECES_AT_ONCE = 1 << 13
_LEAD = "a"


class Run(NamedTuple):
    tokens: Ids
    ends: Ids
    """Where each document that ends in it does so, counted from the start of all runs."""


def id_type(tokenizer: Tokenizer) -> np.dtype[Any]:
    return np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")


def learn_characters(files: Sequence[Path], reading: TextReading) -> Characters:
    return Characters.of(piece.text for piece in read_pieces(files, reading))


def tokenized(files: Sequence[Path], tokenizer: Tokenizer, reading: TextReading, name: str) -> Iterator[Run]:
    """Each document is followed by the end token. Empty ones are left out, and counted in a note."""
    total = empty = unknown = 0
    is_open, end = False, np.array([tokenizer.end])
    # The tokenizer has threads of its own. Two more keep it busy while Python reads and writes.
    batches = prefetched(partial(_encode, tokenizer), _batches(read_pieces(files, reading)), 2, ahead=2)
    for batch in batches:
        parts, ends = [end[:0]], []
        for ids, is_last in batch:
            parts.append(ids)
            total, is_open = total + len(ids), is_open or len(ids) > 0
            empty += is_last and not is_open
            if is_last and is_open:
                parts.append(end)
                ends.append(total := total + 1)
                is_open = False
        tokens = np.concatenate(parts, dtype=id_type(tokenizer), casting="unsafe")
        unknown += 0 if tokenizer.unknown is None else int((tokens == tokenizer.unknown).sum())
        yield Run(tokens, np.array(ends, "<i8"))
    if empty:
        note(f"{name}: skipped {counted(empty, 'empty document')}")
    if unknown:
        warn(
            f"{name}: the tokenizer does not know {unknown:,} of the {total:,} tokens, which read as unknown."
        )


def _batches(pieces: Iterable[Piece]) -> Iterator[list[tuple[Piece, bool]]]:
    """Each piece, and whether it goes on from the one before."""
    batch: list[tuple[Piece, bool]] = []
    size, goes_on = 0, False
    for piece in pieces:
        batch.append((piece, goes_on))
        size, goes_on = size + len(piece.text), not piece.is_last
        if size >= _CHARACTERS_AT_ONCE or len(batch) >= _PIECES_AT_ONCE:
            yield batch
            batch, size = [], 0
    yield batch


def _encode(tokenizer: Tokenizer, batch: list[tuple[Piece, bool]]) -> list[tuple[Ids, bool]]:
    """A piece from within a document is led by a word, since some tokenizers mark the start of a text."""
    leads = [goes_on and piece.text[:1].isspace() for piece, goes_on in batch]
    texts = [_LEAD * is_led + piece.text for is_led, (piece, _) in zip(leads, batch, strict=True)]
    lead, *encoded = tokenizer.encode([_LEAD, *texts])
    return [
        (ids[len(lead) * is_led :], piece.is_last)
        for ids, is_led, (piece, _) in zip(encoded, leads, batch, strict=True)
    ]
