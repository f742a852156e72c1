"""What can be transcribed: recordings, folders of them, and manifests."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from halfstep.data.audio import find_audio
from halfstep.data.manifest import Utterance, iter_manifest, looks_like_manifest
from halfstep.errors import UserError

Source = str | os.PathLike[str]


def as_list(sources: Source | Iterable[Source]) -> list[str]:
    return [os.fspath(sources)] if isinstance(sources, str | os.PathLike) else [os.fspath(s) for s in sources]


def iter_utterances(sources: Iterable[str]) -> Iterator[Utterance]:
    for source in sources:
        if Path(source).is_dir():
            if not (recordings := find_audio(source)):
                raise UserError(f"the folder {source} holds no audio files. Name recordings or a manifest.")
            yield from (Utterance(str(path)) for path in recordings)
        elif is_manifest(source):
            yield from iter_manifest(source, need_text=False)
        else:
            yield Utterance(source)


def is_manifest(path: str) -> bool:
    return Path(path).suffix.lower() in (".json", ".jsonl") or looks_like_manifest(path)
