"""wav2vec 2.0's extractor: strided convolutions without padding, from samples to latent frames."""

import itertools
from functools import cache, reduce

import torch
from torch import Tensor, nn

from halfstep.kernels.convolution import convolve_unpadded
from halfstep.kernels.layout import Layout, PackedLayout
from halfstep.kernels.linear import linear
from halfstep.kernels.norm import activate, gelu
from halfstep.kernels.prepacked import Bf16, PrepackedWeights, has_own_bf16, prepack, supports_prepacking
from halfstep.models.wav2vec2.config import ExtractorConfig, ExtractorLayerConfig, span_of
from halfstep.nn.norms import GroupNorm, LayerNorm
from halfstep.nn.weights import PackedMatmul, Prepackable, Weighted, module_list

_TILE_FRAMES = 96
"""A tile is about two seconds, for which the first layer's output is 13 MB."""


class ExtractorLayer(Prepackable):
    def __init__(self, inputs: int, config: ExtractorLayerConfig, bias: bool, norm: str | None) -> None:
        super().__init__()
        self.kernel, self.stride, channels = config.kernel, config.stride, config.channels
        self.packed_stride = self.stride
        self.conv = Weighted((channels, inputs, config.kernel), bias, "kaiming_normal")
        self.norm = (
            GroupNorm(channels, channels) if norm == "group" else LayerNorm(channels) if norm else None
        )

    def forward(self, x: Tensor) -> Tensor:
        """Maps one sequence from [time, inputs] to [time / stride, channels]."""
        return self._finish(convolve_unpadded(x, self.conv.weight, self.conv.bias, self.stride))

    def from_samples(self, wave: Tensor, layout: Layout) -> tuple[Tensor, Layout]:
        """Runs as the first layer, whose norm may span each clip."""
        windows, layout = layout.without_padding(
            lambda wave: wave[:, 0].unfold(0, self.kernel, self.stride), wave, self.kernel, self.stride
        )
        x = linear(windows, self.conv.weight[:, 0], self.conv.bias)
        if isinstance(self.norm, GroupNorm):
            return activate([self.norm(x, layout)], layout, "gelu"), layout
        return self._finish(x), layout

    def _finish(self, x: Tensor) -> Tensor:
        return gelu(x if self.norm is None else self.norm(x, None, x.dtype)[1])

    def packed_parts(self) -> list[Weighted]:
        return [self.conv]

    def prepacked_with_norm(self, clip: Tensor) -> PrepackedWeights:
        """Prepacks the first layer with this clip's group norm folded in.

        The layer is linear, so its outputs' statistics follow from those of its few inputs.
        """
        if not isinstance(self.norm, GroupNorm):
            return self.prepacked_as(clip.dtype)
        windows, weight = clip[:, 0].double().unfold(0, self.kernel, self.stride), self.conv.weight.double()
        centered = windows - (mean := windows.mean(0))
        variances = (weight[:, 0] @ (centered.T @ centered / len(windows)) * weight[:, 0]).sum(1)
        weight = weight * (self.norm.weight * (variances + self.norm.eps).rsqrt())[:, None, None]
        return prepack(
            weight.float(), (self.norm.bias - weight[:, 0] @ mean).float(), clip.dtype, self.stride
        )

    def run_prepacked(self, x: Tensor, conv: PackedMatmul) -> Tensor:
        return self._finish(conv(x)) if isinstance(self.norm, LayerNorm) else conv(x, activation="gelu")


class Extractor(nn.Module):
    def __init__(self, config: ExtractorConfig) -> None:
        super().__init__()
        self.config, widths = config, [1, *(layer.channels for layer in config.layers)]
        self.width, (self.reach, self.stride) = widths[-1], span_of(config.layers)
        self.layers = module_list(
            ExtractorLayer(
                widths[n], layer, config.bias, None if n and config.norm == "group" else config.norm
            )
            for n, layer in enumerate(config.layers)
        )
        self.requires_grad_(config.gradient_scale > 0)

    @property
    def is_frozen(self) -> bool:
        return not self.layers[0].conv.weight.requires_grad

    def forward(self, wave: Tensor, layout: Layout, dtype: torch.dtype) -> tuple[Tensor, Layout]:
        """Maps [samples, 1] to [frames, width] in `dtype`. Each clip must have at least `reach` samples."""
        learns = torch.is_grad_enabled() and (wave.requires_grad or not self.is_frozen)
        if isinstance(layout, PackedLayout) and supports_prepacking(wave) and not learns:
            return self._in_tiles(wave, layout, dtype), layout.unpadded(self.reach, self.stride)
        first, *others = self.layers
        x, layout = first.from_samples(wave, layout)  # in full precision: 16 bits would lose quiet sounds
        x, layout = layout.without_padding(
            lambda x: reduce(lambda x, layer: layer(x), others, x),
            x.to(dtype),
            *span_of(self.config.layers[1:]),
        )
        if x.requires_grad and self.config.gradient_scale != 1:
            x.register_hook(lambda grad: grad * self.config.gradient_scale)
        return x, layout

    @torch.no_grad()
    def _in_tiles(self, wave: Tensor, layout: PackedLayout, dtype: torch.dtype) -> Tensor:
        """Runs without gradients on a CPU, taking each short segment through all layers in the cache."""
        first, *others = self.layers
        # oneDNN would make a plan for each tile's shape. `Bf16` takes and returns fp32.
        form = Bf16() if dtype == torch.bfloat16 and has_own_bf16() else dtype
        for_now = cache(lambda layer: layer.prepacked_as(form))  # for a model that is not prepacked
        tiles = []
        for clip in layout.split(wave):
            frames, first_conv = self.frames_for(len(clip)), first.prepacked_with_norm(clip)
            count = -(-frames // _TILE_FRAMES)
            for begin, end in itertools.pairwise(frames * n // count for n in range(count + 1)):
                samples = clip[begin * self.stride : (end - 1) * self.stride + self.reach]
                x = first.run_prepacked(samples, first_conv).to(dtype if form == dtype else torch.float32)
                for layer in others:
                    x = layer.run_prepacked(x, layer.prepacked_for(x) or for_now(layer))
                tiles.append(x)
        return torch.cat(tiles).to(dtype)

    def frames_for(self, samples: int) -> int:
        return (samples - self.reach) // self.stride + 1

    def flops(self, layout: PackedLayout) -> int:
        total = 0
        for layer in self.layers:
            layout = layout.unpadded(layer.kernel, layer.stride)
            total += layer.conv.flops(layout.frames)
        return total
