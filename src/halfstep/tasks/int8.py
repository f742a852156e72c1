"""Making a recogniser's encoder compute its matrix products in 8 bits."""

import torch

from halfstep.data.audio import load_audio
from halfstep.data.demo_corpus import DIGITS_FOLDER, SAMPLE_RATE
from halfstep.models.ctc import CtcNetwork
from halfstep.nn.weights import prepare_int8

_VOICES = ("voice00", "voice11", "voice22")
_NOISE = 0.002


def use_int8(network: CtcNetwork) -> None:
    """Three seconds of synthetic speech show which channels are large. They are the same on every load."""
    seconds = [
        load_audio(str(DIGITS_FOLDER / f"{voice}.ogg"), SAMPLE_RATE, offset=1.25 * turn, duration=1.0).samples
        for turn, voice in enumerate(_VOICES, 1)
    ]
    wave = torch.cat([torch.from_numpy(second) for second in seconds])
    wave += _NOISE * torch.randn(len(wave), generator=torch.Generator().manual_seed(0))
    network.eval()
    prepare_int8(network.encoder, lambda: network.log_probs(*network.features.packed([wave])))
