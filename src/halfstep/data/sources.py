"""Listing what is to be transcribed: recordings, folders of them, and manifests."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from halfstep.data.audio import find_audio
from halfstep.data.manifest import EXPECTED_FORM, Utterance, iter_manifest, looks_like_manifest
from halfstep.errors import UserError

Source = str | os.PathLike[str]
Sources = Source | Iterable[Source]


def as_list(sources: Sources) -> list[str]:
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else [os.fspath(s) for s in sources]


def iter_utterances(sources: Iterable[str]) -> Iterator[Utterance]:
    for source in sources:
        if Path(source).is_dir():
            if not (recordings := find_audio(source)):
                raise UserError(f"the folder {source} holds no audio files. Name recordings or a manifest.")
            yield from (Utterance(str(path)) for path in recordings)
        elif is_manifest(source):
            yield from iter_manifest(source, need_text=False)
        elif (
            Path(source).suffix.lower() in (".txt", ".csv", ".tsv", ".lst", ".scp") and Path(source).is_file()
        ):
            raise UserError(
                f"{source} is text, not audio. Name the recordings or their folder, or write a manifest. "
                f"{EXPECTED_FORM}"
            )
        else:
            yield Utterance(source)


def is_manifest(path: str) -> bool:
    return Path(path).suffix.lower() in (".json", ".jsonl") or looks_like_manifest(path)


def scored_utterances(manifests: list[str]) -> tuple[int, Iterator[Utterance]]:
    """How many lines there are, and the lines. All faults are found first, but no line is kept in memory."""
    count, faults = 0, []
    parts: list[Iterable[Utterance]] = []
    for manifest in manifests:
        try:
            if Path(manifest).is_fifo():  # It can be read only once.
                parts.append(lines := list(iter_manifest(manifest, need_text=True)))
                count += len(lines)
            else:
                count += sum(1 for _ in iter_manifest(manifest, need_text=True))
                parts.append(iter_manifest(manifest, need_text=True))
        except UserError as error:
            faults.append(str(error))
    if faults or not count:
        raise UserError("\n".join(faults) or "there is nothing to score. Give at least one manifest.")
    return count, chain.from_iterable(parts)
