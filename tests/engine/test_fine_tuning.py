"""Freezing, activation checkpointing, the moving average, and validating before the first step."""

import pytest
import torch
import yaml
from helpers import assert_same_weights, metric_rows, relative_error, weights_of
from jobs import train_each

import halfstep
from halfstep.formats.configs import load_config
from halfstep.tasks.asr.task import AsrTask

CONFIG = {
    "model": {
        "encoder": dict(kind="conformer", layers=3, width=16, heads=2, kernel=3, expansion=1),
        "features": {"mels": 20},
    },
    "optimizer": {"lr": 0.003, "weight_decay": 0.1},
    "trainer": {"log_every": 1, "profile_step": 0, "device": "cpu", "precision": "fp32"},
    "output": {"tensorboard": False},
}
STOP, EACH_STEP = "trainer.max_time=0.001", ("trainer.val_every_steps=1", "output.keep_best=-1")
THAW = "freeze.modules=[{name: encoder, last_step: 1}, {name: decoder, first_step: 3}]"


@pytest.fixture(scope="module")
def request_for(tones, tmp_path_factory):
    (config := tmp_path_factory.mktemp("fine-tuning") / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    usual = dict(train=tones / "train.json", val=tones / "val.json", max_steps=3, batch_size=2)
    return lambda out, *overrides, **flags: (config, overrides, usual | {"out": config.parent / out} | flags)


@pytest.fixture(scope="module")
def base(request_for):
    return train_each([request_for("base", max_steps=1)], devices=1)[0].model


@pytest.fixture
def tune(request_for, base, tmp_path):
    return lambda *overrides, out="run", **flags: train_each(
        [request_for(tmp_path / out, *overrides, init=base, **flags)], devices=1
    )[0]


def changed(first, second):
    first, second = weights_of(first), weights_of(second)
    return {name for name in first if not torch.equal(first[name], second[name])}


def checkpoints(run):
    return sorted(run.folder.glob("checkpoints/step-*"))


@pytest.mark.parametrize("flags", [{}, {"lora": 2}])
def test_the_lowest_layers_stay_as_they_are(flags, tune, base):
    names = changed(base, tune("freeze.layers=-1", *["lora.base_precision=int8"] * len(flags), **flags).model)
    assert {name[:16] for name in names if name.startswith("encoder")} == {"encoder.layers.2"}


@pytest.mark.slow
def test_modules_are_frozen_in_their_steps_and_the_run_resumes_exactly(tune, base):
    steps = [base, *checkpoints(run := tune(THAW, *EACH_STEP))]
    parts = [{name.split(".")[0] for name in changed(*steps[step : step + 2])} for step in range(3)]
    assert parts == [{"head"}, {"head", "encoder"}, {"encoder"}]
    tune(THAW, STOP, out="resumed")
    assert_same_weights(tune(THAW, out="resumed").model, run.model)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("layers=4", "the encoder has 3 layers"),
        ("modules=[joint]", "matches nothing"),
        ("modules=[encoder, head]", "no weight to train"),
        ("modules=[encoder, {name: head, first_step: 2}]", "no weight to train in step 2"),
        ("modules=[{name: head, first_step: 3, last_step: 2}]", "cannot be before the first"),
    ],
)
def test_freezing_that_cannot_work_is_refused(setting, message, tune):
    with pytest.raises(halfstep.UserError, match=message):
        tune(f"freeze.{setting}")


@pytest.mark.slow
def test_activation_checkpointing_keeps_less_and_changes_nothing(tune, monkeypatch):
    loss, kept = AsrTask.loss, []

    def counting(*arguments):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: sizes.append(x.nbytes) or x, lambda x: x):
            result = loss(*arguments)
        kept.append(len(sizes))
        return result

    monkeypatch.setattr(AsrTask, "loss", counting)
    assert_same_weights(tune(out="plain").model, tune("trainer.recompute={}").model)
    assert kept[-1] < kept[0] / 4


@pytest.mark.slow
def test_the_moving_average_follows_its_formula_is_validated_and_resumes_exactly(tune, base, tones):
    ema, name = "trainer.ema={decay: 0.75, every: 2}", "encoder.layers.1.conv.out.weight"
    first, _, third = (weights_of(step)[name] for step in checkpoints(tune(*EACH_STEP, out="plain")))
    expected = 0.75 * (0.75 * weights_of(base)[name] + 0.25 * first) + 0.25 * third
    run = tune(ema, *EACH_STEP)
    assert relative_error(weights_of(run.model)[name], expected) < 1e-6
    assert_same_weights(run.model, checkpoints(run)[-1])
    still = tune(
        "optimizer.lr=0", "freeze.batch_norm=true", "trainer.val_at_start=true", max_steps=1, out="still"
    )
    kept = tune("trainer.ema.decay=1", "freeze.batch_norm=true", out="kept")
    assert kept.metrics["val_loss"] == metric_rows(still.folder, "val_loss")[0]["val_loss"]
    tune(ema, STOP, out="resumed")
    assert_same_weights(tune(ema, out="resumed").model, run.model)


@pytest.mark.slow
def test_a_run_warns_of_the_validation_set_that_it_forgets(train, trained, tones, tmp_path, said):
    for name in ("train", "val"):
        text = (tones / f"{name}.json").read_text().replace('": "' + name, f'": "{tones}/{name}')
        lines = [line.rpartition('"text": ') for line in text.splitlines()]
        shifted = (
            head + key + rest[:9].translate(str.maketrans("abc", "bca")) + rest[9:]
            for head, key, rest in lines
        )
        (tmp_path / f"new_{name}.json").write_text("\n".join(shifted))
    sets = {"train": tmp_path / "new_train.json", "val": [tmp_path / "new_val.json", tones / "val.json"]}
    run = train(init=trained.model, **sets, max_steps=20, val_every=10)
    rows = metric_rows(run.folder, "val_val_wer")
    assert [row["step"] for row in rows] == [0, 10, 20] and rows[0]["val_val_wer"] == trained.metrics[
        "val_wer"
    ]
    assert said.text.count("val_val_wer has risen from") == 1 and "val_new_val_wer has risen" not in said.text
    assert f"val_val_wer {rows[0]['val_val_wer']:.1%} -> {rows[-1]['val_val_wer']:.1%}" in said.text


def test_nemos_keys_and_our_own_in_its_config(tmp_path):
    (tmp_path / "nemo.yaml").write_text("model: {train_ds: {batch_size: 4}, optim: {name: adamw}}")
    overrides = [
        "model.freeze_updates={enabled: true, modules: {encoder: 200, decoder: [50, -1], joint: -1}}",
        "exp_manager.ema={enable: true, every_n_steps: 2, cpu_offload: true}",
        *("lora.alpha=4", "trainer.recompute={}", "trainer.val_at_start=true", "freeze.layers=2"),
    ]
    config = load_config(tmp_path / "nemo.yaml", overrides, {"init": "a.nemo", "lora.rank": 2}).config
    spans = [tuple(dict(module).values()) for module in config.freeze.modules]
    assert spans == [("encoder", 1, 200), ("decoder", 50, None), ("joint", 1, None)]
    assert dict(config.trainer.ema) == {"decay": 0.999, "every": 2} and config.lora.scale == 2
    assert config.trainer.recompute and config.trainer.val_at_start and config.freeze.layers == 2


@pytest.mark.slow
def test_two_devices_make_the_same_run_as_one(request_for, base):
    settings, flags = (THAW, "trainer.ema.decay=0.5"), dict(init=base, accumulate=3, precision="fp64")
    recompute = "trainer.recompute={}"
    (one,) = train_each([request_for("one", *settings, **flags)], 1)
    two, synced, both = train_each(
        [
            request_for("two", *settings, recompute, **flags),
            request_for("synced", **flags, sync_batchnorm=True),
            request_for("both", recompute, **flags, sync_batchnorm=True),
        ],
        2,
    )
    expected = weights_of(one.model)
    assert all(relative_error(each, expected[name]) < 1e-7 for name, each in weights_of(two.model).items())
    assert_same_weights(synced.model, both.model)
