"""Decoding a stretch of a file by its content: through libsndfile, and through PyAV where that cannot."""

import io
import os
import re
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import numpy as np
import soundfile
from numpy.typing import NDArray

from halfstep.data import mp3
from halfstep.data.tars import MemberFile, open_member
from halfstep.errors import AudioError

Samples = NDArray[np.float32]

_REMEDY = "Restore the file, or leave it out."
_LOSSY_FORMATS = ("MP3", "OGG")
_RUN_UP_FRAMES = 32768  # Lossy decoders need earlier frames before their output is exact.
_COUNT_ALLOWANCE = {"MP3": 2304}  # Encoders differ by a block or two in what they count.
_MAX_OGG_PAGE_BYTES = 65307
_OPEN_ENDED_BYTES = 0x7F000000  # Programs that write to a pipe state about 2 or 4 GB for "unknown".
_OPEN_ENDED_FRAMES = 2**40
_STATED_BYTES = re.compile(r"^ *(?:data|SSND|Data Size|riff) *: (\d+) \(should be (\d+)\)", re.M)


@dataclass(frozen=True, slots=True)
class Decoded:
    samples: Samples
    """[frames, channels]; fewer frames than were asked for if the file ends first."""
    rate: int
    file_seconds: float | None
    """None if the file does not state its length and was not read to its end."""


class _UnsupportedError(Exception):
    """libsndfile cannot read this file, but PyAV may."""


def decode(path: str, offset: float, duration: float | None) -> Decoded:
    try:
        with _open(path) as opened:
            # Decoders cannot go back in a pipe, and soundfile takes any file named .raw to have no header.
            is_plain = opened.seekable() and not path.lower().endswith(".raw")
            file: BinaryIO = opened if is_plain else io.BytesIO(opened.read())
            head = file.read(1024)
            if not head:
                raise AudioError(f"{path} is empty (0 bytes). {_REMEDY}")
            if head.startswith(b"version https://git-lfs"):
                raise AudioError(f"{path} is a Git LFS pointer, not the audio. Run `git lfs pull`.")
            try:
                with mp3.muted_decoder if mp3.is_mp3(head) else nullcontext():
                    return _decode_with_libsndfile(path, file, head, offset, duration)
            except _UnsupportedError as error:
                return _decode_with_pyav(path, file, str(error), offset, duration)
    except FileNotFoundError:
        raise AudioError(f"{path} does not exist. Correct the path, or put the file there.") from None
    except OSError as error:
        raise AudioError(f"{path} cannot be read: {error.strerror}. Check the path and its rights.") from None
    except MemoryError:
        raise AudioError(f"{path} is damaged, or too long to fit in memory. Restore or split it.") from None


def _open(path: str) -> BinaryIO:
    try:
        return Path(path).open("rb")
    except (NotADirectoryError, FileNotFoundError):
        if (member := open_member(path)) is None:
            raise
        return cast(BinaryIO, member)


def _reopened(path: str, file: object) -> io.BytesIO | MemberFile | bytes:
    """For libsndfile, which needs a position in the file that nothing else moves."""
    if isinstance(file, io.BytesIO):
        return io.BytesIO(file.getvalue())
    return file.another() if isinstance(file, MemberFile) else os.fsencode(path)


def _decode_with_libsndfile(
    path: str, file: BinaryIO, head: bytes, offset: float, duration: float | None
) -> Decoded:
    try:
        sound = soundfile.SoundFile(_reopened(path, file))
    except soundfile.LibsndfileError:
        raise _UnsupportedError(_kind_of(head)) from None
    with sound:
        rate, frames = sound.samplerate, sound.frames
        length = mp3.known_length(file) if sound.format == "MP3" else "stated"
        # libsndfile stops after the first of several Ogg streams. Their serial numbers tell them apart.
        is_chained = sound.format == "OGG" and _last_ogg_page(file)[14:18] not in (b"", head[14:18])
        if length == "unknown" or frames > _OPEN_ENDED_FRAMES or is_chained:
            raise _UnsupportedError(f"is damaged, or {sound.format} audio that does not state its length")
        if _is_truncated(sound, file, head):
            raise _truncated(path, frames / rate)
        start = round(min(offset * rate, frames))
        stop = frames if duration is None else start + round(min(duration * rate, frames - start))
        first = max(0, start - _RUN_UP_FRAMES) if sound.format in _LOSSY_FORMATS else start
        if not sound.seekable():  # Some telephone codecs, such as GSM.
            first = 0
        try:
            samples = _read(sound, first, stop)
        except soundfile.LibsndfileError as error:
            cause = error.error_string.removeprefix("Error : ").rstrip(".")
            raise AudioError(f"{path} is truncated or damaged ({cause}). {_REMEDY}") from None
    end = first + len(samples)
    if end + _COUNT_ALLOWANCE.get(sound.format, 0) < stop and length == "stated":
        raise _truncated(path, end / rate)
    return Decoded(samples[start - first :], rate, (end if end < stop else frames) / rate)


def _read(sound: soundfile.SoundFile, start: int, stop: int) -> Samples:
    if start == stop:
        return np.empty((0, sound.channels), np.float32)
    if start:
        sound.seek(start)
    if sound.subtype == "PCM_16":  # NumPy scales these more than twice as fast as libsndfile does.
        return np.multiply(sound.read(stop - start, "int16", always_2d=True), 2.0**-15, dtype=np.float32)
    return sound.read(stop - start, "float32", always_2d=True)


def _is_truncated(sound: soundfile.SoundFile, file: BinaryIO, head: bytes) -> bool:
    """libsndfile reads what is left of a truncated file without complaint."""
    if sound.format == "NIST":
        stated = re.search(rb"sample_count -i (\d+)", head)
        # Some corpora count the samples of all channels together.
        return stated is not None and int(stated[1]) > sound.frames * sound.channels
    if sound.format == "OGG":
        # A page's header ends with a count of its segments, and then their sizes.
        page = _last_ogg_page(file)
        return len(page) < 27 or len(page) < 27 + page[26] + sum(page[27 : 27 + page[26]])
    log = sound.extra_info
    if sound.format == "RF64":
        return "does not match value from 'ds64'" in log
    # Careless writers count the header as data, so a few bytes may be missing from a whole file.
    return any(
        int(present) + 128 < int(stated) < _OPEN_ENDED_BYTES for stated, present in _STATED_BYTES.findall(log)
    )


def _last_ogg_page(file: BinaryIO) -> bytes:
    file.seek(max(0, file.seek(0, os.SEEK_END) - _MAX_OGG_PAGE_BYTES))
    _, start, rest = file.read().rpartition(b"OggS\0")
    return start + rest if start else b""


def _truncated(path: str, seconds: float) -> AudioError:
    return AudioError(f"{path} is truncated: it breaks off after {seconds:.2f} s. {_REMEDY}")


def _kind_of(head: bytes) -> str:
    if head[4:8] == b"ftyp":
        return "is an MP4 or M4A file"
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return "is a WebM or Matroska file"
    if head.startswith(b"NIST_1A") and b"shorten" in head:
        return "is a shorten-compressed SPH file"
    return "is damaged, or is not WAV, FLAC, MP3, OGG or SPH audio"


def _decode_with_pyav(path: str, file: BinaryIO, kind: str, offset: float, duration: float | None) -> Decoded:
    try:
        import av
    except ImportError:
        raise AudioError(
            f"{path} {kind}. Install the decoder for other formats (pip install 'halfstep[av]'), "
            "or convert the recording to WAV or FLAC."
        ) from None
    file.seek(0)
    try:
        # With no protocol allowed, a playlist cannot make FFmpeg open other files or addresses.
        with av.open(file, "r", options={"protocol_whitelist": "none"}, metadata_errors="ignore") as media:
            if not media.streams.audio:
                raise AudioError(f"{path} has no audio track. Check that it is the right file.")
            return _read_track(path, media, av.AudioResampler(format="fltp"), offset, duration)
    except (av.FFmpegError, ValueError, OSError) as error:
        cause = getattr(error, "strerror", None) or error
        raise AudioError(f"{path} is damaged, or is not audio ({cause}). {_REMEDY}") from None


def _read_track(path: str, media: Any, to_float: Any, offset: float, duration: float | None) -> Decoded:
    track = media.streams.audio[0]
    is_mp4 = "mp4" in media.format.name
    stated_seconds = _stated_seconds(media, track, is_mp4)
    # Only MP4 stamps its packets to the sample. Other containers are decoded from their start.
    seeks = is_mp4 and stated_seconds is not None and 2 < offset < stated_seconds
    origin = track.start_time or 0
    if seeks:
        media.seek(origin + int((offset - 1) / track.time_base), stream=track)
    pieces: list[Samples] = []
    position = rate = 0
    for frame in media.decode(track):
        if not rate:
            rate = frame.sample_rate
            position = round((frame.pts - origin) * track.time_base * rate) if seeks else 0
            start = round(offset * rate)
            stop = np.inf if duration is None else start + round(duration * rate)
        for converted in to_float.resample(frame):
            piece = converted.to_ndarray().T
            wanted = piece[max(0, start - position) : int(min(len(piece), max(0, stop - position)))]
            if len(wanted) or not pieces:
                pieces.append(wanted)
            position += len(piece)
        if position >= stop:
            return Decoded(np.concatenate(pieces), rate, stated_seconds)
    if not pieces:
        raise AudioError(f"{path} is damaged: none of its audio can be decoded. {_REMEDY}")
    if stated_seconds is not None and position / rate < stated_seconds - 0.5:
        raise _truncated(path, position / rate)
    return Decoded(np.concatenate(pieces), rate, position / rate)


def _stated_seconds(media: Any, track: Any, is_mp4: bool) -> float | None:
    """The track's length, where the container records it. FFmpeg guesses it for the others."""
    if is_mp4 and track.duration:
        return float(track.duration * track.time_base)
    if "matroska" in media.format.name and len(media.streams) == 1 and media.duration:
        return (media.duration - (media.start_time or 0)) / 1e6
    return None
