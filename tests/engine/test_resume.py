import os
import signal

import pytest
from helpers import assert_same_weights, metric_rows

import halfstep
from halfstep.engine import trainer
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.trainer import Trainer
from halfstep.errors import Stopped

EVERY_3 = "trainer.val_every_steps=3"


class Crash(Exception):
    pass


def crash():
    raise Crash


@pytest.fixture
def interrupted(train, monkeypatch):
    """Trains until something happens during the given step."""

    def run(step, event, *overrides):
        steps, original = iter(range(1, 1000)), Trainer.step
        with monkeypatch.context() as patch, pytest.raises((Crash, Stopped)) as stop:
            patch.setattr(Trainer, "step", lambda *args: (next(steps) == step and event()) or original(*args))
            train(*overrides)
        return stop.value

    return run


def learning(run):
    return [
        [row.get(key) for key in ("step", "loss", "lr", "val_loss")]
        for row in metric_rows(run.folder, "step")
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    "optimizer",
    ["{name: adamw}", "{name: novograd}", "{name: muon}", "{name: sgd, momentum: 0.9, lr: 0.001}"],
)
@pytest.mark.parametrize("step", [2, 6, 8])
def test_a_crashed_run_resumes_as_if_unbroken(train, interrupted, optimizer, step):
    settings = (EVERY_3, f"optimizer={optimizer}")
    unbroken = train(*settings, out="unbroken")
    interrupted(step, crash, *settings)
    resumed = train(*settings)
    assert_same_weights(resumed.model, unbroken.model)
    assert learning(resumed) == learning(unbroken)


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_and_stops(train, interrupted, said, tmp_path, number):
    stop = interrupted(5, lambda: os.kill(os.getpid(), number))
    assert stop.signal == number and "after step 5" in str(stop)
    assert halfstep.load(tmp_path / "run") and "checkpoint of step 5 is used" in said.text
    assert_same_weights(train().model, train(out="unbroken").model)
    assert "resuming after step 5" in said.text


@pytest.mark.slow
@pytest.mark.parametrize("file", ["model.safetensors", "optimizer.safetensors", "progress.json"])
def test_a_damaged_newest_checkpoint_is_skipped(train, interrupted, said, tmp_path, file):
    interrupted(8, crash, EVERY_3)
    path = tmp_path / "run/checkpoints/step-00000006" / file
    path.write_bytes(path.read_bytes()[:-9] + b"\x01" * 9)
    (tmp_path / "run/checkpoints/.step-00000006.draft/remains").mkdir(parents=True)
    assert_same_weights(train(EVERY_3).model, train(EVERY_3, out="unbroken").model)
    assert "is damaged" in said.text and "resuming after step 3" in said.text


@pytest.mark.slow
def test_a_full_disk_loses_nothing_earlier(train, interrupted, monkeypatch):
    def fail(path, tensors):
        path.write_bytes(b"part")
        raise OSError(28, "No space left on device")

    interrupted(5, crash, EVERY_3)
    with monkeypatch.context() as patch, pytest.raises(halfstep.TrainingError, match="No space left"):
        patch.setattr(trainer, "write_tensors", fail)
        train(EVERY_3)
    assert_same_weights(train(EVERY_3).model, train(EVERY_3, out="unbroken").model)


@pytest.mark.slow
def test_a_finished_run_is_left_alone_but_can_be_extended(train, said):
    def files(run):
        return {
            path: path.stat().st_mtime_ns
            for path in run.folder.rglob("*")
            if path.name != ".lock" and path.is_file()
        }

    before = files(first := train())
    assert train() == first and files(first) == before and "nothing is left" in said.text
    assert [row["step"] for row in metric_rows(train(max_steps=11).folder)] == list(range(1, 12))
    assert "was to last 8 steps and now lasts 11" in said.text


@pytest.mark.slow
def test_changes_are_reported_or_refused(train, tones, said):
    train()
    with pytest.raises(halfstep.UserError, match=r"(?s)another model.*blocks\.0\.channels: 32 -> 16"):
        train("model.encoder.blocks.0.channels=16")
    train(train=tones / "val.json", batch_size=2, max_steps=9)
    assert "batch_size: 4 -> 2" in said.text and "training data has changed" in said.text


def test_numbered_folders_and_resuming_the_newest(tones, tmp_path):
    def run(*overrides):
        settings = [f"output.parent={tmp_path}", "name=tiny", *overrides]
        return halfstep.train(tones / "tiny.yaml", settings, train=tones / "train.json", max_steps=1).folder

    assert [run(), run(), run("output.resume=true")] == [tmp_path / "tiny" / name for name in "122"]


def test_folders_that_are_not_ours_to_write(train, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/config.yaml").write_text("mine")
    with pytest.raises(halfstep.UserError, match="would be overwritten"):
        train(out="other")
    with pytest.raises(halfstep.UserError, match="not a writable folder"):
        train(out="other/config.yaml/run")
    with RunFolder(tmp_path / "run").claimed(), pytest.raises(halfstep.UserError, match="another run"):
        train()


def test_a_finished_run_without_intact_checkpoints_is_not_overwritten(train):
    run = train()
    for path in run.folder.rglob("optimizer.safetensors"):
        path.unlink()
    for out in ("run", "run/model"):
        with pytest.raises(halfstep.UserError, match="would be overwritten"):
            train(out=out, max_steps=1)


@pytest.mark.slow
def test_an_extension_that_was_stopped_leaves_the_finished_model(train, interrupted, said):
    weights = (train().model / "model.safetensors").read_bytes()
    interrupted(4, lambda: os.kill(os.getpid(), signal.SIGINT), "trainer.max_steps=50")
    run = train()
    assert run.steps == 8 and (run.model / "model.safetensors").read_bytes() == weights
    assert halfstep.load(run.folder) and "step-00000012" in said.text
    with pytest.raises(halfstep.UserError, match="already made 12 steps"):
        train(max_steps=10)


def test_scores_on_other_validation_data_do_not_compete(train, tones):
    train("output={monitor: val_loss, mode: max}", max_steps=1)
    run = train("output={monitor: val_loss, mode: max}", val=tones / "train.json", max_steps=5)
    assert (run.folder / "checkpoints/best").resolve().name == "step-00000005"


@pytest.mark.parametrize("other", ["data.val.batch_size=3", "trainer.sync_batchnorm=true"])
def test_a_setting_that_only_mentions_batches_does_not_give_up_the_global_batch(train, other, said):
    began = train("trainer.devices=2", max_steps=1)
    assert train("trainer.devices=1", other, max_steps=2).global_batch == began.global_batch == 8
    assert "keeps the global batch" in said.text
