"""A long, grouped convolution as products of spectra, which saves most of its work in inference."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels.layout import PackedLayout


class SpectralConvolution:
    """As `convolve`, in fp32 on the CPU. Each utterance has blocks of its own, twice the kernel's length."""

    def __init__(self, weight: Tensor, groups: int, lookahead: int) -> None:
        kernel = weight.shape[2]
        self.size, self.kept, self.left = 2 * kernel, kernel + 1, kernel - 1 - lookahead
        spectra = torch.fft.rfft(weight.detach(), self.size).unflatten(0, (groups, -1))
        self.spectra = spectra.permute(3, 0, 2, 1).contiguous().conj_physical_()  # [bins, groups, in, out]

    def __call__(self, x: Tensor, layout: PackedLayout) -> Tensor:
        blocks = layout.strided(self.kept)
        times = blocks.host_rows(0 * blocks.starts, self.kept)[:, None] + np.arange(self.size) - self.left
        starts, lengths = (
            np.repeat(each, blocks.lengths)[:, None] for each in (layout.starts, layout.lengths)
        )
        rows = np.where((times >= 0) & (times < lengths), starts + times, len(x))
        windows = F.pad(x.float(), (0, 0, 0, 1))[torch.from_numpy(rows)]  # [blocks, size, channels]
        spectra = torch.fft.rfft(windows, dim=1).unflatten(2, (self.spectra.shape[1], -1))
        products = spectra.permute(1, 2, 0, 3).contiguous() @ self.spectra  # [bins, groups, blocks, out]
        out = torch.fft.irfft(products.permute(2, 0, 1, 3).flatten(2), self.size, dim=1)[:, : self.kept]
        return out.flatten(0, 1).index_select(0, layout.rows(blocks.starts * self.kept)).to(x.dtype)
