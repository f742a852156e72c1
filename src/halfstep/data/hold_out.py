"""Setting some training clips aside for validation."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import PurePath

import numpy as np

from halfstep.data.clips import Clip, Clips, spread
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
    rows = map(int, clips.rows)
    speaker_of = np.array([speakers.setdefault(_speaker(clips, row), len(speakers)) for row in rows])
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
        singles = _ranked(map(_name, clips))[:wanted] if clips.were_opened else spread(len(clips), wanted)
        is_held = np.isin(np.arange(len(clips)), singles)
        how = "there are too few speakers to hold out whole ones, so new voices may score worse"
    note(f"holding out {counted(int(is_held.sum()), 'training clip')} for validation: {how}")
    return clips.take(np.flatnonzero(~is_held)), clips.take(np.flatnonzero(is_held))


def _speaker(clips: Clips, row: int) -> str:
    """As stated, or else the recording's folder. An archive says nothing of who speaks."""
    table = clips.table
    if speaker := table.speakers[row]:
        return speaker
    if table.places[table.place_of[row]][2]:
        return ""
    if clips.were_opened:
        return str(PurePath(table.line(row).utterance().path).parent)
    return table.audio[row].replace("\\", "/").rpartition("/")[0]  # seeking every file would take too long


def _name(clip: Clip) -> str:
    return f"{PurePath(clip.utterance.path).name} {clip.utterance.offset} {clip.utterance.text}"


def _ranked(names: Iterable[str]) -> Integers:
    hashes = (int.from_bytes(hashlib.sha256(name.encode(errors="replace")).digest()[:8]) for name in names)
    return np.argsort(np.fromiter(hashes, np.uint64), kind="stable")
