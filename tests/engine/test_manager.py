"""Time limits, early stopping, resuming from a named checkpoint, and averaging."""

import pytest
import torch
from helpers import assert_same_weights, metric_rows, weights_of

import halfstep
from halfstep.config.training import TrainerConfig
from halfstep.engine.setup.resume import find_resume_state
from halfstep.formats.configs import load_config
from halfstep.tasks.asr.task import AsrTask


@pytest.fixture
def scripted(monkeypatch):
    """Makes the validations give these WERs in turn."""

    def script(*wers):
        values, summarize = iter(wers), AsrTask.summarize
        monkeypatch.setattr(AsrTask, "summarize", lambda *args: summarize(*args) | {"wer": next(values)})

    return script


@pytest.mark.parametrize(
    ("written", "seconds"),
    [("01:02:03:04", 93784), ("03:50:00", 13800), (90, 90), ({"days": 1, "minutes": 2}, 86520)],
)
def test_times_are_read_as_lightning_writes_them(written, seconds):
    assert TrainerConfig(max_time=written).max_time == seconds


def test_a_time_that_is_none_names_its_key(train):
    with pytest.raises(halfstep.UserError, match=r"(?s)trainer.max_time.*DD:HH:MM:SS"):
        train("trainer.max_time=4h")


@pytest.mark.slow
def test_each_start_with_a_time_limit_goes_a_little_further(train, tones):
    runs = [train("trainer.max_time=0.001", max_steps=3) for _ in range(3)]
    assert [(run.steps, run.finished) for run in runs] == [(1, False), (2, False), (3, True)]
    assert_same_weights(runs[-1].model, train(out="unbroken", max_steps=3).model)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "last"),
    [
        ("patience: 2", 7),
        ("patience: 2, min_gain: 0.05", 4),
        ("patience: 1", 3),
        ("patience: 1, min_steps: 6", 6),
        ("good_enough: 0.5", 5),
        ("hopeless: 0.65", 1),
        ("patience: 2, monitor: val_wer, mode: max", 3),
    ],
)
def test_early_stopping(train, scripted, said, settings, last):
    scripted(0.7, 0.6, 0.62, 0.58, 0.4, 0.4, 0.45, 0.1)
    assert train(f"trainer.early_stop={{{settings}}}", val_every=1).steps == last
    assert f"stopping early after step {last}" in said.text


@pytest.mark.slow
def test_early_stopping_counts_across_a_restart_and_is_final(train, scripted, said):
    scripted(0.5, 0.6, 0.6, 0.1)
    stop = "trainer.early_stop.patience=2"
    assert [train(stop, "trainer.max_time=0.001", val_every=1).finished for _ in range(3)] == [
        False,
        False,
        True,
    ]
    assert train(stop, val_every=1).steps == 3
    assert "Nothing is left to do" in said.text
    assert train("trainer.early_stop.patience=3", val_every=1, max_steps=4).steps == 4


@pytest.mark.slow
def test_a_run_resumes_from_a_checkpoint_elsewhere(train, scripted):
    first = train("output.keep_best=-1", val_every=2)
    middle = f"output.resume_from={first.folder}/checkpoints/step-00000004"
    assert train(middle, "trainer.max_time=0.001", out="other", val_every=2).steps == 5
    second = train(middle, out="other", val_every=2)  # from its own step 5 now
    assert_same_weights(second.model, first.model)
    assert [row["step"] for row in metric_rows(second.folder)] == [5, 6, 7, 8]
    with pytest.raises(halfstep.UserError, match="would overwrite"):
        train(middle)
    with pytest.raises(halfstep.UserError, match="holds no checkpoint"):
        train(f"output.resume_from={first.model}", out="third")


def test_a_numbered_run_that_must_resume_needs_a_checkpoint(tones, tmp_path):
    def train(*overrides):
        settings = [f"output.parent={tmp_path}", "output.resume=true", *overrides]
        return halfstep.train(tones / "tiny.yaml", settings, train=tones / "train.json", max_steps=2)

    with pytest.raises(halfstep.UserError, match="holds no checkpoint to resume"):
        train("output.must_resume=true")
    assert train("trainer.max_time=0.001").folder == train("output.must_resume=true").folder


@pytest.mark.slow
def test_the_average_is_the_mean_of_the_best_checkpoints(train, scripted, tmp_path):
    scripted(0.9, 0.2, 0.3, 0.8, 0.1, 0.7, 0.7, 0.7, 0.05)
    run = train("output={keep_best: 3, model: average}", val_every=1)
    best = [weights_of(run.folder / f"checkpoints/step-0000000{step}") for step in (2, 3, 5)]
    for name, tensor in weights_of(run.model).items():
        torch.testing.assert_close(tensor, sum(each[name] for each in best) / 3)
    assert metric_rows(run.folder, "average_wer")[0]["average_wer"] == 0.05
    assert_same_weights(halfstep.average(run.folder, tmp_path / "mean"), run.model)
    assert halfstep.load(tmp_path / "mean").vocabulary.symbols == halfstep.load(run.model).vocabulary.symbols


def test_averaging_refuses_other_models_and_overwrites_nothing(train, trained, tmp_path):
    other = train("model.features.mels=16", max_steps=1)
    with pytest.raises(halfstep.UserError, match="differ in architecture"):
        halfstep.average([trained.model, other.model], tmp_path / "mean")
    with pytest.raises(halfstep.UserError, match="exists"):
        halfstep.average([trained.model, trained.model], other.model)


@pytest.mark.slow
def test_a_damaged_best_checkpoint_does_not_become_the_model(train, scripted, said):
    scripted(0.2, 0.1, 0.9)
    settings = ("output={keep_best: 2, model: best}", "trainer.max_time=0.001")
    checkpoints = [train(*settings, val_every=1, max_steps=3) for _ in range(2)][-1].folder / "checkpoints"
    scripted(0.9)
    run = train(*settings, val_every=1, max_steps=3)
    (checkpoints / "step-00000002/model.safetensors").write_bytes(b"")
    (checkpoints / ".finished").unlink()
    assert_same_weights(train(*settings, val_every=1, max_steps=3).model, checkpoints / "step-00000001")
    assert "step-00000002 is damaged" in said.text and run.steps == 3


def test_nemo_experiment_manager_keys(shared):
    overrides = [
        *("+exp_manager.exp_dir=logs", "+exp_manager.resume_if_exists=true"),
        "+exp_manager.resume_ignore_no_checkpoint=false",
        "+exp_manager.resume_from_checkpoint=a.ckpt",
        "+exp_manager.create_early_stopping_callback=true",
        "+exp_manager.early_stopping_callback_params={patience: 3, min_delta: 0.01, stopping_threshold: 2}",
        *("exp_manager.create_wandb_logger=true", "exp_manager.wandb_logger_kwargs.project=speech"),
        *("+exp_manager.checkpoint_callback_params.save_top_k=4", "+trainer.max_time=00:03:50:00"),
        *("+trainer.min_epochs=2", "model.validation_ds.manifest_filepath=[dev-clean.json,dev-other.json]"),
        "+model.validation_ds.val_dl_idx=1",
    ]
    config = load_config(shared / "nemo/configs/nvidia/quartznet_15x5.yaml", overrides).config
    output, stop = config.output, config.trainer.early_stop
    assert (output.parent, output.resume, output.must_resume, output.resume_from) == (
        "logs",
        True,
        True,
        "a.ckpt",
    )
    assert (output.keep_best, output.monitor, output.wandb.project) == (4, "val_dev_other_wer", "speech")
    assert (stop.monitor, stop.patience, stop.min_gain) == ("val_dev_other_loss", 3, 0.01)
    assert (stop.good_enough, stop.min_epochs, config.trainer.max_time) == (2, 2, 13800)


@pytest.mark.slow
def test_the_command_line_of_nemo_1_keeps_its_global_batch(shared, said):
    overrides = [
        'hydra.run.dir="."',
        "trainer.gpus=4",
        "+trainer.max_steps=200000",
        "trainer.log_every_n_steps=100",
        "model.train_ds.batch_size=32",
        "+trainer.precision=16",
        "+trainer.amp_level=O1",
        "trainer.accumulate_grad_batches=2",
        "trainer.val_check_interval=2000",
        "+model.validation_ds.num_workers=1",
        "+model.train_ds.num_workers=8",
        "+model.train_ds.pin_memory=True",
        "model.optim.lr=0.01",
    ]
    config = shared / "nemo/configs/nvidia/quartznet_15x5.yaml"
    found = halfstep.check(config, overrides, train=shared / "data/an4/train.json")
    assert (found.problems, found.global_batch, found.steps) == ([], 256, 5 * 4)
    assert "trainer.max_epochs ends the run after 20 steps, before trainer.max_steps" in said.text
    assert load_config(config, overrides).config.trainer.val_every_steps == 1000
    assert "validation comes after every 1,000 steps" in said.text and "multiplies" not in said.text


def test_accumulation_that_would_change_the_global_batch_draws_a_warning(tones, said):
    halfstep.check(tones / "tiny.yaml", ["trainer.devices=8"], devices=2, accumulate=4)
    assert "an accumulation of 4 multiplies the global batch" in said.text and "the same" not in said.text
    assert halfstep.check("librispeech-quartznet", batch_size=16, accumulate=2).global_batch == 32
    assert "--accumulate replaces the config's data.train.global_batch=256" in said.text


@pytest.mark.slow
@pytest.mark.parametrize("layout", [["trainer.devices=2"], ["trainer.devices=2", "trainer.accumulate=2"]])
def test_a_run_that_resumes_with_fewer_devices_in_its_config_keeps_its_global_batch(train, said, layout):
    train("trainer.devices=4", "trainer.max_time=0.001", max_steps=3)
    assert_same_weights(
        train(*layout, max_steps=3).model, train("trainer.devices=4", max_steps=3, out="b").model
    )
    assert "differ" not in said.text


def test_a_changed_global_batch_is_reported(train, said):
    train(max_steps=1)
    train(max_steps=2, accumulate=3)
    assert "the global batch was 4 and is now 12" in said.text


def test_nemo_versions_have_their_own_folders_and_their_last_checkpoint_is_found(shared, tmp_path):
    overrides = [f"exp_manager.exp_dir={tmp_path}", "exp_manager.name=x", "+exp_manager.version=lr01"]
    path = shared / "nemo/configs/nvidia/quartznet_15x5.yaml"
    config = load_config(path, [*overrides, "+exp_manager.resume_if_exists=true"]).config
    (folder := tmp_path / "x/lr01/checkpoints").mkdir(parents=True)
    for name in ("x--epoch=8-last.ckpt", "x--epoch=9-last.ckpt", "x--epoch=9-last-unfinished"):
        (folder / name).touch()
    origin = find_resume_state(config, None)
    assert origin.foreign_checkpoint == folder / "x--epoch=8-last.ckpt"
    assert origin.folder.path == tmp_path / "x/lr01/1"


def test_the_epochs_of_tarred_lhotse_data_have_the_length_that_the_config_gives(shared):
    overrides = ["+model.train_ds.use_lhotse=true", "model.train_ds.tarred_audio_filepaths=audio_0.tar"]
    overrides += [
        "model.train_ds.is_tarred=true",
        "+trainer.limit_train_batches=1000",
        "trainer.max_epochs=5",
    ]
    config = load_config(shared / "nemo/configs/nvidia/quartznet_15x5.yaml", overrides).config
    assert (config.trainer.max_steps, config.trainer.max_epochs) == (5000, None)
    assert (config.trainer.val_every_steps, config.data.train.limit_batches) == (1000, None)
