"""Data that disappears or changes during a run."""

import json
import shutil
from functools import partial

import pytest
from helpers import assert_same_weights, metric_rows
from jobs import train_through_outage

import halfstep
from halfstep.engine.checkpoints import Checkpoints
from halfstep.engine.distributed.processes import run_in_processes
from halfstep.engine.trainer import Trainer

GPT = """
task: language
model: {layers: 1, width: 8, heads: 2, feed_forward: 8, context: 8}
data: {train: {batch_size: 2}}
trainer: {max_steps: 12}
"""


@pytest.fixture
def copy(tones, tmp_path):
    return shutil.copytree(tones, tmp_path / "copy")


@pytest.fixture
def during(monkeypatch):
    """Makes something happen during the given step, counted over all runs of a test."""

    def schedule(events):
        steps, step = iter(range(1, 1000)), Trainer.step

        def eventful(*args):
            events.get(next(steps), lambda: None)()
            return step(*args)

        monkeypatch.setattr(Trainer, "step", eventful)

    return schedule


def remove(folder, split, numbers):
    for number in numbers:
        (folder / f"{split}{number}.wav").unlink()


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("gone", [5, 20, 22])
def test_a_run_whose_clips_vanish_stops_and_resumes_as_if_unbroken(train, tones, copy, during, gone, workers):
    run = partial(train, train=copy / "train.json", max_steps=12, workers=workers)
    during({3: partial(remove, copy, "train", range(gone))})
    with pytest.raises(halfstep.TrainingError, match=rf"(?s){gone} of the next 22 .*stopped and saved"):
        run()
    shutil.copytree(tones, copy, dirs_exist_ok=True)
    resumed = run()
    assert resumed.left_out == 0
    assert_same_weights(resumed.model, run(out="unbroken").model)


@pytest.mark.slow
def test_a_few_vanished_clips_are_counted(command, tones, copy, tmp_path, during):
    during({6: partial(remove, copy, "train", [1, 2])})  # the last step of the first epoch
    data = ("--train", copy / "train.json", "--out", tmp_path / "run", "--workers", "0")
    for _ in range(2):  # the second command finds the run finished
        status, output, _ = command("train", copy / "tiny.yaml", *data, "--max-steps", "18", "--json")
        assert status == 0 and json.loads(output)["left_out"] == 4
        shutil.copytree(tones, copy, dirs_exist_ok=True)


@pytest.mark.slow
def test_clips_that_one_process_loses_stop_all_at_the_same_step(copy, tmp_path, forked_workers):
    flags = dict(train=copy / "train.json", max_steps=6, accumulate=2, workers=0)
    requests = [(copy / "tiny.yaml", [], flags | {"out": tmp_path / out}) for out in ("run", "unbroken")]
    message, resumed, unbroken = run_in_processes(partial(train_through_outage, *requests), 2)
    assert "stopped and saved after step 2" in message
    assert_same_weights(resumed.model, unbroken.model)


@pytest.mark.slow
@pytest.mark.parametrize("change", ["truncated", "overwritten", "replaced"])
def test_a_token_store_that_changes_never_changes_the_run(command, tmp_path, during, change):
    (tmp_path / "gpt.yaml").write_text(GPT)
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 2000)
    command("prepare", "tokens", tmp_path / "text.txt", tmp_path / "store", "--tokenizer", "characters")
    path = tmp_path / "store/tokens.bin"
    content, run = path.read_bytes(), partial(halfstep.train, tmp_path / "gpt.yaml", train=path.parent)

    def damage():
        if change == "replaced":
            path.unlink()
        path.write_bytes(b"" if change == "truncated" else bytes(len(content)))

    unbroken = run(out=tmp_path / "unbroken")
    during({3: damage})
    if change != "replaced":  # the run keeps reading the file that it opened
        with pytest.raises(halfstep.TrainingError, match=r"(?s)tokens.bin was changed.*stopped and saved"):
            run(out=tmp_path / "run")
        path.write_bytes(content)
    assert_same_weights(run(out=tmp_path / "run").model, unbroken.model)


@pytest.mark.parametrize("gone", [1, 6, 7])
def test_an_incomplete_validation_is_not_the_best_and_does_not_stop_the_run(train, copy, during, said, gone):
    during({2: partial(remove, copy, "val", range(gone))})
    settings = ("output.model=best", "trainer.early_stop={patience: 1, good_enough: 0.01}")
    run = train(*settings, val=copy / "val.json", val_every=1, max_steps=4)
    assert run.steps == 4 and run.metrics == {"val_left_out": gone}
    assert [row["step"] for row in metric_rows(run.folder, "val_wer")] == [1]
    assert_same_weights(run.model, run.folder / "checkpoints/step-00000001")
    assert f"left out {gone} of its 7 examples" in said.text


def test_only_validations_on_the_same_examples_are_ranked(train, tones, copy, during, monkeypatch):
    """One bad file in a large set must not switch the ranking off."""
    monkeypatch.setattr("halfstep.engine.loop._MAX_UNSCORED_SHARE", 0.5)
    restore = partial(shutil.copytree, tones, copy, dirs_exist_ok=True)
    during({1: partial(remove, copy, "val", [0]), 3: partial(remove, copy, "val", [1]), 4: restore})
    run = train("output.keep_best=-1", val=copy / "val.json", val_every=1, max_steps=4)
    assert [row.get("val_left_out") for row in metric_rows(run.folder, "val_wer")] == [1, 1, 2, None]
    checkpoints = Checkpoints(run.folder / "checkpoints")
    assert sorted(checkpoints.progress(3).best_steps) == [1, 2] and checkpoints.progress(4).best_steps == [4]


def test_a_test_set_that_cannot_be_read_has_no_score(train, copy, during):
    during({1: partial(remove, copy, "val", range(7))})
    run = train(f"data.test.manifests=[{copy / 'val.json'}]", val=None, max_steps=1)
    assert run.metrics == {"test_left_out": 7}
