"""Recordings as mono samples at the rate that a model wants."""

import math
import os
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import soxr

from halfstep.data.decoders import Samples, decode
from halfstep.errors import AudioError

AUDIO_SUFFIXES = frozenset(
    {".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".sph", ".aif", ".aiff", ".au", ".caf"}
    | {".w64", ".m4a", ".m4b", ".aac", ".wma", ".amr", ".mp4", ".mov", ".mka", ".mkv", ".webm"}
)
_SOURCE_RATES = range(1_000, 768_001)
_TRIM_HOP, _TRIM_HOPS_PER_FRAME, _TRIM_DECIBELS = 512, 4, 60


@dataclass(frozen=True, slots=True)
class Recording:
    samples: Samples
    """Mono, at the rate that was asked for."""
    source_rate: int
    source_channels: int
    source_seconds: float | None = None
    """The length of the whole file, where that is known."""


def load_audio(
    path: str | Path,
    sample_rate: int,
    *,
    offset: float = 0.0,
    duration: float | None = None,
    channel: int | None = None,
) -> Recording:
    """The stretch that starts at `offset` seconds: one channel of it, or else the average of all."""
    path = os.fspath(path)
    decoded = decode(path, offset, duration)
    frames, channels = decoded.samples.shape
    if decoded.rate not in _SOURCE_RATES:
        raise AudioError(f"{path} is damaged: it states a rate of {decoded.rate} Hz. Write the file again.")
    if decoded.file_seconds is not None:
        check_stretch(path, decoded.file_seconds, offset, duration)
    if not frames:
        raise AudioError(f"{path} has no samples in the stretch asked for. Check the offset and duration.")
    if channel is not None and channel >= channels:
        raise AudioError(f"{path} has no channel {channel}. Choose one from 0 to {channels - 1}.")
    if channel is None and channels > 1:
        samples = sum(decoded.samples.T[1:], start=decoded.samples[:, 0]) / np.float32(channels)
    else:
        samples = np.ascontiguousarray(decoded.samples[:, channel or 0])
    if not np.isfinite(samples).all():
        raise AudioError(f"{path} is damaged: some samples are NaN or infinite. Write the file again.")
    if decoded.rate != sample_rate:
        samples = _resample(samples, decoded.rate, sample_rate, "HQ")
    return Recording(samples, decoded.rate, channels, decoded.file_seconds)


def check_stretch(path: str, file_seconds: float, offset: float, duration: float | None) -> None:
    """Refuse a stretch that a file of this length cannot hold."""
    if file_seconds == 0:
        raise AudioError(f"{path} is empty: it has a header but no samples. Restore it, or leave it out.")
    if offset >= file_seconds:
        fault, end = f"the offset of {offset:g} s is past its end", offset
    elif duration is not None and offset + duration > file_seconds + rounding_allowance(duration):
        fault = f"it cannot hold a duration of {duration:g} s" + (f" from {offset:g} s" if offset else "")
        end = offset + duration
    else:
        return
    remedy = "Correct the manifest, or restore the file if it was cut short."
    if end > 100 * file_seconds:
        remedy = "Give times in seconds, not in milliseconds or samples."
    raise AudioError(f"{path} is {file_seconds:.2f} s long, so {fault}. {remedy}")


def rounding_allowance(duration: float) -> float:
    """How far a stated duration may be off: manifests round, and tools count an MP3's padding differently."""
    return 0.5 if duration == round(duration) else 0.15


def find_audio(folder: str | Path) -> list[Path]:
    """The files with an audio or video extension at any depth, sorted. Hidden ones are not listed."""
    return sorted(
        path
        for path in Path(folder).rglob("*")
        if path.suffix.lower() in AUDIO_SUFFIXES
        and not any(part.startswith(".") for part in path.relative_to(folder).parts)
        and not path.is_dir()
    )


def trim_silence(samples: Samples) -> Samples:
    """Cut off both ends where they are 60 dB below the loudest frame, as `librosa.effects.trim` does."""
    frame = _TRIM_HOP * _TRIM_HOPS_PER_FRAME
    hops = np.zeros((len(samples) // _TRIM_HOP + _TRIM_HOPS_PER_FRAME, _TRIM_HOP), np.float32)
    hops.reshape(-1)[frame // 2 : frame // 2 + len(samples)] = samples
    energy = np.convolve(np.einsum("ij,ij->i", hops, hops), np.ones(_TRIM_HOPS_PER_FRAME), "valid")
    power = np.maximum(energy / frame, 1e-10)
    loud = np.flatnonzero(power >= power.max() * 10 ** (-_TRIM_DECIBELS / 10))
    return samples[loud[0] * _TRIM_HOP : (loud[-1] + 1) * _TRIM_HOP]


def stretch(samples: Samples, factor: float, sample_rate: int) -> Samples:
    """Play the clip slower and lower (`factor` above 1) or faster and higher."""
    # The two quicker qualities alias or dull the top of the band, which would mark the clip as perturbed.
    return samples if factor == 1 else _resample(samples, sample_rate, sample_rate * factor, "MQ")


def _resample(samples: Samples, old_rate: float, new_rate: float, quality: str) -> Samples:
    resampled = soxr.resample(samples, old_rate, new_rate, quality)
    # soxr rounds the length. Rounding it up instead agrees with NeMo, and never leaves a clip empty.
    missing = math.ceil(len(samples) * new_rate / old_rate) - len(resampled)
    return np.concatenate([resampled, np.zeros(missing, np.float32)]) if missing > 0 else resampled
