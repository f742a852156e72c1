"""What preparing any corpus shares: its errors, and the manifests that it ends with."""

import lzma
import os
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import soundfile

from halfstep.data.archives import is_archive, unpack
from halfstep.data.manifest import write_manifest
from halfstep.errors import UserError
from halfstep.messages import counted, listed, say

Record = dict[str, Any]
_DAMAGE = (tarfile.TarError, zipfile.BadZipFile, BadGzipFile, zlib.error, lzma.LZMAError, EOFError)


@contextmanager
def explained_failures(source: Path, dest: Path, remedy: str) -> Iterator[None]:
    try:
        yield
    except _DAMAGE as error:
        raise UserError(f"{source} is truncated or damaged ({error}). {remedy}") from None
    except (OSError, soundfile.LibsndfileError) as error:
        raise UserError(f"cannot prepare {source} in {dest}: {error}. Check both paths.") from None


def absolute(path: Path) -> Path:
    """Without `..`, but with links as they are."""
    return Path(os.path.abspath(path.expanduser()))  # noqa: PTH100


def refuse_unless_archive(source: Path, remedy: str) -> None:
    if not is_archive(source):
        raise UserError(f"{source} is not a folder, nor a whole tar or zip archive. {remedy}")


def unpacked(archive: Path, dest: Path, remedy: str) -> Path:
    refuse_unless_archive(archive, remedy)
    folder = dest / "unpacked" / re.sub(r"(?<=.)\.tar$", "", archive.stem)
    unpack(archive, folder)
    return folder


def record_of(audio: Path, seconds: float, dest: Path) -> Record:
    """Audio within `dest` gets a relative path, so that the folder can be moved."""
    written = audio.relative_to(dest) if audio.is_relative_to(dest) else audio
    return {"audio_filepath": written.as_posix(), "duration": seconds}


def refuse_faults(faults: Sequence[str], corpus: Path) -> None:
    if faults:
        raise UserError(f"{counted(len(faults), 'recording')} of {corpus} cannot be used:{listed(faults)}")


def write_manifests(splits: Mapping[str, Sequence[Record]], dest: Path) -> dict[str, Path]:
    dest.mkdir(parents=True, exist_ok=True)
    manifests = {split: dest / f"{split}.json" for split in splits}
    for split, records in splits.items():
        write_manifest(manifests[split], records)
        say(f"{split}: {counted(len(records), 'clip')} in {manifests[split]}")
    return manifests
