"""Setting some training clips aside for validation."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from halfstep.data.clips import Clips
from halfstep.data.plan import Integers
from halfstep.errors import UserError
from halfstep.messages import counted, note


def hold_out(clips: Clips, share: float) -> tuple[Clips, Clips]:
    """Split into (train, val), by whole speakers where they make up about that share.

    The choice goes by hashes of names, so neither the seed nor the place of the data changes it.
    """
    if share == 0:
        return clips, clips.take([])
    if len(clips) < 2:
        raise UserError("one training clip is too few to hold any out for validation. Give --val MANIFEST.")
    wanted = min(max(round(share * len(clips)), 1), len(clips) - 1)
    speakers: dict[str, int] = {}
    speaker_of = np.array([speakers.setdefault(_speaker(clips, row), len(speakers)) for row in _rows(clips)])
    sizes = np.bincount(speaker_of).tolist()

    chosen, held = [], 0
    for speaker in _ranked(map(os.path.basename, speakers)).tolist():
        size = held + sizes[speaker]
        if abs(size - wanted) < abs(held - wanted) and size <= 1.5 * wanted and size < len(clips):
            chosen.append(speaker)
            held = size
    is_held = np.isin(speaker_of, chosen)
    how = f"all those of {len(chosen):,} of the {len(speakers):,} speakers"
    if held < wanted / 2:
        is_held = np.isin(np.arange(len(clips)), _ranked(_name(clips, row) for row in _rows(clips))[:wanted])
        how = "there are too few speakers to hold out whole ones, so new voices may score worse"
    note(f"holding out {counted(int(is_held.sum()), 'training clip')} for validation: {how}")
    return clips.take(np.flatnonzero(~is_held)), clips.take(np.flatnonzero(is_held))


def _rows(clips: Clips) -> Iterable[int]:
    return map(int, clips.rows)


def _speaker(clips: Clips, row: int) -> str:
    """As stated, or else the recording's folder. An archive says nothing of who speaks."""
    table = clips.table
    if speaker := table.speakers[row]:
        return speaker
    if table.places[table.place_of[row]][2]:
        return ""
    if clips.were_opened:
        return str(PurePath(table.line(row).utterance().path).parent)
    return _as_written(clips, row)[0]


def _name(clips: Clips, row: int) -> str:
    if not clips.were_opened:
        return f"{_as_written(clips, row)[2]} {clips.table.offsets[row]}"
    utterance = clips.table.line(row).utterance()
    return f"{PurePath(utterance.path).name} {utterance.offset} {utterance.text}"


def _as_written(clips: Clips, row: int) -> tuple[str, str, str]:
    """Folder, slash and name. Seeking every file of a large split would take too long."""
    return clips.table.audio[row].replace("\\", "/").rpartition("/")


def _ranked(names: Iterable[str]) -> Integers:
    hashes = (int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8]) for name in names)
    return np.argsort(np.fromiter(hashes, np.uint64), kind="stable")
