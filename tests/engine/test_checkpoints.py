"""Damaged checkpoints are never used, and never stand in the way of an intact one."""

import json
import shutil
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import assert_same_weights, weights_of

import halfstep
from halfstep.engine import checkpoints
from halfstep.engine.checkpoints import Checkpoints, Progress

RELEASED = Path(__file__).parents[1] / "released/531cf7f"


def flip(path, index, bit=0):
    content = bytearray(path.read_bytes())
    content[index] ^= 1 << bit
    path.write_bytes(content)


@pytest.mark.slow
def test_any_flipped_bit_in_the_progress_file_falls_back_to_the_older_checkpoint(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "warn", lambda text: None)
    saved = Checkpoints(tmp_path)
    for step in (2, 4):
        progress = Progress(step, loss_scale=(8.0, 3), validations={2: {"wer": 0.5}}, settings={"seed": 1})
        saved.save(progress, lambda folder: (folder / "weights").write_text("abc"))
    assert saved.newest() == progress
    path = saved.path(4) / "progress.json"
    for index in range(path.stat().st_size):
        for bit in range(8):
            flip(path, index, bit)
            assert saved.newest().step == 2, (index, bit)
            flip(path, index, bit)


@pytest.mark.parametrize("before", [b'"format_version": ', b'"step": ', b'"checks', b'"skipped_'])
@pytest.mark.parametrize("bit", [0, 2])
def test_a_flipped_bit_in_a_released_checkpoint_is_not_taken_for_a_later_format(tmp_path, said, before, bit):
    saved = Checkpoints(shutil.copytree(RELEASED / "conformer/run/checkpoints", tmp_path / "checkpoints"))
    path = saved.path(4) / "progress.json"
    flip(path, path.read_bytes().index(before) + len(before), bit)
    assert saved.newest() is None and "is damaged" in said.text


def test_a_later_format_is_refused_and_not_skipped(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(checkpoints, "FORMAT_VERSION", 99)
        Checkpoints(tmp_path).save(Progress(1), lambda folder: None)
    with pytest.raises(halfstep.UserError, match="Upgrade halfstep"):
        Checkpoints(tmp_path).newest()


@pytest.fixture
def checkpoint(tmp_path):
    return shutil.copytree(RELEASED / "conformer/run/checkpoints/step-00000004", tmp_path / "step")


@pytest.mark.parametrize("file", ["model.safetensors", "tokenizer.model"])
def test_every_reader_of_a_checkpoint_verifies_it(checkpoint, file, tones, tmp_path, command):
    flip(checkpoint / file, -3)
    for arguments in [
        ("evaluate", checkpoint, tones / "val.json"),
        ("transcribe", checkpoint / "model.safetensors", tones / "val0.wav"),
        ("export", checkpoint, tmp_path / "out.nemo"),
        ("average", checkpoint, checkpoint, tmp_path / "out"),
        (
            "train",
            tones / "tiny.yaml",
            "--train",
            tones / "val.json",
            "--init",
            checkpoint,
            "--out",
            tmp_path / "out",
        ),
    ]:
        status, _, errors = command(*arguments)
        assert status == 2 and f"is damaged ({file} has changed)" in errors, arguments
    with pytest.raises(halfstep.UserError, match="is damaged"):
        halfstep.load(checkpoint)
    assert not list(tmp_path.glob("out*"))


def test_a_model_needs_neither_the_optimizer_state_nor_intact_progress(checkpoint, said):
    (checkpoint / "optimizer.safetensors").unlink()
    assert halfstep.load(checkpoint) and "unverified" not in said.text
    flip(checkpoint / "progress.json", 0)
    assert halfstep.load(checkpoint) and "unverified" in said.text


@pytest.mark.slow
@pytest.mark.parametrize("name", ["conformer", "punctuation"])
def test_checkpoints_from_before_and_after_an_upgrade_are_averaged(name, tones, tmp_path, monkeypatch):
    folder = shutil.copytree(RELEASED / name, tmp_path / name)
    monkeypatch.chdir(tones if name == "conformer" else folder)
    run = halfstep.train(folder / "run/config.yaml", out=folder / "run")
    old, new = sorted(run.folder.glob("checkpoints/step-*"))
    mean = halfstep.average([old, new], tmp_path / "mean")
    for key, tensor in weights_of(mean).items():
        torch.testing.assert_close(tensor, (weights_of(old)[key] + weights_of(new)[key]) / 2)
    assert halfstep.load(mean)
    assert_same_weights(halfstep.average([old, run.model], tmp_path / "with the model"), mean)


@pytest.mark.parametrize(
    ("section", "key", "old", "new", "is_accepted"),
    [
        ("model", "mark_token", None, "last", True),
        ("model", "mark_token", None, "first", False),
        ("tokenizer", "added", None, 0, True),
        ("tokenizer", "prefix", "", "##", False),
    ],
)
def test_an_added_key_may_differ_only_by_being_absent(tmp_path, section, key, old, new, is_accepted):
    saved, source = Checkpoints(tmp_path), RELEASED / "punctuation/run/checkpoints/step-00000004"

    def write(value, folder):
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns("progress.json"), dirs_exist_ok=True)
        description = json.loads((folder / "config.json").read_text())
        description[section].pop(key, None)
        description[section] |= {} if value is None else {key: value}
        (folder / "config.json").write_text(json.dumps(description))

    for step, value in enumerate([old, new]):
        saved.save(Progress(step), partial(write, value))
    with nullcontext() if is_accepted else pytest.raises(halfstep.UserError, match="cannot be averaged"):
        mean = halfstep.average([saved.path(0), saved.path(1)], tmp_path / "mean")
        assert json.loads((mean / "config.json").read_text())[section][key] == new
