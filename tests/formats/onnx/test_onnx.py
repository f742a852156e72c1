"""ONNX Runtime, given only an exported file and the examples in the docs, agrees with halfstep."""

import io
import json
import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
import torch
from nemo_recordings import recorded_models

import halfstep
from halfstep import UserError
from halfstep.data.text.vocabulary import Vocabulary
from halfstep.data.text.word_pieces import WordPieces
from halfstep.nn.weights import initialize
from halfstep.tasks.asr.config import AsrModelConfig
from halfstep.tasks.asr.folder import save_recognizer
from halfstep.tasks.asr.model import AsrNetwork
from halfstep.tasks.punctuation.casing import Spellings
from halfstep.tasks.punctuation.config import PunctuationModelConfig, WindowConfig
from halfstep.tasks.punctuation.model import PunctuationModel, PunctuationNetwork

os.environ.update(ORT_DISABLE_TELEMETRY="1", ORT_INTRA_OP_NUM_THREADS="1")
onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

ROOT = Path(__file__).parents[3]
FORMATS = ROOT / "tests/released"
JASPER = FORMATS / "v2/jasper/checkpoints/step-00000002"
LETTERS = Vocabulary.from_labels(" abc'", blank=2)


def jasper(*blocks, **options):
    return {"blocks": [{"channels": 24, "kernel": 5, **block} for block in blocks], **options}


def conformer(**options):
    return {"kind": "conformer", "layers": 2, "width": 24, "heads": 2, "kernel": 5, **options}


def wav2vec2(extractor, **options):
    layers = [dict(channels=16, kernel=kernel, stride=stride) for kernel, stride in [(10, 5), (9, 8), (8, 8)]]
    sizes = dict(layers=2, width=24, heads=2, feed_forward=40, position_groups=3)
    return dict(kind="wav2vec2", extractor={"layers": layers, **extractor}, **sizes, **options)


SEPARABLE = {"separable": True, "repeat": 2, "residual": "input"}
NETWORKS = {
    "jasper": ({}, jasper({"stride": 2}, *[{"residual": "dense", "repeat": 2}] * 3, {"dilation": 2})),
    "quartznet": ({"edges": "reflect"}, jasper({"stride": 2, "separable": True}, SEPARABLE, {"kernel": 1})),
    "citrinet": (
        {"window_samples": 401, "centered": False},
        jasper(
            *[{**SEPARABLE, "stride": 2, "stride_last": True, "squeeze_excite": 4}] * 2, activation="silu"
        ),
    ),
    "grouped": (
        {"centered": False, "edges": "reflect", "normalize": "all_features", "copies": 2},
        jasper(
            {**SEPARABLE, "groups": 2, "heads": 4, "lookahead": 0, "residual_merge": "max"},
            {"residual": "dense", "stride": 2, "repeat": 2, "groups": 3},
            {"residual": "dense"},
            activation="selu",
            norm="group",
            norm_groups=3,
        ),
    ),
    "hardtanh": (
        {"log": False, "power": 1, "preemphasis": 0, "centered": False, "normalize": "none"},
        jasper({"repeat": 2}, activation="hardtanh", norm="layer"),
    ),
    "conformer": ({"window_samples": 400}, conformer()),
    "fastconformer": (
        {"sample_rate": 8000, "window_samples": 200, "hop_samples": 80, "fft_size": 200, "window": "none"},
        conformer(
            subsampling={"factor": 8, "separable": True, "channels": 10}, bias=False, conv_norm="group"
        ),
    ),
    "streaming": (
        {"normalize": "none", "log_guard_mode": "clamp", "log_guard": 1e-3},
        conformer(
            subsampling={"separable": True, "causal": True},
            context={"left": 6, "right": 1, "chunk": 3},
            lookahead=0,
            conv_norm="layer",
            tie_position_biases=True,
        ),
    ),
    "absolute": (
        {"hop_samples": 320},
        conformer(
            positions="absolute",
            scale_input=False,
            subsampling={"factor": 1},
            context={"left": 4},
            conv_norm="instance",
            output_width=9,
        ),
    ),
    "global tokens": (
        {},
        conformer(
            subsampling={"kind": "stacking", "factor": 3, "norm": True},
            reduction={"kind": "pooling", "after_layer": 0},
            context={"left": 2, "right": 5},
            local_attention={"global_tokens": 3, "global_spacing": 2},
        ),
    ),
    "vgg": ({}, conformer(layers=1, subsampling={"kind": "vgg"}, reduction={"kind": "striding"})),
    "wav2vec2": (None, wav2vec2({}, position_kernel=8, input_quantizer={"codes": 5, "width": 8})),
    "wav2vec2-large": (None, wav2vec2({"norm": "layer", "bias": True}, norm_first=True, position_kernel=7)),
}


@torch.no_grad()
def disturbed(network):
    """No weight or statistic keeps a value, such as 0 or 1, that would hide a mistake."""
    torch.manual_seed(0)
    initialize(network, 0)
    for name, tensor in network.state_dict().items():
        if not name.startswith("features."):
            tensor += 0.1 * torch.randn_like(tensor)
    return network.eval()


def network_of(name, vocabulary=LETTERS):
    features, encoder = NETWORKS[name]
    inputs = {} if features is None else {"features": {"mels": 20, **features}}
    return disturbed(AsrNetwork(AsrModelConfig(encoder=encoder, **inputs), len(vocabulary.symbols)))


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Exports a model, runs that kind's example in the docs as it is written, and gives the names there."""
    monkeypatch.chdir(tmp_path)
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/export.md").read_text("utf-8"), re.DOTALL)

    def run(model, name="speech.onnx"):
        onnx.checker.check_model(halfstep.export(model, name), full_check=True)
        [example] = [each for each in examples if name in each]
        exec(example, names := {})
        return names

    return run


@pytest.mark.slow
@pytest.mark.parametrize("name", NETWORKS)
@torch.no_grad()
def test_one_file_serves_every_length(exported, tmp_path, name):
    save_recognizer(tmp_path, network := network_of(name), LETTERS)
    session = exported(tmp_path)["session"]
    lengths = [0, 1, 159, 160, 257, 800, 1119, 1280, 16001, *torch.randint(8000, (6,)).tolist()]
    batches = [*(0.1 * torch.randn(2, length) for length in lengths), torch.zeros(1, 5000)]
    if name in ("quartznet", "conformer", "wav2vec2-large"):
        batches.append(0.1 * torch.randn(1, 70 * 16000))
    for waves in batches:
        expected, _ = network.log_probs(*network.features.packed(list(waves)))
        [actual] = session.run(["log_probs"], {"waveform": waves.numpy()})
        expected = expected[:, LETTERS.shown_order].unflatten(0, (len(waves), -1))
        np.testing.assert_allclose(actual, expected, atol=2e-3, strict=True, err_msg=str(waves.shape))


@pytest.mark.slow
@pytest.mark.parametrize("recorded", recorded_models())
def test_nemos_models_give_what_nemo_recorded(exported, recorded):
    example, arrays = exported(recorded.path), recorded.arrays
    for clip, expected in recorded.clips.items():
        wave, _ = example["soundfile"].read(expected["audio"], dtype="float32")
        [[actual]] = example["session"].run(None, {"waveform": wave[None]})
        np.testing.assert_allclose(actual, arrays[f"{clip}.log_probs"], atol=1e-3)
        assert example["transcribe"](expected["audio"]).split() == expected["text"].split()


def byte_pieces():
    model = io.BytesIO()
    options = dict(vocab_size=280, hard_vocab_limit=False, byte_fallback=True, minloglevel=2)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["it's a well-known fact, or so."]), model_writer=model, **options
    )
    return Vocabulary.from_sentencepiece(model.getvalue())


@pytest.mark.parametrize(
    ("make", "text"),
    [
        (lambda: Vocabulary.from_labels(" aé,'", blank=0).with_nemo_spacing(), "aa , é 'a"),
        (lambda: Vocabulary.from_labels(" aé,'"), "aa , é 'a"),
        (byte_pieces, "a naïve fact , 日本"),
    ],
)
def test_the_metadata_decodes_to_the_same_text(exported, tmp_path, tones, monkeypatch, make, text):
    vocabulary = make()
    save_recognizer(tmp_path, network_of("quartznet", vocabulary), vocabulary)
    example, ids = exported(tmp_path), vocabulary.encode(text)
    about, symbols = example["about"], json.loads(example["about"]["symbols"])
    assert (about["format_version"], about["task"], about["seconds_per_frame"]) == ("1", "ctc", "0.02")
    classes = [symbols.index(vocabulary.symbols[each]) for each in ids]
    path = [frame for each in classes for frame in (each, each, int(about["blank"]))]
    monkeypatch.setattr(example["session"], "run", lambda *_: [np.eye(len(symbols))[None, path]])
    assert example["transcribe"](tones / "val0.wav") == vocabulary.decode(ids)


@pytest.mark.parametrize(
    ("settings", "capitals", "windows"),
    [
        ({}, [False, True], {}),
        (
            {"mark_token": "first", "case_head": {"layers": 3, "activation": "tanh"}},
            [True, False],
            {"step": 3},
        ),
        ({"mark_head": {"layers": 2, "activation": "sigmoid"}}, [False], {"margin": 0}),
    ],
)
def test_punctuation_of_any_length_is_the_same(exported, tmp_path, settings, capitals, windows):
    words, rng = ["nasa", "us", "it", "saw", "o'neil", "étoile", "42", "well-known"], np.random.default_rng(0)
    encoder = dict(layers=2, width=24, heads=2, feed_forward=40, vocabulary_size=270, positions=16)
    config, marks = PunctuationModelConfig(encoder=encoder, **settings), ["", ",", ".", "?"]
    network = disturbed(PunctuationNetwork(config, len(marks), len(capitals)))
    spellings = Spellings({"nasa": "NASA"}, {"us": "US", "it": "IT"}, {"us": "US"})
    pieces, windows = WordPieces.learn(words, 270), WindowConfig(tokens=16, **windows)
    PunctuationModel(network, pieces, marks, capitals, windows, spellings).save(tmp_path)
    lines = [" ".join(rng.choice(words, count)) for count in (*range(20), 300)]
    expected = halfstep.load(tmp_path, device="cpu").punctuate(lines)
    assert list(map(exported(tmp_path, "punctuation.onnx")["punctuate"], lines)) == expected


def test_nemos_punctuation_model_writes_what_nemo_recorded(exported, shared):
    folder = shared / "nemo/models/punctuation_old"
    punctuate = exported(folder / "model.nemo", "punctuation.onnx")["punctuate"]
    cases = json.loads((folder / "expected.json").read_text("utf-8"))["cases"]
    assert [punctuate(case["input"]) for case in cases] == [case["output"] for case in cases]


def test_an_export_is_silent_and_repeatable(tmp_path, capfd):
    first, second = (halfstep.export(JASPER, tmp_path / name) for name in ("a.onnx", "b.onnx"))
    assert capfd.readouterr() == ("", "") and first.read_bytes() == second.read_bytes()


def test_an_exported_file_is_not_taken_for_a_damaged_model(tmp_path):
    with pytest.raises(UserError, match="Give the model that it was exported from"):
        halfstep.load(halfstep.export(JASPER, tmp_path / "x.onnx"))


def test_large_weights_go_to_an_external_file(tmp_path, monkeypatch, said):
    config = AsrModelConfig(encoder=jasper({"channels": 100, "repeat": 2}))
    save_recognizer(tmp_path, disturbed(AsrNetwork(config, 5)).double(), LETTERS)
    whole = halfstep.export(tmp_path, tmp_path / "whole.onnx")
    monkeypatch.setattr("halfstep.formats.onnx.graph._MAX_INLINE_BYTES", 1000)
    for _ in range(2):
        halfstep.export(tmp_path, tmp_path / "out/x.onnx")
    moved = (tmp_path / "out").rename(tmp_path / "moved")
    assert sorted(file.name for file in moved.iterdir()) == ["x.onnx", "x.onnx.data"]
    assert "x.onnx.data" in said.text and (moved / "x.onnx").stat().st_size < whole.stat().st_size / 10
    inputs = {"waveform": np.sin(np.arange(4000, dtype=np.float32) ** 2)[None]}
    outputs = [onnxruntime.InferenceSession(file).run(None, inputs) for file in (whole, moved / "x.onnx")]
    np.testing.assert_array_equal(*outputs)


def test_a_file_that_fails_the_check_replaces_nothing(tmp_path, monkeypatch):
    target = halfstep.export(JASPER, tmp_path / "out/x.onnx")
    before, network = target.read_bytes(), network_of("jasper")
    network.head.bias.data[0] = torch.nan
    save_recognizer(tmp_path, network, LETTERS)
    with pytest.raises(UserError, match="not written, because the model gives NaN"):
        halfstep.export(tmp_path, target)
    save_recognizer(tmp_path, network_of("jasper"), LETTERS)
    monkeypatch.setattr("halfstep.formats.onnx.layers.STD_EPS", 0.5)
    with pytest.raises(UserError, match=r"not written, because ONNX Runtime .* and halfstep disagree"):
        halfstep.export(tmp_path, target)
    assert list(target.parent.iterdir()) == [target] and target.read_bytes() == before


def test_missing_packages_are_named(tmp_path, monkeypatch, said):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert halfstep.export(JASPER, tmp_path / "x.onnx").is_file() and "is not checked" in said.text
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(UserError, match=re.escape("pip install 'halfstep[onnx]'")):
        halfstep.export(JASPER, tmp_path / "x.onnx")


@pytest.mark.parametrize(
    ("model", "dest", "options", "message"),
    [
        ("v2/language/run", "x.onnx", [], "is a language model"),
        ("v1/punctuation", "x.nemo", [], "ends in .onnx"),
        ("v1/punctuation", "x.onnx", ["--feature-style", "old"], "does not apply"),
        ("v2/jasper", "file/x.onnx", [], "cannot be written"),
    ],
)
def test_refusals(command, tmp_path, model, dest, options, message):
    (tmp_path / "file").touch()
    status, _, errors = command("export", FORMATS / model, tmp_path / dest, *options)
    assert status == 2 and message in errors and list(tmp_path.iterdir()) == [tmp_path / "file"]
