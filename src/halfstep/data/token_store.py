"""The token store: a folder with all tokens in one memory-mapped file, and what they were made from."""

import hashlib
import json
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from halfstep.config.json_reading import read_json
from halfstep.config.language import TextReading
from halfstep.data.text_tokenizers import Ids, Tokenizer, read_tokenizer
from halfstep.data.tokenizing import id_type, tokenized
from halfstep.errors import UserError
from halfstep.messages import counted, progress_bar, say

FORMAT, FORMAT_VERSION = "halfstep tokens", 1
FILES = ABOUT, TOKENS, STARTS, TOKENIZER = "tokens.json", "tokens.bin", "tokens.starts", "tokens.tokenizer"
_AGAIN = "Run `halfstep prepare tokens` again"


@dataclass(frozen=True)
class Mapped:
    """An array in a file. It travels to other processes as its path."""

    path: Path
    dtype: np.dtype[Any]
    count: int
    offset: int = 0

    @cached_property
    def _array(self) -> Ids:
        return (
            np.memmap(self.path, self.dtype, "r", self.offset, self.count) if self.count else np.zeros(0, int)
        )

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, index: Any) -> Any:
        return self._array[index]

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self.path.absolute(), self.dtype, self.count, self.offset)


@dataclass(frozen=True)
class TokenStore:
    name: str
    tokens: Mapped | Ids
    documents: int
    start_of: Callable[[int], int]
    """Where the document of this number begins."""
    tokenizer: Tokenizer | None
    """Unless its files do not tell."""


def is_store(folder: Path) -> bool:
    with suppress(OSError, ValueError, AttributeError):
        return read_json(folder / ABOUT).get("format") == FORMAT
    return False


def stored_tokenizer(folder: Path) -> Tokenizer:
    return read_tokenizer(_about(folder)["tokenizer"], folder, TOKENIZER)


def open_store(folder: Path, name: str | None = None) -> TokenStore:
    about = _about(folder)
    if changed := [each["path"] for each in about["sources"] if _has_changed(each)]:
        raise UserError(f"{changed[0]} has changed since {folder} was prepared from it. {_AGAIN}.")
    tokens = Mapped(folder / TOKENS, np.dtype(about["dtype"]), about["tokens"])
    starts = Mapped(folder / STARTS, np.dtype("<i8"), about["documents"] + 1)
    for part in (tokens, starts):
        if not part.path.is_file() or part.path.stat().st_size != part.count * part.dtype.itemsize:
            raise UserError(f"{part.path} is missing or cut short. {_AGAIN}, or copy the whole folder.")
    return TokenStore(
        name or str(folder), tokens, about["documents"], starts.__getitem__, stored_tokenizer(folder)
    )


def write_store(
    files: Sequence[Path], folder: Path, tokenizer: Tokenizer, reading: TextReading, name: str
) -> None:
    """Unless the folder holds just these tokens already. An earlier store is replaced only by a whole one."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".tokens.lock"):
        if not is_store(folder) and (taken := [file for file in FILES if (folder / file).exists()]):
            raise UserError(
                f"{folder / taken[0]} exists, and is no part of a token store. Name another folder."
            )
        recipe = {"tokenizer_fingerprint": tokenizer.fingerprint, "reading": reading.model_dump()}
        if _is_current(folder, files, recipe):
            say(f"the tokens of {name} in {folder} are up to date")
            return
        drafts = {file: folder / f".{file}.draft" for file in FILES}
        try:
            about = {"format": FORMAT, "format_version": FORMAT_VERSION, "tokenizer": tokenizer.description}
            about |= recipe | {"dtype": id_type(tokenizer).str, "sources": [*map(_record, files)]}
            # Until the new one is whole, a description without counts marks the files as ours.
            drafts[TOKENIZER].write_text(json.dumps(about), encoding="utf-8")
            counts = _write_tokens(files, drafts, tokenizer, reading, name)
            drafts[TOKENIZER].replace(folder / ABOUT)
            drafts[TOKENIZER].write_bytes(tokenizer.content)
            drafts[ABOUT].write_text(json.dumps(about | counts, indent=1), encoding="utf-8")
            for file in reversed(FILES):
                drafts[file].replace(folder / file)
        finally:
            for draft in drafts.values():
                draft.unlink(missing_ok=True)
    say(f"{name}: {counted(counts['tokens'], 'token')} in {counted(counts['documents'], 'document')}")


def _write_tokens(
    files: Sequence[Path], drafts: dict[str, Path], tokenizer: Tokenizer, reading: TextReading, name: str
) -> dict[str, int]:
    counts = {"tokens": 0, "documents": 0}
    with drafts[TOKENS].open("wb") as tokens, drafts[STARTS].open("wb") as starts, progress_bar() as bar:
        task = bar.add_task(f"tokenizing {name}", total=None)
        starts.write(bytes(8))
        for run in tokenized(files, tokenizer, reading, name):
            tokens.write(run.tokens.data)
            starts.write(run.ends.data)
            counts["tokens"] += len(run.tokens)
            counts["documents"] += len(run.ends)
            bar.update(task, completed=counts["tokens"])
        for file in (tokens, starts):
            file.flush()
            os.fsync(file.fileno())
    if not counts["tokens"]:
        raise UserError(f"{name} holds no text. Give a file that does.")
    return counts


def _about(folder: Path) -> dict[str, Any]:
    about = read_json(folder / ABOUT)
    if (version := about.get("format_version")) != FORMAT_VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this halfstep reads version {FORMAT_VERSION}. "
            f"{_AGAIN}, or upgrade halfstep."
        )
    if not about.keys() >= {"tokens", "documents", "dtype", "sources", "tokenizer"}:
        raise UserError(f"{folder} was not prepared to the end. {_AGAIN}.")
    return about


def _is_current(folder: Path, files: Sequence[Path], recipe: dict[str, Any]) -> bool:
    with suppress(UserError, OSError):
        about = _about(folder)
        paths = [each["path"] for each in about["sources"]]
        if paths == [str(file.resolve()) for file in files] and all(
            about.get(k) == recipe[k] for k in recipe
        ):
            return open_store(folder).documents > 0
    return False


def _record(path: Path) -> dict[str, Any]:
    status = path.stat()
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
    return {
        "path": str(path.resolve()),
        "bytes": status.st_size,
        "time": status.st_mtime_ns,
        "sha256": digest,
    }


def _has_changed(record: dict[str, Any]) -> bool:
    """A source that is gone has not: a store may be moved without its text."""
    with suppress(OSError):
        status = (path := Path(record["path"])).stat()
        is_touched = status.st_mtime_ns != record["time"]
        return status.st_size != record["bytes"] or (
            is_touched and _record(path)["sha256"] != record["sha256"]
        )
    return False
