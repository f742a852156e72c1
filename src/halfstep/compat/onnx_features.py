"""The features of `nn/features.py` as ONNX operators: [batch, samples] -> [batch, features, 1, frames]."""

import torch

from halfstep.compat.onnx_graph import Size, Value
from halfstep.compat.onnx_layers import convolve
from halfstep.nn.features import DEVIATION_GUARD, VARIANCE_GUARD, MelFeatures, Waveform


def waveform(wave: Value, features: Waveform) -> Value:
    if features.config.normalize:
        wave -= wave.mean(1)
        wave /= ((wave * wave).mean(1) + VARIANCE_GUARD).op("Sqrt")
    return _at_least(wave, features.fewest_samples).op("Unsqueeze", [1, 2])


def mel_features(wave: Value, features: MelFeatures) -> Value:
    config, wave = features.config, _at_least(wave, features.fewest_samples)
    # The transform is a convolution, which every runtime has and which is faster than their STFT.
    taps = torch.eye(config.window_samples, dtype=torch.float64) * features.window
    basis, bins = torch.fft.rfft(taps, config.fft_size).T[:, None], config.fft_size // 2 + 1
    signal = _with_edges(wave, features).op("Unsqueeze", [1, 2])
    parts = convolve(signal, torch.cat([basis.real, basis.imag]), stride=config.hop_samples)
    parts = parts.cut(3, 0, (wave.size(1) + features.spare_samples) / config.hop_samples)
    squares = parts * parts
    power = squares.cut(1, 0, bins) + squares.cut(1, bins)
    if config.power != 2:
        power = power.op("Pow", config.power / 2)
    mels = convolve(power, features.filters.repeat(config.copies, 1)[:, :, None])
    if config.log:
        mels = mels.op("Add" if config.log_guard_mode == "add" else "Max", config.log_guard).op("Log")
    if config.normalize == "none":
        return mels
    if config.normalize == "per_feature":
        return _standardized(mels)
    return _standardized(mels.reshape(0, 1, 1, -1)).reshape(0, config.width, 1, -1)


def _with_edges(wave: Value, features: MelFeatures) -> Value:
    """Pre-emphasis, and the padding after which window t begins at t × hop."""
    config, margin = features.config, features.margin
    mode = "reflect" if config.edges == "reflect" else "constant"
    inset = (config.fft_size - config.window_samples) // 2

    def emphasized(x: Value) -> Value:
        return x - _padded(x, 1, 0).cut(1, 0, -1) * config.preemphasis

    if config.centered:
        return _padded(emphasized(wave), margin - inset, config.window_samples - margin + inset, mode)
    padded = emphasized(_padded(wave, margin, margin, mode))
    if config.edges == "zeros" and config.preemphasis:
        padded = _padded(padded.cut(1, 0, wave.size(1)), 0, 2 * margin)
    return padded.cut(1, inset)


def _standardized(x: Value) -> Value:
    # In silence all frames are equal, and the guard would magnify their mean's rounding. Zeros have none.
    x -= x.cut(3, 0, 1)
    x -= x.mean(3)
    count = x.size(3).as_float()
    variance = (x * x).mean(3) * (count / (count - 1.0).op("Max", 1.0))
    return x / (variance.op("Sqrt") + DEVIATION_GUARD)


def _at_least(wave: Value, samples: int) -> Value:
    return _padded(wave, 0, wave.size(1).op("Max", samples) - wave.size(1))


def _padded(wave: Value, before: Size, after: Size, mode: str = "constant") -> Value:
    return wave.op("Pad", wave.graph.vector(0, before, 0, after), mode=mode)
