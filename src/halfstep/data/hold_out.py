"""Setting some training clips aside for validation."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePath

from halfstep.data.corpus import Clip
from halfstep.data.manifest import Utterance
from halfstep.errors import UserError
from halfstep.messages import counted, note


def hold_out(clips: Sequence[Clip], share: float) -> tuple[list[Clip], list[Clip]]:
    """Split into (train, val), by whole speakers where they make up about that share.

    The choice goes by hashes of names, so neither the seed nor the place of the data changes it.
    """
    if share == 0:
        return list(clips), []
    if len(clips) < 2:
        raise UserError("one training clip is too few to hold any out for validation. Give --val MANIFEST.")
    wanted = min(max(round(share * len(clips)), 1), len(clips) - 1)
    speakers: dict[PurePath, list[int]] = defaultdict(list)
    for index, clip in enumerate(clips):
        speakers[_speaker(clip.utterance)].append(index)

    held: set[int] = set()
    held_speakers = 0
    for speaker in sorted(speakers, key=lambda speaker: _rank(speaker.name)):
        size = len(held) + len(speakers[speaker])
        if abs(size - wanted) < abs(len(held) - wanted) and size <= 1.5 * wanted and size < len(clips):
            held.update(speakers[speaker])
            held_speakers += 1
    if len(held) >= wanted / 2:
        how = f"all those of {held_speakers:,} of the {len(speakers):,} speakers"
    else:
        held = set(sorted(range(len(clips)), key=lambda i: _rank(_name(clips[i].utterance)))[:wanted])
        how = "there are too few speakers to hold out whole ones, so new voices may score worse"
    note(f"holding out {counted(len(held), 'training clip')} for validation: {how}")
    return [c for i, c in enumerate(clips) if i not in held], [c for i, c in enumerate(clips) if i in held]


def _speaker(utterance: Utterance) -> PurePath:
    for key in ("speaker", "speaker_id"):
        if utterance.fields.get(key) not in (None, ""):
            return PurePath(str(utterance.fields[key]))
    return PurePath(utterance.path).parent


def _name(utterance: Utterance) -> str:
    return f"{PurePath(utterance.path).name} {utterance.offset} {utterance.text}"


def _rank(name: str) -> bytes:
    return hashlib.sha256(name.encode(errors="replace")).digest()
