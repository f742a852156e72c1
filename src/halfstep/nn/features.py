"""The inputs of speech encoders: log-mel features, or the waveform itself."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from halfstep.config.features import FeatureConfig, WaveformConfig
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.norm import moments
from halfstep.kernels.padding import to_device
from halfstep.kernels.spectrum import filtered_spectrum

_WINDOWS: dict[str, Callable[..., Tensor]] = {
    "hann": torch.hann_window,
    "hamming": torch.hamming_window,
    "blackman": torch.blackman_window,
    "bartlett": torch.bartlett_window,
    "none": lambda size, periodic: torch.ones(size),
}
_NOISE_SAMPLES = 2**16
STD_EPS = 1e-5
VARIANCE_EPS = 1e-7


def mel_filters(config: FeatureConfig) -> Tensor:
    """Returns [mels, bins] triangular filters on Slaney's scale: linear up to 1 kHz, then logarithmic."""
    mels_per_nat = 27 / math.log(6.4)

    def to_mel(hz: float) -> float:
        return hz * 0.015 if hz < 1000 else 15 + math.log(hz / 1000) * mels_per_nat

    low, high = to_mel(config.low_hz), to_mel(config.high_hz or config.sample_rate / 2)
    mels = torch.linspace(low, high, config.mels + 2, dtype=torch.float64)
    corners = torch.where(mels < 15, mels / 0.015, 1000 * ((mels - 15) / mels_per_nat).exp())[:, None]
    bins = torch.fft.rfftfreq(config.fft_size, 1 / config.sample_rate, dtype=torch.float64)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    triangles = torch.minimum((bins - left) / (peak - left), (right - bins) / (right - peak)).clamp_min(0)
    return (triangles * 2 / (right - left) if config.equal_area_filters else triangles).float()


class MelFeatures(nn.Module):
    window: Tensor
    filters: Tensor

    def __init__(self, config: FeatureConfig) -> None:
        super().__init__()
        self.config = config
        self.register_buffer("window", _WINDOWS[config.window](config.window_samples, periodic=False))
        self.register_buffer("filters", mel_filters(config))
        # Sampling new dither would take longer than the FFT, so each clip reads this at a random offset.
        self._noise = torch.randn(_NOISE_SAMPLES, generator=torch.Generator().manual_seed(0)) * config.dither
        mirrored = config.edges == "reflect"
        self.margin = (config.fft_size - (0 if config.centered else config.hop_samples)) // 2
        self.spare_samples = 2 * self.margin - config.fft_size + mirrored * config.hop_samples
        self.fewest_samples = max(
            config.hop_samples - self.spare_samples, mirrored * (config.fft_size // 2 + 1)
        )

    def frames_for(self, samples: int) -> int:
        return (max(samples, self.fewest_samples) + self.spare_samples) // self.config.hop_samples

    def forward(self, wave: Tensor) -> Tensor:
        """Maps one clip of at least an FFT's length to [frames, mels], with exportable operations only."""
        frames = self._padded(wave).unfold(0, self.config.window_samples, self.config.hop_samples)
        count = (wave.shape[0] + self.spare_samples) // self.config.hop_samples
        spectrum = torch.fft.rfft(frames[:count] * self.window, self.config.fft_size)
        power = torch.view_as_real(spectrum).square().sum(2).pow(self.config.power / 2)
        return self._finish(power @ self.filters.T, Layout())

    def packed(self, waves: Sequence[Tensor]) -> tuple[Tensor, PackedLayout]:
        """Maps clips of any length on the host to [frames, mels] on the model's device."""
        layout = PackedLayout([self.frames_for(len(wave)) for wave in waves], self.window.device)
        waves = [to_device(wave, layout.device) for wave in waves]  # or a GPU would wait for the host
        long_enough = (
            F.pad(w, (0, short)) if (short := self.fewest_samples - len(w)) > 0 else w for w in waves
        )
        if self.config.centered and not self.window.is_cpu:
            signal, starts = self._padded_together([*long_enough])
        else:
            padded = [self._padded(wave) for wave in long_enough]
            signal, starts = torch.cat(padded), PackedLayout([len(wave) for wave in padded]).starts
        signal = signal.to(self.window.dtype)
        frame_starts = layout.rows(starts, step=self.config.hop_samples)
        mels = filtered_spectrum(
            signal, frame_starts, self.window, self.config.fft_size, self.config.power, self.filters
        )
        return self._finish(mels, layout), layout

    def _padded(self, wave: Tensor) -> Tensor:
        """Applies dither and pre-emphasis, and pads so that window t begins at t × hop."""
        config = self.config
        if self.training and config.dither:
            wave = wave + self._dither(wave)
        mode = "reflect" if config.edges == "reflect" else "constant"
        inset = (config.fft_size - config.window_samples) // 2
        if config.centered:
            before = self.margin - inset
            return F.pad(self._emphasized(wave)[None], (before, config.window_samples - before), mode)[0]
        padded = self._emphasized(F.pad(wave[None], (self.margin, self.margin), mode)[0])
        if config.edges == "zeros" and config.preemphasis:
            # As in these models' training, samples past the clip's length are zeroed, counting the padding.
            padded = F.pad(padded[: wave.shape[0]], (0, 2 * self.margin))
        return padded[inset:]

    def _padded_together(self, waves: list[Tensor]) -> tuple[Tensor, NDArray[np.int64]]:
        """Concatenates what `_padded` gives with centered windows, in launches that all clips share."""
        config, window, device = self.config, self.config.window_samples, waves[0].device
        before, gap = self.margin - (config.fft_size - window) // 2, waves[0].new_zeros(window)

        def joined(clips: Iterable[Tensor]) -> Tensor:
            return torch.cat([part for clip in clips for part in (gap[:before], clip, gap[before:])])

        signal = joined(waves)
        if self.training and config.dither:
            signal += joined(map(self._dither, waves))
        signal, lengths = self._emphasized(signal), np.array([len(wave) for wave in waves])[:, None]
        starts, outside = np.cumsum(lengths + window)[:, None] - lengths - window, np.arange(window) - before
        ends = starts + before + np.where(outside < 0, 0, lengths - 1)
        beyond = outside + (outside >= 0)
        edges, mirrored = to_device(
            torch.from_numpy(np.stack([ends + beyond, ends - beyond])), device
        ).flatten(1)
        if config.edges == "reflect":
            return signal.index_copy_(0, edges, signal.index_select(0, mirrored)), starts[:, 0]
        return signal.index_fill_(0, edges, 0), starts[:, 0]

    def _dither(self, wave: Tensor) -> Tensor:
        if len(self._noise) < _NOISE_SAMPLES + len(wave) or self._noise.device != wave.device:
            self._noise = to_device(self._noise[:_NOISE_SAMPLES], wave.device).repeat(
                len(wave) // _NOISE_SAMPLES + 2
            )
        start = _NOISE_SAMPLES - int(torch.randint(_NOISE_SAMPLES, ()))
        return self._noise[start : start + len(wave)]

    def _emphasized(self, wave: Tensor) -> Tensor:
        return torch.add(wave, F.pad(wave, (1, -1)), alpha=-self.config.preemphasis)

    def _finish(self, mels: Tensor, layout: Layout) -> Tensor:
        config = self.config
        if config.log:
            is_added = config.log_guard_mode == "add"
            mels = (mels + config.log_guard if is_added else mels.clamp_min(config.log_guard)).log()
        if config.copies > 1:
            mels = mels.repeat(1, config.copies)
        if config.normalize == "none":
            return mels
        mels, means, variances = moments(mels, layout)
        counts = layout.counts(mels)
        if config.normalize == "all_features":
            variances = variances.mean(1, keepdim=True) + means.var(1, correction=0, keepdim=True)
            means, counts = means.mean(1, keepdim=True), counts * config.width
        deviations = (variances * counts / (counts - 1).clamp_min(1)).sqrt() + STD_EPS
        return (mels - layout.spread(means)) / layout.spread(deviations)


class Waveform(nn.Module):
    """Passes the waveform on, one sample per frame. Clips under `fewest_samples` are padded with silence."""

    like: Tensor

    def __init__(self, config: WaveformConfig, fewest_samples: int) -> None:
        super().__init__()
        self.config, self.fewest_samples = config, fewest_samples
        self.register_buffer("like", torch.empty(0), persistent=False)  # follows the model's device and type

    def frames_for(self, samples: int) -> int:
        return max(samples, self.fewest_samples)

    def forward(self, wave: Tensor) -> Tensor:
        """Maps one clip to [samples, 1], with exportable operations only."""
        if self.config.normalize:
            wave = wave - wave.mean()
            wave = wave / (wave.square().mean() + VARIANCE_EPS).sqrt()
        return wave[:, None]

    def packed(self, waves: Sequence[Tensor]) -> tuple[Tensor, PackedLayout]:
        """Maps clips of any length on the host to [samples, 1] on the model's device."""
        layout = PackedLayout([self.frames_for(len(wave)) for wave in waves], self.like.device)
        clips = [
            F.pad(
                self(to_device(wave, layout.device).to(self.like.dtype)),
                (0, 0, 0, self.frames_for(len(wave)) - len(wave)),
            )
            for wave in waves
        ]
        return torch.cat(clips), layout
