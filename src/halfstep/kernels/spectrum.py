"""The short-time power spectrum of a signal, multiplied by a filterbank."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.backend import operation
from halfstep.kernels.layout import round_size


@operation("cpu")
def filtered_spectrum(
    signal: Tensor, starts: Tensor, window: Tensor, fft_size: int, power: float, filters: Tensor
) -> Tensor:
    """Returns |FFT|^power of the windows at `starts`, times [bands, bins] filters, as [frames, bands]."""
    # cuFFT makes a plan for each number of frames.
    frames = signal.unfold(0, len(window), 1)[F.pad(starts, (0, round_size(len(starts)) - len(starts)))]
    padded = frames.new_empty(len(frames), fft_size)  # or the FFT would copy the frames to pad them
    torch.mul(frames, window, out=padded[:, : len(window)])
    padded[:, len(window) :] = 0
    spectrum = torch.fft.rfft(padded)[: len(starts)]
    squares = torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)
    return (squares if power == 2 else squares.pow(power / 2)) @ filters.T
