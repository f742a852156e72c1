"""What a telephone line or a lossy codec does to speech, in memory."""

import io

import numpy as np
import soundfile
import soxr
from numpy.random import Generator
from numpy.typing import NDArray

from halfstep.config.augment import Codec
from halfstep.data.acoustics import fft_size
from halfstep.data.decoders import Samples

_HEADROOM = 0.8
_LINE_RATE, _LINE_LOW_HZ, _LINE_HIGH_HZ = 8000, 300, 3400
_RINGING_SECONDS = 0.02
_VORBIS_QUALITIES = (0, 0, 1, 2, 3, 4, 5, 6, 7)  # Of 10. The scale starts at -1, but libsndfile's at 0.
_WRITE_BLOCK = 32768  # Vorbis keeps what one call gives it on the stack.


def transcode(wave: Samples, rate: int, codec: Codec, rng: Generator) -> Samples:
    """The result has the same length, and a loud clip is first turned down so that it does not clip."""
    peak = np.abs(wave).max()
    quiet = wave * np.float32(_HEADROOM / peak) if peak > _HEADROOM else wave
    if codec == "g711":
        on_line = a_law(soxr.resample(_band_limited(quiet, rate), rate, _LINE_RATE))
        decoded = soxr.resample(on_line, _LINE_RATE, rate)
    else:
        quality = rng.choice(_VORBIS_QUALITIES) / 10
        decoded = _round_trip(quiet, rate, "OGG", "VORBIS", compression_level=1 - quality)
    return np.pad(decoded[: len(wave)], (0, max(len(wave) - len(decoded), 0)))


def a_law(wave: Samples) -> Samples:
    """Each sample as one of G.711's 256 levels."""
    whole = np.clip(np.rint(wave * 2**15), 1 - 2**15, 2**15 - 1).astype(np.int16)
    return _round_trip(whole, _LINE_RATE, "AU", "ALAW")


def _round_trip(
    samples: Samples | NDArray[np.int16], rate: int, container: str, codec: str, **options: float
) -> Samples:
    file = io.BytesIO()
    with soundfile.SoundFile(file, "w", rate, 1, codec, format=container, **options) as encoder:
        for start in range(0, len(samples), _WRITE_BLOCK):
            encoder.write(samples[start : start + _WRITE_BLOCK])
    file.seek(0)
    return soundfile.read(file, dtype="float32")[0]


def _band_limited(wave: Samples, rate: int) -> Samples:
    """Two-pole Butterworth filters at both ends of the telephone band, applied as one spectrum."""
    size = fft_size(len(wave) + int(_RINGING_SECONDS * rate))
    # The bilinear transform's frequency axis, which would be infinite at half the rate.
    axis = (1j * np.tan(np.pi * np.minimum(np.fft.rfftfreq(size), 0.49999))).astype(np.complex64)
    low, high = (axis / float(np.tan(np.pi * min(hz / rate, 0.499))) for hz in (_LINE_LOW_HZ, _LINE_HIGH_HZ))
    response = low * low / (1 + 2**0.5 * low + low * low) / (1 + 2**0.5 * high + high * high)
    return np.fft.irfft(np.fft.rfft(wave, size) * response, size)[: len(wave)].astype(np.float32)
