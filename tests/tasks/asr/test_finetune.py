import json
import shutil
import unicodedata

import pytest
import torch
from helpers import assert_same_weights, metric_rows, weights_of

import halfstep

STILL = "optimizer.lr=0"
FINE_TUNING_YAML = """\
init_from_nemo_model: null
model:
  sample_rate: 16000
  train_ds: {sample_rate: '${model.sample_rate}', batch_size: 4}
  char_labels: {update_labels: false, labels: null}
  tokenizer: {update_tokenizer: false, dir: null, type: bpe}
  optim: {name: adamw, lr: 0.01}
trainer: {max_steps: 2, accelerator: cpu}
"""


@pytest.fixture
def rewritten(tones, tmp_path):
    """The training manifest in another alphabet."""

    def rewrite(**letters):
        rows = [json.loads(line) for line in (tones / "train.json").read_text().splitlines()]
        for row in rows:
            row["text"] = row["text"].translate(str.maketrans(letters))
            row["audio_filepath"] = str(tones / row["audio_filepath"])
        (tmp_path / "other.json").write_text("\n".join(map(json.dumps, rows)))
        return {"train": tmp_path / "other.json", "val": tmp_path / "other.json"}

    return rewrite


@pytest.fixture
def from_nemo_config(tones, tmp_path):
    (tmp_path / "finetune.yaml").write_text(FINE_TUNING_YAML)

    def run(*overrides, command=halfstep.train, **flags):
        flags = {"train": tones / "train.json", "out": tmp_path / "run", **flags}
        return command(tmp_path / "finetune.yaml", overrides, **flags)

    return run


def changed(before, after):
    before, after = weights_of(before.model), weights_of(after.model)
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.slow
def test_training_starts_from_the_weights_with_a_new_schedule(train, trained):
    run, scratch = train(init=trained.folder), train(out="scratch")
    rows, scratch_rows = metric_rows(run.folder), metric_rows(scratch.folder)
    assert [row["lr"] for row in rows] == [row["lr"] for row in scratch_rows]
    assert rows[0]["loss"] < scratch_rows[0]["loss"] / 5


def test_the_model_decides_the_architecture_and_the_config_the_dropout(train, trained, said):
    asked = [
        "model.features.mels=40",
        "model.encoder.blocks.1.kernel=9",
        "model.encoder.blocks.1.dropout=0.3",
    ]
    config = halfstep.load(train(*asked, init=trained.model, max_steps=1).model).network.config
    assert (config.features.mels, config.encoder.blocks[1].kernel, config.encoder.blocks[1].dropout) == (
        20,
        7,
        0.3,
    )
    assert "model.features.mels: 20, not 40" in said.text and "kernel: 7, not 9" in said.text
    assert (
        halfstep.check("an4", init=trained.model).parameters
        == halfstep.check(trained.folder / "config.yaml", ["vocabulary.labels=[' ',a,b,c]"]).parameters
    )
    assert "model.encoder: 2 blocks of the Jasper family, not 6" in said.text
    assert (
        "Did you mean model.features.mels?"
        in halfstep.check("an4", ["model.features.mel=1"], init=trained.model).problems[0]
    )


def test_shared_symbols_and_blank_keep_their_weights(train, trained):
    run = train(
        STILL, "vocabulary.labels=[c,x,a,b]", "freeze.batch_norm=true", init=trained.model, max_steps=1
    )
    assert halfstep.load(run.model).vocabulary.symbols == ["c", "x", "a", "b"]
    assert changed(trained, run) == {"head.weight", "head.bias"}
    for name in ("head.weight", "head.bias"):
        old, new = weights_of(trained.model)[name], weights_of(run.model)[name]
        assert torch.equal(new[[0, 2, 3, 4]], old[[3, 1, 2, 4]])
        assert not any(torch.equal(new[1], row) for row in old)


def test_text_that_the_model_cannot_write_names_the_flag_that_learns_it(train, trained, rewritten, tmp_path):
    data = rewritten(a=unicodedata.normalize("NFD", "é"), b="ش\u200cه")
    with pytest.raises(halfstep.UserError, match="Add --new-vocabulary"):
        train(init=trained.model, **data)
    run = train(init=trained.model, new_vocabulary=True, max_steps=1, **data)
    shutil.copytree(run.model, tmp_path / "copy")
    shutil.rmtree(run.folder)
    for model in (tmp_path / "copy", halfstep.export(tmp_path / "copy", tmp_path / "copy.nemo")):
        assert halfstep.load(model).vocabulary.symbols == [" ", "c", "é", "ش", "ه", "\u200c"]
    assert "ش" in (tmp_path / "copy/config.json").read_text(encoding="utf-8")


@pytest.mark.parametrize("part", ["encoder", "batch_norm"])
def test_what_is_frozen_stays_so_across_validations(train, trained, part):
    run = train(
        f"freeze.{part}=true",
        "optimizer.weight_decay=0.1",
        "trainer.val_every_steps=1",
        init=trained.model,
        max_steps=3,
    )
    frozen = ("features.", "encoder." if part == "encoder" else ".norm.")
    assert changed(trained, run) == {
        name for name in weights_of(run.model) if not any(f in name for f in frozen)
    }


@pytest.mark.slow
def test_resuming_needs_neither_the_model_nor_its_name(train, trained, tmp_path):
    start = halfstep.export(trained.model, tmp_path / "start.nemo", feature_style="old")
    settings = ("schedule.total_steps=6", "freeze.batch_norm=true", "model.encoder.blocks.0.channels=8")
    whole = train(*settings, init=start, max_steps=6, out="whole")
    train(*settings, init=start, max_steps=2)
    start.unlink()
    train(*settings, init=start, max_steps=4)
    assert_same_weights(train(*settings, max_steps=6).model, whole.model)
    assert halfstep.load(whole.model).network.config.features.edges == "reflect"
    with pytest.raises(halfstep.UserError, match=r"freeze.encoder: false -> true"):
        train(*settings, "freeze.encoder=true")


@pytest.mark.parametrize(
    "key", ["init_from_nemo_model", "init_from_pretrained_model", "init_from_ptl_ckpt", "init"]
)
def test_each_of_nemos_keys_names_the_start(from_nemo_config, trained, key):
    freezing = "model.freeze_updates={enabled:true,modules:{encoder:-1}}"
    run = from_nemo_config(f"+{key}={trained.model}", "+freeze.encoder=true" if key == "init" else freezing)
    assert changed(trained, run) == {"head.weight", "head.bias"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "symbols"),
    [
        ("model.char_labels.labels=[b,a,c]", [" ", "a", "b", "c"]),
        ("model.char_labels.update_labels=true model.char_labels.labels=[b,a,c]", ["b", "a", "c"]),
        ("model.char_labels.update_labels=true", [" ", "a", "b", "x"]),
        ("model.tokenizer.update_tokenizer=true", ["<unk>"]),
    ],
)
def test_nemos_switches_for_a_new_vocabulary(from_nemo_config, trained, rewritten, overrides, symbols):
    run = from_nemo_config(*overrides.split(), init=trained.model, **rewritten(c="x"))
    assert halfstep.load(run.model).vocabulary.symbols[: len(symbols)] == symbols


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("", "--init MODEL or init_from_nemo_model"),
        ("init_from_nemo_model=gone.nemo", "gone.nemo does not exist"),
        (
            "init_from_nemo_model=a.nemo init_from_ptl_ckpt=b.ckpt",
            "init_from_ptl_ckpt: init_from_nemo_model names",
        ),
        ("init_from_nemo_model={first:{include:[encoder]}}", "first.path: this is missing"),
        ("init_from_nemo_model={first:{path:a.nemo,includes:[encoder]}}", "first.include"),
        (
            "init=a.nemo model.freeze_updates={enabled:true,modules:{encoder:[1,2,3]}}",
            "freeze_updates.modules",
        ),
    ],
)
def test_check_finds_the_mistakes(from_nemo_config, overrides, message):
    assert message in from_nemo_config(*overrides.split(), command=halfstep.check).problems[0]


@pytest.mark.slow
def test_nemos_own_config_for_fine_tuning(shared, tones, tmp_path):
    start = shared / "nemo/models/conformer_old/model.nemo"
    overrides = [
        f"init_from_nemo_model={start}",
        "+model.encoder.dropout_att=0.25",
        "+freeze.batch_norm=true",
    ]
    config = shared / "nemo/configs/nvidia/speech_to_text_finetune.yaml"
    run = halfstep.train(config, overrides, train=tones / "train.json", out=tmp_path, max_steps=1)
    before, after = halfstep.load(start), halfstep.load(run.model)
    assert after.vocabulary.model == before.vocabulary.model
    assert after.network.config.features == before.network.config.features
    assert after.network.config.encoder == before.network.config.encoder.model_copy(
        update={"attention_dropout": 0.25}
    )


@pytest.mark.slow
def test_a_reused_config_leaves_the_models_feature_style_alone(train, trained, tmp_path, said):
    old = halfstep.export(trained.model, tmp_path / "old.nemo", feature_style="old")
    for out, flags, edges in [("kept", {}, "reflect"), ("asked", {"feature_style": "new"}, "zeros")]:
        run = halfstep.train(
            trained.folder / "config.yaml", init=old, out=tmp_path / out, max_steps=1, **flags
        )
        assert halfstep.load(run.model).network.config.features.edges == edges
    assert "edges: 'reflect', not 'zeros'" in said.text


@pytest.mark.slow
def test_the_losss_reduction_travels_with_the_model(train, tmp_path):
    exported = halfstep.export(train("model.loss_per=token", max_steps=1).model, tmp_path / "model.nemo")
    for out, overrides, expected in [("kept", [], "token"), ("asked", ["model.loss_per=batch"], "batch")]:
        run = train(*overrides, init=exported, max_steps=1, out=out)
        assert halfstep.load(run.model).network.config.loss_per == expected


def test_a_noam_schedule_follows_the_width_that_is_trained(train):
    def conformer(width):
        schedule = "schedule={name: noam, warmup_steps: 1, model_width: '${model.encoder.width}'}"
        return "~model.encoder", f"model.encoder={{kind: conformer, layers: 1, width: {width}}}", schedule

    first = train(*conformer(16), max_steps=1, out="first")
    second = train(*conformer(64), init=first.model, max_steps=1)
    assert metric_rows(second.folder)[0]["lr"] == metric_rows(first.folder)[0]["lr"] == 0.01 / 4


def test_another_init_does_not_pass_for_the_origin_of_a_resumed_run(train, trained, said):
    train(init=trained.model, max_steps=1)
    run = train(init="other.nemo", max_steps=2)
    assert "not from other.nemo" in said.text and "other.nemo" not in (run.folder / "config.yaml").read_text()


def test_settings_for_another_kind_of_encoder_say_so(from_nemo_config, trained):
    found = from_nemo_config("+model.encoder.dropout_att=0.2", init=trained.model, command=halfstep.check)
    assert "another kind of encoder" in found.problems[0]
