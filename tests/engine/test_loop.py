import json
import math
import shutil

import pytest
import torch
from helpers import assert_same_weights, metric_rows, relative_error, weights_of

import halfstep
from halfstep.tasks.asr.task import AsrTask

PLAIN_SGD = ("optimizer.name=sgd", "optimizer.lr=1.0", "schedule={name: constant, warmup_steps: 0}")


def test_it_learns_and_validation_equals_evaluation(trained, tones):
    scores = halfstep.load(trained.folder, device="cpu").evaluate(tones / "val.json", batch_size=3)
    assert scores["cer"] < 0.05
    assert (scores["wer"], scores["cer"]) == (trained.metrics["val_wer"], trained.metrics["val_cer"])


def test_the_run_folder(trained, tones):
    rows = metric_rows(trained.folder)
    assert [row["step"] for row in rows] == list(range(1, 151))
    for key in ("loss", "lr", "grad_norm", "step_seconds", "tflops", "audio_seconds_per_second"):
        assert all(0 < row[key] < math.inf for row in rows)
    assert [row["step"] for row in metric_rows(trained.folder, "val_wer")] == [50, 100, 150]
    assert b"val_wer" in next(trained.folder.glob("events.out.tfevents.*")).read_bytes()
    assert_same_weights(trained.model, trained.folder / "checkpoints/last")
    assert halfstep.check(trained.folder / "config.yaml").steps == 150


@pytest.mark.slow
def test_the_seed_decides_the_run_and_the_workers_do_not(train):
    first = train("data.workers=0", out="first")
    assert_same_weights(first.model, train("data.workers=2", out="second").model)
    assert not torch.equal(
        weights_of(first.model)["head.weight"], weights_of(train(seed=1).model)["head.weight"]
    )


def test_training_leaves_the_callers_random_state_alone(train):
    before = torch.get_rng_state()
    train(max_steps=1)
    assert torch.equal(before, torch.get_rng_state())


@pytest.mark.slow
@pytest.mark.parametrize("loss_per", ["utterance", "token", "utterance_token"])
def test_accumulating_equals_one_large_batch(train, loss_per):
    """Batch norm and dropout are off, as they depend on the micro-batch. The last micro-batch is short."""
    settings = (
        *PLAIN_SGD,
        "model.encoder.norm=layer",
        "model.encoder.blocks.1.dropout=0",
        "model.features.dither=0",
    )
    settings += ("~augment", f"model.loss_per={loss_per}")
    whole = train(*settings, batch_size=22, max_steps=1, precision="fp64", out="whole")
    parts = train(*settings, batch_size=5, accumulate=5, max_steps=1, precision="fp64")
    assert metric_rows(parts.folder)[0]["loss"] == pytest.approx(
        metric_rows(whole.folder)[0]["loss"], rel=1e-12
    )
    expected = weights_of(whole.model)
    assert (
        max(relative_error(weight, expected[name]) for name, weight in weights_of(parts.model).items())
        < 1e-10
    )


@pytest.mark.slow
def test_the_configs_devices_count_towards_the_global_batch(train):
    by_devices, by_accumulation = train("trainer.devices=2", out="devices"), train(accumulate=2)
    assert by_devices.global_batch == by_accumulation.global_batch == 8
    assert_same_weights(by_devices.model, by_accumulation.model)


@pytest.mark.slow
def test_clipping_bounds_the_update(train):
    start = weights_of(train("optimizer.lr=0", max_steps=1, out="start").model)

    def update(*settings, out):
        end = weights_of(train(*PLAIN_SGD, *settings, max_steps=1, out=out).model)
        return torch.cat([(end[name] - start[name]).flatten() for name in start])

    assert update("trainer.clip_norm=0.5", out="norm").norm().item() == pytest.approx(0.5, rel=1e-3)
    assert update("trainer.clip_value=0.01", out="value").abs().max().item() == pytest.approx(0.01, rel=1e-3)


@pytest.mark.parametrize(
    ("setting", "steps"),
    [
        ("val_every_epochs=0.5", [3, 6, 9, 12, 14]),
        ("val_every_epochs=2", [12, 14]),
        ("val_every_steps=5", [5, 10, 14]),
    ],
)
def test_when_it_validates(train, setting, steps):
    run = train(f"trainer.{setting}", max_steps=14)
    assert [row["step"] for row in metric_rows(run.folder, "val_loss")] == steps


@pytest.mark.slow
def test_the_best_checkpoint_is_kept_and_can_be_the_model(train):
    run = train(
        "output={monitor: val_loss, mode: max, model: best}", "trainer.val_every_steps=2", max_steps=20
    )
    worst = max(metric_rows(run.folder, "val_loss"), key=lambda row: row["val_loss"])["step"]
    assert worst < 18
    kept = sorted(path.name for path in (run.folder / "checkpoints").glob("step-*"))
    assert kept == [f"step-{step:08d}" for step in (worst, 18, 20)]
    assert_same_weights(run.model, run.folder / "checkpoints/best")
    assert_same_weights(run.model, run.folder / "checkpoints" / kept[0])


def test_test_data_limits_and_holding_out(train, tones, said):
    settings = (
        f"data.test.manifests=[{tones / 'val.json'}]",
        "data.hold_out=0.2",
        "data.train.limit_batches=2",
    )
    run = train(*settings, "trainer.max_steps=null", "trainer.max_epochs=3", val=None)
    assert run.steps == 6 and "holding out 4" in said.text and "val_wer" in run.metrics
    assert (
        run.metrics["test_cer"] == halfstep.load(run.model, device="cpu").evaluate(tones / "val.json")["cer"]
    )


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_gpu_config_runs_on_the_cpu_with_a_note(train, said):
    assert train("trainer.device=cuda", max_steps=1).steps == 1 and "Running on the CPU" in said.text


@pytest.mark.slow
def test_a_file_that_goes_bad_during_the_run_is_named_and_left_out(train, tones, tmp_path, monkeypatch, said):
    copy, loss = shutil.copytree(tones, tmp_path / "copy"), AsrTask.loss
    monkeypatch.setattr(
        AsrTask, "loss", lambda *args: (copy / "train3.wav").unlink(missing_ok=True) or loss(*args)
    )
    assert train(train=copy / "train.json", max_steps=12).steps == 12
    assert "line 4" in said.text and said.text.count("left out of its batch") == 1
    assert "line 4" in (tmp_path / "run/left_out.txt").read_text()
    assert metric_rows(tmp_path / "run")[-1]["left_out"] >= 1


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (["schedule.warmup_steps=1000"], "peak is never reached"),
        (
            ["schedule={name: noam, model_width: 256, warmup_steps: 4}", "optimizer.lr=0.001"],
            "a factor, not the rate",
        ),
        (["optimizer.lr=2.0"], "far too high for Adam"),
    ],
)
def test_a_hopeless_schedule_is_warned_of_before_training(tones, said, settings, expected):
    assert not halfstep.check(tones / "tiny.yaml", train=tones / "train.json").problems
    assert "8 steps" in said.text and "peak learning rate 0.01" in said.text and "warning" not in said.text
    halfstep.check(tones / "tiny.yaml", settings, train=tones / "train.json")
    assert expected in said.text


@pytest.mark.slow
def test_output_that_stays_blank_is_logged_and_warned_of_once(train, tones, tmp_path, said):
    silent = [{**json.loads(line), "text": ""} for line in (tones / "train.json").read_text().splitlines()]
    silent[0]["text"] = "abc"
    lines = (json.dumps({**row, "audio_filepath": str(tones / row["audio_filepath"])}) for row in silent)
    (tmp_path / "silent.json").write_text("\n".join(lines))
    run = train("trainer.val_every_steps=5", train=tmp_path / "silent.json", max_steps=50)
    assert run.metrics["val_empty_share"] == 1 and said.text.count("likely causes") == 1
