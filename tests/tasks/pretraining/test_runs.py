import json
import math

import numpy as np
import pytest
import soundfile
from helpers import assert_same_weights, metric_rows, weights_of
from pretraining_kit import config_file
from wav2vec2_oracle import save_tiny

import halfstep
from halfstep.errors import UserError
from halfstep.formats.configs import load_config

STILL = "optimizer.lr=0"


def data(tones):
    return {"train": tones / "train.json", "val": tones / "val.json"}


@pytest.fixture
def pretrain(tones, tmp_path):
    def run(*overrides, out="run", **flags):
        flags = {**data(tones), "val_every": 100, "out": tmp_path / out, **flags}
        return halfstep.train(config_file(tones), overrides, **flags)

    return run


@pytest.fixture(scope="module")
def pretrained(tones, tmp_path_factory):
    out = tmp_path_factory.mktemp("pretrained")
    return halfstep.train(config_file(tones), **data(tones), out=out, max_steps=30, val_every=30)


def test_it_learns_and_logs_each_measure_beside_its_bound(pretrained):
    rows, val = metric_rows(pretrained.folder), pretrained.metrics
    assert val["val_contrastive_loss"] < 0.8 * rows[0]["contrastive_loss"]
    assert 10 < val["val_code_perplexity"] < val["val_code_perplexity_max"] == 80
    for step, row in enumerate(rows):
        assert 1 / 11 <= row["chance_accuracy"] < 0.25 and row["code_perplexity_max"] == 80
        assert row["gumbel_temperature"] == pytest.approx(max(2 * 0.9**step, 0.5))
        terms = row["contrastive_loss"] + 0.1 * row["diversity_loss"] + row["feature_loss"]
        assert row["loss"] == pytest.approx(terms, rel=1e-5)
    page = (pretrained.folder / "report.html").read_text()
    assert all(words in page for words in ("Validation accuracy", "Code perplexity", "chance", "maximum"))


@pytest.mark.parametrize(("lr", "steps", "collapses"), [(0.003, 15, False), (100, 8, True)])
def test_a_high_rate_collapses_the_codebook_and_gives_a_warning(lr, steps, collapses, pretrain, said):
    """At a rate near 1 the run is chaotic, and rounding decides how far the codebook collapses."""
    run = pretrain(f"optimizer.lr={lr}", max_steps=steps)
    assert (run.metrics["val_code_perplexity"] < 4) == collapses
    assert said.text.count("collapsed") == collapses == ("a lower optimizer.lr" in said.text)


def test_validation_has_the_same_masks_each_time(pretrain):
    first, second = metric_rows(pretrain(STILL, val_every=2).folder, "val_loss")
    assert first | {"step": 4} == second


def manifest_of(folder, seconds):
    """Clips of noise, without text."""
    with (folder / "clips.json").open("w") as manifest:
        for number, length in enumerate(seconds):
            wave = np.random.default_rng(number).normal(0, 0.1, round(16000 * length))
            soundfile.write(folder / f"{number}.wav", wave, 16000)
            print(json.dumps({"audio_filepath": f"{number}.wav", "duration": length}), file=manifest)
    return folder / "clips.json"


def test_short_clips_are_counted_and_left_out(pretrain, tmp_path, said):
    """The masks need 5 frames, which are 0.105 s."""
    manifest = manifest_of(tmp_path, [0.001, 0.02, 0.104, 0.105, 0.5, 0.9, 0.3])
    run = pretrain("objective.time_masks.share=1e-9", train=manifest, batch_size=1)
    assert "left out 3 train clips as too short to mask" in said.text
    assert all(math.isfinite(row["loss"]) and not row["skipped_steps"] for row in metric_rows(run.folder))


def test_a_batch_with_nothing_masked_does_no_harm(pretrain, tmp_path, said, monkeypatch):
    """As with a manifest that is too long to open each clip beforehand."""
    monkeypatch.setattr("halfstep.tasks.pretraining.setup.keep_maskable", lambda clips, *_: clips)
    run = pretrain("data.train.shuffle=false", train=manifest_of(tmp_path, [0.01, 1.0]), batch_size=1)
    assert "line 1: 0.wav is too short to mask" in said.text
    assert metric_rows(run.folder)[-1]["left_out"] == 2 and math.isfinite(run.metrics["val_loss"])
    assert all(weight.isfinite().all() for weight in weights_of(run.model).values())


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("objective.time_masks.length=100", "every train clip is too short to mask"),
        ("data.crop_seconds=0.05", "data.crop_seconds is 0.05, which is too short"),
        ("augment.masks.time_masks=2", "use objective.time_masks"),
        ("model.share_quantizer=true", "needs an encoder.input_quantizer"),
    ],
)
def test_check_finds_what_cannot_work(override, message, tones):
    (problem,) = halfstep.check(config_file(tones), [override], **data(tones)).problems
    assert message in problem


@pytest.mark.slow
def test_check_and_profile(pretrained, tones, tmp_path):
    found = halfstep.check(config_file(tones), **data(tones))
    parameters = sum(weight.numel() for weight in weights_of(pretrained.model).values())
    assert (found.task, found.parameters, found.steps, found.problems) == ("pretraining", parameters, 4, [])
    (run,) = halfstep.profile(config_file(tones), **data(tones), out=tmp_path, steps=2)
    assert run.flops_per_step > 0 and run.phases["backward"] > 0 and run.top_ops


def test_pretraining_starts_from_a_run_with_its_architecture(pretrain, pretrained, said):
    settings = (STILL, "model.encoder.width=32", "model.target_dropout=0.3")
    pretrain(*settings, init=pretrained.folder, max_steps=1)
    assert "model.encoder.width: 16, not 32" in said.text
    run = pretrain(*settings, max_steps=2)
    assert_same_weights(run.model, pretrained.model)
    assert run.metrics == pretrained.metrics
    assert load_config(run.folder / "config.yaml").config.model.target_dropout == 0.3


@pytest.mark.parametrize("kind", ["Wav2Vec2ForPreTraining", "Wav2Vec2ForCTC"])
def test_pretraining_starts_from_a_model_of_transformers(kind, pretrain, tmp_path, said):
    theirs, _ = save_tiny(tmp_path / "start", kind)
    weights = weights_of(pretrain(STILL, init=tmp_path / "start", max_steps=1).model)
    assert weights["encoder.projection.weight"].equal(theirs.wav2vec2.feature_projection.projection.weight)
    if kind == "Wav2Vec2ForCTC":
        assert "the quantizer and the projections for pre-training are new" in said.text
    else:
        assert weights["quantizer.codebook.weight"].flatten().equal(theirs.quantizer.codevectors.flatten())


def test_ctc_starts_from_a_pretrained_run(train, pretrained, tones):
    run = train(STILL, init=pretrained.folder, max_steps=1)
    before, after = weights_of(pretrained.model), weights_of(run.model)
    assert {name for name in after if name not in before or not after[name].equal(before[name])} == {
        "head.weight",
        "head.bias",
    }
    assert halfstep.load(run.folder).log_probs(tones / "val0.wav").shape[1] == 5


@pytest.mark.slow
def test_pretraining_starts_from_the_encoder_of_a_recognizer(pretrain, train, pretrained, said):
    recognizer = train("freeze.extractor=false", init=pretrained.folder, max_steps=2, out="ctc")
    before, after = weights_of(recognizer.model), weights_of(pretrain(STILL, init=recognizer.folder).model)
    encoder = [name for name in after if name.startswith("encoder.")]
    assert encoder and all(after[name].equal(before[name]) for name in encoder)
    assert "the quantizer and the projections for pre-training are new" in said.text


def test_a_run_of_another_kind_is_refused(pretrain, train):
    with pytest.raises(UserError, match=r"is not a wav2vec 2\.0 model"):
        pretrain(init=train(max_steps=1, out="ctc").folder)
    pretrain(max_steps=1)
    with pytest.raises(UserError, match="holds a run of the task pretraining, which cannot resume as ctc"):
        train()


def test_a_pretrained_model_says_that_it_needs_fine_tuning(pretrained, tmp_path):
    with pytest.raises(UserError, match=f"only pre-trained.*--init {pretrained.folder}"):
        halfstep.load(pretrained.folder)
    with pytest.raises(UserError, match=r"only pre-trained.*--format transformers"):
        halfstep.export(pretrained.folder, tmp_path / "model.onnx")


def test_the_tiny_recipes_have_one_encoder():
    first, second = (load_config(name).config.model for name in ("wav2vec2-tiny", "wav2vec2-tiny-ctc"))
    dropouts = {name for name in type(first.encoder).model_fields if name.endswith("dropout")}
    assert first.encoder.model_dump(exclude=dropouts) == second.encoder.model_dump(exclude=dropouts)
    assert first.features == second.features
