"""What the readers make of unusual data must also reach training, scoring and the commands' output."""

import json
import math
import time
import unicodedata

import numpy as np
import pytest
import soundfile
from helpers import assert_same_weights, metric_rows

import halfstep
from halfstep.data.audio import corpus
from halfstep.data.audio.manifest import read_manifests, write_manifest


@pytest.fixture
def records(tones):
    lines = read_manifests([tones / "val.json"], need_text=True)
    return [line.fields | {"audio_filepath": line.path} for line in lines]


@pytest.mark.slow
def test_segments_of_a_recording_train_and_score_as_their_own_files(train, trained, tones, records, tmp_path):
    waves = [soundfile.read(record["audio_filepath"], dtype="int16")[0] for record in records]
    soundfile.write(tmp_path / "all.wav", np.concatenate(waves), 16000)
    for number, record in enumerate(records):
        record |= {"audio_filepath": "all.wav", "offset": sum(map(len, waves[:number])) / 16000}
    del records[-1]["duration"]
    write_manifest(joined := tmp_path / "joined.json", records)
    parts = train(train=joined, val=joined, max_steps=2)
    files = train(train=tones / "val.json", max_steps=2, out="files")
    assert_same_weights(parts.model, files.model)
    assert parts.metrics == files.metrics
    model = halfstep.load(trained.model)
    assert model.evaluate(joined) == model.evaluate(tones / "val.json")


def test_silence_and_a_clip_of_one_frame_leave_a_run_finite(train, records, tmp_path):
    for name, samples in {"silent.wav": 8000, "blip.wav": 3}.items():
        soundfile.write(tmp_path / name, np.zeros(samples), 16000)
        records.append({"audio_filepath": name, "text": ""})
    write_manifest(data := tmp_path / "data.json", records)
    run = train("model.features.dither=0", train=data, val=data, batch_size=9, max_steps=2)
    assert all(math.isfinite(row["loss"]) and not row.get("skipped_steps") for row in metric_rows(run.folder))
    assert math.isfinite(run.metrics["val_loss"])


def test_marks_and_joiners_come_out_as_readable_text(command, trained, records, tmp_path):
    """The model's letters become Devanagari with a vowel sign, a Persian joiner and an accent."""
    letters = {"a": "कि", "b": "ه\u200cه", "c": "é"}
    model = halfstep.load(trained.model)
    text = model.transcribe(records[0]["audio_filepath"])[0].text.translate(str.maketrans(letters))
    (tmp_path / "model").mkdir()
    for file in trained.model.iterdir():
        (tmp_path / "model" / file.name).write_bytes(file.read_bytes())
    config = json.loads((trained.model / "config.json").read_text())
    config["vocabulary"]["labels"] = [letters.get(label, label) for label in config["vocabulary"]["labels"]]
    (tmp_path / "model/config.json").write_text(json.dumps(config))
    write_manifest(
        data := tmp_path / "data.json", [records[0] | {"text": unicodedata.normalize("NFD", text)}]
    )
    assert f'"pred_text": "{text}"' in command("transcribe", tmp_path / "model", data, "--format", "json")[1]
    assert halfstep.load(tmp_path / "model").evaluate(data)["cer"] == 0 and set(text) >= set("ि\u200cé")


@pytest.mark.slow
def test_slow_storage_shows_as_waiting_and_the_run_states_its_precision_and_speed(
    train, tones, monkeypatch, said
):
    load = corpus.load_audio
    monkeypatch.setattr(corpus, "load_audio", lambda *args, **keys: time.sleep(0.02) or load(*args, **keys))
    run = train("data.workers=0", train=tones / "val.json", val=None, max_steps=4, precision="bf16")
    for row in metric_rows(run.folder)[1:]:
        assert row["data_wait_share"] < 1 and row["data_wait_share"] * row["step_seconds"] >= 0.06
    assert "bf16" in said.text.replace("no fast bf16", "") and "speed: " in said.text
