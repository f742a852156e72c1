"""Reading what is to be transcribed: recordings, folders of them, and manifests."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from halfstep.data.audio import Recording, find_audio, load_audio
from halfstep.data.corpus import cut_short_warning, is_cut_short
from halfstep.data.manifest import EXPECTED_FORM, Utterance, iter_manifest, looks_like_manifest
from halfstep.data.prefetch import prefetched
from halfstep.errors import AudioError, UserError
from halfstep.messages import counted, note, warn

Source = str | os.PathLike[str]
Sources = Source | Iterable[Source]
Heard = tuple[Utterance, Recording | AudioError]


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


def read_all(
    utterances: Iterable[Utterance], sample_rate: int, channel: int | None, workers: int
) -> Iterator[Heard]:
    """Each recording or its fault, decoded in the background, with one notice of what is converted or cut."""

    def read(each: Utterance) -> Heard:
        try:
            return each, load_audio(
                each.path, sample_rate, offset=each.offset, duration=each.duration, channel=channel
            )
        except AudioError as error:
            return each, error

    has_noted, cut_short = False, []
    for utterance, recording in prefetched(read, utterances, workers, ahead=4 * workers):
        if isinstance(recording, Recording):
            if is_cut_short(utterance, recording.source_seconds):
                cut_short.append(utterance.where)
            rate, channels = recording.source_rate, recording.source_channels
            if not has_noted and (rate != sample_rate or (channels > 1 and channel is None)):
                has_noted, how = True, "averaged to one channel and " * (channel is None)
                note(
                    f"{utterance.path} has {counted(channels, 'channel')} at {rate} Hz. "
                    f"Such audio is {how}resampled to {sample_rate} Hz."
                )
        yield utterance, recording
    if cut_short:
        warn(cut_short_warning(cut_short))


def in_batches(heard: Iterable[Heard], most_clips: int, enough_samples: int) -> Iterator[list[Heard]]:
    batch: list[Heard] = []
    samples = 0
    for utterance, recording in heard:
        batch.append((utterance, recording))
        samples += len(recording.samples) if isinstance(recording, Recording) else 0
        if len(batch) >= most_clips or samples >= enough_samples:
            yield batch
            batch, samples = [], 0
    if batch:
        yield batch
