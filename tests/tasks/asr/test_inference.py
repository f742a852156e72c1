"""Prepacked inference in each precision, int8 folders, and mapped weights."""

import json

import numpy as np
import pytest
import safetensors.torch
import torch
from helpers import operators_called, relative_error

import halfstep
from halfstep.data.text.vocabulary import Vocabulary
from halfstep.kernels.cpu import machine
from halfstep.kernels.prepacked import has_fast_int8
from halfstep.nn.weights import initialize
from halfstep.tasks.asr import inference
from halfstep.tasks.asr.config import AsrModelConfig
from halfstep.tasks.asr.folder import save_recognizer
from halfstep.tasks.asr.model import AsrNetwork

pytestmark = pytest.mark.skipif(not has_fast_int8(), reason="needs the compiled kernels and AVX2")

BLOCK = dict(channels=96, kernel=5, stride=2, separable=True, residual="input", squeeze_excite=1)
CONFORMER = dict(kind="conformer", layers=2, width=136, kernel=9)
FAST = CONFORMER | {"subsampling": dict(factor=8, separable=True, channels=70)}
EXTRACTOR = {
    "layers": [
        dict(channels=64, kernel=kernel, stride=stride) for kernel, stride in ((10, 5), (8, 8), (3, 2))
    ]
}
MODELS = {
    "citrinet": dict(encoder=dict(blocks=[BLOCK, BLOCK])),
    "jasper": dict(
        encoder=dict(blocks=[dict(channels=80, kernel=5, stride=2), dict(channels=70, kernel=3, dilation=2)])
    ),
    "conformer": dict(encoder=CONFORMER),
    "three dense stages": dict(encoder=CONFORMER | {"subsampling": dict(factor=8, channels=20)}),
    "causal": dict(encoder=FAST | {"subsampling": dict(separable=True, causal=True, channels=21)}),
    "tdt": dict(
        encoder=FAST, transducer=dict(predictor_width=64, joint_width=64, durations=[0, 1, 2], max_symbols=2)
    ),
    "wav2vec2": dict(
        encoder=dict(
            kind="wav2vec2",
            extractor=EXTRACTOR,
            layers=1,
            width=64,
            heads=2,
            feed_forward=96,
            position_kernel=8,
            position_groups=4,
        )
    ),
}
WAVES = [
    each.numpy()
    for each in (0.1 * torch.randn(54321, generator=torch.Generator().manual_seed(0))).split(
        [30000, 9000, 14321, 1000]
    )
]


def saved(folder, name):
    network = AsrNetwork(AsrModelConfig(**MODELS[name]), 9).eval()
    initialize(network, 0)
    folder.mkdir()
    save_recognizer(folder, network, Vocabulary.from_labels("abcdefgh "))
    return network


@torch.no_grad()
def encoded(network, waves):
    features, layout = network.features.packed(list(map(torch.from_numpy, waves)))
    return network.encode(features, layout, torch.float32)[0]


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 1e-5), ("bf16", 0.01), ("int8", 0.04)])
@pytest.mark.parametrize("name", MODELS)
def test_each_precision_is_close_to_the_unpacked_network(tmp_path, name, precision, tolerance):
    expected = encoded(saved(tmp_path / "model", name), WAVES)
    network = halfstep.load(tmp_path / "model", precision=precision, device="cpu").network
    encoded(network, WAVES[3:])  # so that the projected positions have to grow
    assert relative_error(encoded(network, WAVES), expected) < tolerance


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@pytest.mark.parametrize("name", MODELS)
def test_in_low_precision_the_batch_changes_no_bit(tmp_path, monkeypatch, name, precision):
    monkeypatch.setattr(machine, "has_bf16_matrix_units", lambda: False)
    saved(tmp_path / "model", name)
    model = halfstep.load(tmp_path / "model", precision=precision, device="cpu")
    alone = torch.cat([encoded(model.network, [wave]) for wave in WAVES])
    assert torch.equal(encoded(model.network, WAVES), alone)
    if name == "tdt":
        waves = [wave * np.linspace(0, 1, len(wave)) for wave in WAVES]  # Steady noise has no words.
        together, apart = (model.transcribe(waves, sample_rate=16000, batch_size=size) for size in (4, 1))
        assert together == apart and together[0].text


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_with_a_librarys_16_bit_matmuls_the_batch_changes_no_transcript(tmp_path, monkeypatch, precision):
    monkeypatch.setattr(machine, "has_bf16_matrix_units", lambda: True)
    saved(tmp_path / "model", "conformer")
    model = halfstep.load(tmp_path / "model", precision=precision, device="cpu")
    together, apart = (model.transcribe(WAVES[1:], sample_rate=16000, batch_size=size) for size in (4, 1))
    assert together == apart and together[0].text


@pytest.mark.parametrize("name", ["tdt", "citrinet", "wav2vec2"])
def test_an_int8_folder_is_smaller_and_runs_as_the_model_does_in_int8(tmp_path, name):
    original = saved(tmp_path / "model", name)
    small = halfstep.export(tmp_path / "model", tmp_path / "small", precision="int8")
    sizes = [(folder / "model.safetensors").stat().st_size for folder in (small, tmp_path / "model")]
    assert sizes[0] < 0.7 * sizes[1]
    expected = halfstep.load(tmp_path / "model", precision="int8", device="cpu")
    model = halfstep.load(small, precision="auto", device="cpu")
    assert torch.equal(encoded(model.network, WAVES), encoded(expected.network, WAVES))
    assert model.transcribe(WAVES, sample_rate=16000) == expected.transcribe(WAVES, sample_rate=16000)
    widened = halfstep.load(small, device="cpu").network
    assert relative_error(encoded(widened, WAVES), encoded(original, WAVES)) < 0.03
    assert json.loads((small / "config.json").read_text())["format_version"] == 2


def test_int8_weights_of_the_wrong_shape_are_refused(tmp_path):
    saved(tmp_path / "model", "conformer")
    file = halfstep.export(tmp_path / "model", tmp_path / "small", precision="int8") / "model.safetensors"
    tensors = {name: each.clone() for name, each in safetensors.torch.load_file(file).items()}
    tensors["encoder.layers.0.attention.int8.scales"] = torch.ones(3)
    safetensors.torch.save_file(tensors, file)
    with pytest.raises(halfstep.UserError, match="do not fit the config"):
        halfstep.load(file.parent, precision="int8")


@pytest.mark.slow
@pytest.mark.parametrize("is_large", [False, True])
def test_only_transcribe_takes_int8_by_default_and_only_for_a_large_model(
    tmp_path, monkeypatch, command, tones, is_large
):
    monkeypatch.setattr(inference, "LARGE_PARAMETERS", 1000 if is_large else 10**8)
    saved(model := tmp_path / "model", "conformer")
    results = []

    def uses_int8(*arguments):
        return "halfstep::int8_matmul" in operators_called(
            lambda: results.append(command(*arguments, "--device", "cpu"))
        )

    assert (
        uses_int8("transcribe", model, tones / "val0.wav") == is_large == ("running in int8" in results[0][2])
    )
    assert not uses_int8("evaluate", model, tones / "val.json")
    assert uses_int8("evaluate", model, tones / "val.json", "--precision", "auto") == is_large


@pytest.mark.parametrize("suffix", ["", ".nemo"])
def test_a_loaded_model_keeps_its_weights_and_does_not_read_its_file_to_run(tmp_path, monkeypatch, suffix):
    monkeypatch.setitem(MODELS, "wide", dict(encoder=FAST | {"width": 256}))
    original = saved(tmp_path / "model", "wide")
    source = halfstep.export(tmp_path / "model", tmp_path / f"copy{suffix}")
    network = halfstep.load(source, precision="int8", device="cpu").network
    torch.testing.assert_close(network.state_dict(), original.state_dict(), rtol=0, atol=0)
    before, file = encoded(network, WAVES), source if suffix else source / "model.safetensors"
    with file.open("r+b") as opened:
        opened.write(bytes(file.stat().st_size))
    assert not network.encoder.layers[0].first_half.expand.weight.any()  # which shows that it was mapped
    assert torch.equal(encoded(network, WAVES), before)
