"""Matrix products, through whichever library is faster on this machine."""

import torch
import torch.nn.functional as F
from torch import Tensor

from halfstep.kernels import machine, native


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """[rows, in] @ [out, in]ᵀ + bias, in the type of `x`."""
    weight, bias = weight.to(x.dtype), None if bias is None else bias.to(x.dtype)
    if x.dtype == torch.float32 and native.handles(x) and machine.onednn_beats_blas():
        image = x[None, None].permute(0, 3, 1, 2)
        return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).flatten(0, 2)
    return F.linear(x, weight, bias)
