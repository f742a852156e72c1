"""The clips of a split: opened and checked before a run starts, and loaded again while it runs."""

import os
from collections import Counter
from collections.abc import Callable, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from halfstep.config.speech_data import SpeechSplit
from halfstep.data.audio import Recording, check_stretch, load_audio, rounding_allowance, trim_silence
from halfstep.data.decoders import Samples, decode
from halfstep.data.manifest import Utterance, iter_manifest, read_manifests
from halfstep.data.text import tidy
from halfstep.errors import AudioError, UserError
from halfstep.messages import counted, listed, note, say, tracked, warn

_CLIPS_IN_FLIGHT = 256
_MOST_FAULTS_SHOWN = 100


@dataclass(frozen=True, slots=True)
class Clip:
    utterance: Utterance
    samples: int
    """Its real length at the model's rate, after offset, duration and trimming."""
    sample_rate: int = 16000

    @property
    def seconds(self) -> float:
        return self.samples / self.sample_rate


@dataclass(frozen=True, slots=True)
class _Finding:
    """What opening one utterance showed. With neither a fault nor a limit against it, it is a clip."""

    utterance: Utterance
    seconds: float = 0.0
    file_seconds: float | None = None
    samples: int = 0
    rate: int = 0
    channels: int = 0
    excluded_by: str | None = None
    fault: str | None = None


def load_clip(utterance: Utterance, split: SpeechSplit, sample_rate: int) -> Samples:
    """The samples that `open_split` measured."""
    try:
        return _trimmed(_load(utterance, split, sample_rate), split)
    except AudioError as error:
        raise AudioError(located(utterance, error)) from None


def open_split(
    split: SpeechSplit,
    sample_rate: int,
    *,
    name: str,
    spelling: Callable[[str], str],
    workers: int | None = None,
    need_text: bool = True,
) -> list[Clip]:
    """Decode every clip once, so that no fault is left to end the run later, and apply the split's limits."""

    def setting(key: str) -> str:
        return spelling(f"data.{name}.{key}")

    if not split.manifests:
        raise UserError(f"there is no {name} data. Name a manifest in {setting('manifests')}.")
    utterances = read_manifests(split.manifests, need_text=need_text)
    findings: list[_Finding] = []
    kept: list[_Finding] = []
    with closing(_inspect_all(utterances, split, sample_rate, workers)) as inspected:
        for finding in tracked(inspected, f"Checking the {name} audio", len(utterances)):
            findings.append(finding)
            if not finding.fault and not finding.excluded_by:
                kept.append(finding)
            if len(kept) == split.max_clips:
                break
    if faults := [finding.fault for finding in findings if finding.fault]:
        more = "\n`halfstep check MANIFEST` lists them all." if len(faults) > _MOST_FAULTS_SHOWN else ""
        raise UserError(
            f"{len(faults):,} of the {counted(len(utterances), f'{name} clip')} cannot be used:"
            f"{listed(faults, _MOST_FAULTS_SHOWN)}{more}"
        )

    if warning := _cut_short_warning(findings):
        warn(warning)
    unopened = [_Finding(u, u.duration or 0.0, excluded_by="max_clips") for u in utterances[len(findings) :]]
    dropped = _dropped_by_reason(findings + unopened, split, setting)
    if not kept:
        lengths = [finding.seconds for finding in findings]
        raise UserError(
            f"no {name} clip of {', '.join(split.manifests)} is left:{listed(dropped)}\n"
            f"The clips last from {min(lengths):g} to {max(lengths):g} s. Change the limits to include them."
        )
    if dropped:
        report = warn if len(kept) < len(findings) / 2 else note
        report(f"left out of the {counted(len(utterances), f'{name} clip')}:{listed(dropped)}")
    _note_conversions(kept, split, sample_rate, name)
    clips = [Clip(finding.utterance, finding.samples, sample_rate) for finding in kept]
    say(f"{name}: {_amount([clip.seconds for clip in clips])}")
    return clips


def check_manifest(*paths: str | Path) -> dict[str, Any]:
    """Open every line and every recording, and return the facts and the problems."""
    utterances: list[Utterance] = []
    problems = []
    for path in paths:
        try:
            for utterance in iter_manifest(path, need_text=False):
                utterances.append(utterance)
        except UserError as error:
            problems.append(str(error))
    findings = list(tracked(_inspect_all(utterances, SpeechSplit(), 16000), "Checking", len(utterances)))
    problems += [finding.fault for finding in findings if finding.fault]
    usable = [finding for finding in findings if not finding.fault]
    lengths = [finding.seconds for finding in usable]
    characters = Counter(character for u in utterances for character in tidy(u.text or ""))
    warning = _cut_short_warning(usable)
    return {
        "manifest": ",".join(map(str, paths)),
        "utterances": len(utterances),
        "seconds": round(sum(lengths), 3),
        "shortest": min(lengths, default=None),
        "longest": max(lengths, default=None),
        "rates": dict(Counter(str(finding.rate) for finding in usable).most_common()),
        "channels": dict(Counter(str(finding.channels) for finding in usable).most_common()),
        "characters": dict(characters.most_common()),
        "lines_without_text": sum(not tidy(u.text or "") for u in utterances),
        "warnings": [warning] if warning else [],
        "problems": problems,
    }


def is_cut_short(utterance: Utterance, file_seconds: float | None) -> bool:
    """Whether a duration with no offset leaves out much of the file, which is more often wrong than meant."""
    if utterance.duration is None or file_seconds is None:
        return False
    has_offset = utterance.offset > 0 or utterance.fields.get("offset") is not None
    return not has_offset and file_seconds > utterance.duration + rounding_allowance(utterance.duration)


def _load(utterance: Utterance, split: SpeechSplit, sample_rate: int) -> Recording:
    return load_audio(
        utterance.path,
        sample_rate,
        offset=utterance.offset,
        duration=utterance.duration,
        channel=split.channel,
    )


def _trimmed(recording: Recording, split: SpeechSplit) -> Samples:
    return trim_silence(recording.samples) if split.trim_silence else recording.samples


def located(utterance: Utterance, error: AudioError) -> str:
    """The error's message, with the manifest's line if there is one."""
    return f"{utterance.manifest}, line {utterance.line}: {error}" if utterance.manifest else str(error)


def _inspect_all(
    utterances: Sequence[Utterance], split: SpeechSplit, sample_rate: int, workers: int | None = None
) -> Generator[_Finding, None, None]:
    inspect = partial(_inspect, split=split, sample_rate=sample_rate)
    cores = os.cpu_count() or 1
    with ThreadPoolExecutor(min(cores, 32 if workers is None else max(workers, 1))) as pool:
        for start in range(0, len(utterances), _CLIPS_IN_FLIGHT):
            yield from pool.map(inspect, utterances[start : start + _CLIPS_IN_FLIGHT])


def _inspect(utterance: Utterance, split: SpeechSplit, sample_rate: int) -> _Finding:
    stated = utterance.duration
    try:
        if stated is not None and (limit := _broken_limit(stated, split)):
            # Its header is still read, or durations in milliseconds would pass for long clips.
            if (file_seconds := _file_seconds(utterance.path)) is not None:
                check_stretch(utterance.path, file_seconds, utterance.offset, stated)
            return _Finding(utterance, stated, file_seconds, excluded_by=limit)
        recording = _load(utterance, split, sample_rate)
    except AudioError as error:
        return _Finding(utterance, fault=located(utterance, error))
    seconds = len(recording.samples) / sample_rate
    return _Finding(
        utterance,
        seconds,
        recording.source_seconds,
        len(_trimmed(recording, split)),
        recording.source_rate,
        recording.source_channels,
        excluded_by=_broken_limit(stated or seconds, split),
    )


def _file_seconds(path: str) -> float | None:
    """None if the file is unusable, which does not matter for a clip that is left out anyway."""
    try:
        return decode(path, 0.0, 0.0).file_seconds or None
    except AudioError:
        return None


def _broken_limit(seconds: float, split: SpeechSplit) -> str | None:
    if split.min_duration is not None and seconds < split.min_duration:
        return "min_duration"
    if split.max_duration is not None and seconds > split.max_duration:
        return "max_duration"
    return None


def _dropped_by_reason(
    findings: list[_Finding], split: SpeechSplit, setting: Callable[[str], str]
) -> list[str]:
    reasons = {"min_duration": "shorter than", "max_duration": "longer than", "max_clips": "beyond"}
    return [
        f"{_amount(lengths)}: {reason} {setting(key)} = {getattr(split, key)}"
        for key, reason in reasons.items()
        if (lengths := [finding.seconds for finding in findings if finding.excluded_by == key])
    ]


def _cut_short_warning(findings: list[_Finding]) -> str | None:
    cut = [
        f"{found.utterance.where} is {found.file_seconds:.2f} s long, not {found.utterance.duration:g} s"
        for found in findings
        if is_cut_short(found.utterance, found.file_seconds)
    ]
    return cut_short_warning(cut) if cut else None


def cut_short_warning(cut: list[str]) -> str:
    return (
        f'the "duration" of {counted(len(cut), "clip")} is shorter than the recording, and the rest is not '
        f'used. Remove "duration" to use it all, or add "offset": 0 if this is meant:{listed(cut, 5)}'
    )


def _note_conversions(findings: list[_Finding], split: SpeechSplit, sample_rate: int, name: str) -> None:
    changes = []
    if split.channel is None and (mixed := sum(finding.channels > 1 for finding in findings)):
        changes.append(f"averaging the channels of {counted(mixed, 'clip')}")
    if rates := Counter(finding.rate for finding in findings if finding.rate != sample_rate):
        sources = ", ".join(map(str, sorted(rates)))
        changes.append(f"resampling {counted(rates.total(), 'clip')} from {sources} Hz to {sample_rate} Hz")
    if changes:
        note(f"{name}: {' and '.join(changes)}")


def _amount(lengths: list[float]) -> str:
    """`948 clips, 42.4 minutes`."""
    seconds = sum(lengths)
    unit, size = ("hours", 3600) if seconds >= 3600 else ("minutes", 60) if seconds >= 60 else ("seconds", 1)
    return counted(len(lengths), "clip") + (f", {seconds / size:,.1f} {unit}" if seconds else "")
