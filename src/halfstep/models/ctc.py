"""A CTC recogniser: mel features, an encoder, and a linear head whose last class is blank."""

import torch
from torch import Tensor, nn

from halfstep.config.ctc import CtcModelConfig
from halfstep.kernels.layout import AnyLayout, Layout, PackedLayout
from halfstep.models.conformer import ConformerEncoder
from halfstep.models.jasper import JasperEncoder
from halfstep.nn.features import MelFeatures
from halfstep.nn.weights import Linear


def _encoder(config: CtcModelConfig) -> JasperEncoder | ConformerEncoder:
    if config.encoder.kind == "jasper":
        return JasperEncoder(config.encoder, config.features.width)
    return ConformerEncoder(config.encoder, config.features.width)


class CtcNetwork(nn.Module):
    def __init__(self, config: CtcModelConfig, symbols: int) -> None:
        super().__init__()
        self.config = config
        self.features = MelFeatures(config.features)
        self.encoder = _encoder(config)
        self.head = Linear(self.encoder.width, symbols + 1, init=config.head_init)

    def forward(self, wave: Tensor) -> Tensor:
        """One clip in plain PyTorch, for `torch.export`: [samples] -> [time, classes] log-probabilities."""
        return self.log_probs(self.features(wave), Layout())[0]

    def log_probs(
        self, features: Tensor, layout: AnyLayout, dtype: torch.dtype | None = None
    ) -> tuple[Tensor, AnyLayout]:
        """[frames, mels] -> [time, classes]. The layers compute in `dtype`, or else as `features` is."""
        encoded, layout = self.encoder(features, layout, dtype or features.dtype)
        logits = self.head(encoded)
        return logits.log_softmax(1, dtype=torch.promote_types(logits.dtype, torch.float32)), layout

    def frames_for(self, samples: int) -> int:
        """How many frames of output a clip gives."""
        return self.encoder.frames_for(self.features.frames_for(samples))

    @property
    def seconds_per_frame(self) -> float:
        return self.encoder.stride * self.config.features.hop_samples / self.config.features.sample_rate

    def flops(self, layout: PackedLayout) -> int:
        """Of a forward pass from features with this layout."""
        outputs = sum(self.encoder.frames_for(frames) for frames in layout.lengths.tolist())
        return self.encoder.flops(layout) + self.head.flops(outputs)
