"""NeMo's names for the weights of a model, beside halfstep's."""

from collections.abc import Iterator

import torch
from torch import Tensor

from halfstep.config.ctc import CtcModelConfig
from halfstep.config.features import FeatureConfig
from halfstep.config.jasper import JasperBlockConfig, JasperConfig
from halfstep.errors import UserError
from halfstep.messages import listed
from halfstep.models.ctc import CtcNetwork

_FEATURIZER = "preprocessor.featurizer"
_FIXED_NAMES = {
    "features.window": f"{_FEATURIZER}.window",
    "features.filters": f"{_FEATURIZER}.fb",
    "head.weight": "decoder.decoder_layers.0.weight",
    "head.bias": "decoder.decoder_layers.0.bias",
}
EXTRA_AXES = {"features.filters": 0, "head.weight": 2}
"""The weights to which NeMo gives one more axis, of size 1, and where."""

_OPTIONAL = ("features.window", "features.filters")
_NOT_NEEDED = (".num_batches_tracked", ".stft.forward_basis", ".stft.inverse_basis")


def weight_names(config: CtcModelConfig) -> dict[str, str]:
    """halfstep's name for each weight, and NeMo's. No two share a name, so it can be inverted."""
    assert config.encoder.kind == "jasper"
    return _FIXED_NAMES | dict(_jasper_names(config.encoder))


def import_weights(
    state: dict[str, Tensor], config: CtcModelConfig, symbols: int, origin: str
) -> dict[str, Tensor]:
    """NeMo's state dict under halfstep's names. Any weight that does not fit is an error."""
    expected = CtcNetwork(config, symbols).state_dict()  # costs little: its weights are never written
    left = {_unmasked(name): name for name in state if not name.endswith(_NOT_NEEDED)}
    weights, faults = {}, []
    for ours, theirs in weight_names(config).items():
        found = left.pop(_unmasked(theirs), None)
        shape = (expected[ours].unsqueeze(EXTRA_AXES[ours]) if ours in EXTRA_AXES else expected[ours]).shape
        if found is None:
            faults += [] if ours in _OPTIONAL else [f"{theirs} is missing"]
        elif state[found].shape != shape:
            faults.append(f"{found} has the shape {list(state[found].shape)}, not {list(shape)}")
        else:
            weights[ours] = state[found].float().reshape(expected[ours].shape)
    faults += [f"{name} has no place in the model" for name in left.values()]
    if faults:
        raise UserError(
            f"{origin}: the weights do not fit its config and its vocabulary of {symbols:,}. "
            f"Save the model again with NeMo, without adapters or other added parts.{listed(faults)}"
        )
    basis = state.get(f"{_FEATURIZER}.stft.forward_basis")
    if basis is not None and basis.shape[1:] == (1, config.features.fft_size):
        weights["features.window"] = _window_of(basis, config.features)
    return weights


def _unmasked(name: str) -> str:
    """With `conv_mask: false` NeMo's convolutions are not wrapped, and their names lack one part."""
    return name.replace(".conv.weight", ".weight")


def _window_of(basis: Tensor, features: FeatureConfig) -> Tensor:
    """With `stft_conv`, early releases stored a windowed Fourier basis, whose row for 0 Hz is the window.

    That window is periodic, unlike the one computed from the config.
    """
    start = (features.fft_size - features.window_samples) // 2
    return basis[0, 0, start : start + features.window_samples].to(torch.float32, copy=True)


def _jasper_names(encoder: JasperConfig) -> Iterator[tuple[str, str]]:
    norm_parts = ["weight", "bias", *(["running_mean", "running_var"] if encoder.norm == "batch" else [])]
    dense_inputs = 0
    for index, block in enumerate(encoder.blocks):
        dense_inputs = dense_inputs + 1 if block.residual == "dense" else 0
        residuals = dense_inputs or int(block.residual == "input")
        for ours, theirs in _block_names(block, residuals, norm_parts):
            yield f"encoder.blocks.{index}.{ours}", f"encoder.encoder.{index}.{theirs}"


def _block_names(
    block: JasperBlockConfig, residuals: int, norm_parts: list[str]
) -> Iterator[tuple[str, str]]:
    # NeMo numbers every module of a block in one list, those without weights too.
    position = 0
    for repeat in range(block.repeat):
        if repeat:
            position += 2  # activation and dropout
        for convolution in ("depthwise", "conv") if block.separable else ("conv",):
            yield f"layers.{repeat}.{convolution}.weight", f"mconv.{position}.conv.weight"
            position += 1
        yield from ((f"layers.{repeat}.norm.{part}", f"mconv.{position}.{part}") for part in norm_parts)
        position += 2 if block.groups > 1 else 1  # groups add a channel shuffle
    if block.squeeze_excite:
        yield "excite.squeeze.weight", f"mconv.{position}.fc.0.weight"
        yield "excite.expand.weight", f"mconv.{position}.fc.2.weight"
    for index in range(residuals):
        yield f"residuals.{index}.conv.weight", f"res.{index}.0.conv.weight"
        yield from ((f"residuals.{index}.norm.{part}", f"res.{index}.1.{part}") for part in norm_parts)
