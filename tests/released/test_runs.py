"""Runs, a model folder and ONNX metadata that release 531cf7f wrote, which every later release must open."""

import dataclasses
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import halfstep
from halfstep.engine.checkpoints import PROGRESS
from halfstep.observe.record import read_record
from halfstep.observe.report import write_report

SAVED = Path(__file__).parent / "531cf7f"
RUNS = ["conformer", "punctuation"]
MODELS = [*(f"{name}/run/checkpoints/step-00000004" for name in RUNS), "jasper-model"]


def read(path):
    return json.loads(path.read_text())


@pytest.mark.parametrize("name", MODELS)
def test_every_saved_weight_is_loaded(name):
    saved = load_file(SAVED / name / "model.safetensors")
    model = halfstep.load(SAVED / name, device="cpu", precision="fp32")
    loaded = (model._network if isinstance(model, halfstep.Punctuator) else model.network).state_dict()
    torch.testing.assert_close(dict(loaded), saved, rtol=0, atol=0)


def test_a_model_folder_gives_its_recorded_output(tones):
    model = halfstep.load(SAVED / "jasper-model", device="cpu", precision="fp32")
    expected = read(SAVED / "jasper-model/expected.json")
    assert model.log_probs(tones / "val0.wav").mean(0).tolist() == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("name", RUNS)
def test_a_run_that_stopped_halfway_resumes_to_the_losses_of_the_unbroken_run(
    name, tones, tmp_path, monkeypatch, said
):
    folder = shutil.copytree(SAVED / name, tmp_path / name)
    monkeypatch.chdir(tones if name == "conformer" else folder)
    run = halfstep.train(folder / "run/config.yaml", out=folder / "run")
    rows = [json.loads(line) for line in (run.folder / "metrics.jsonl").read_text().splitlines()]
    for key, expected in read(folder / "expected.json").items():
        assert [row[key] for row in rows if key in row] == pytest.approx(expected, rel=1e-3)
    assert "resuming after step 4" in said.text
    assert not any(word in said.text for word in ("differ", "has changed", "damaged"))


@pytest.mark.parametrize("name", RUNS)
def test_a_run_record_is_read_whole_and_reported(name, tones, tmp_path, monkeypatch):
    monkeypatch.chdir(tones)
    run = SAVED / name / "run"
    saved, record = read(run / "run.json"), dataclasses.asdict(read_record(run))
    assert saved.pop("format_version") == 1 and {key: record[key] for key in saved} == saved
    write_report([run], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text("utf-8")
    assert "at step 4 of 8" in page and 'data-key="val_loss"' in page and 'id="notes"' not in page
    assert page.count('class="card example"') == len(saved["examples"])


@pytest.mark.parametrize(("name", "model"), [("jasper", "jasper-model"), ("punctuation", MODELS[1])])
def test_onnx_metadata_keeps_its_keys_and_values(name, model, tmp_path):
    onnx = pytest.importorskip("onnx")
    exported = onnx.load(halfstep.export(SAVED / model, tmp_path / "model.onnx"))
    metadata = {entry.key: entry.value for entry in exported.metadata_props}
    saved = read(SAVED / f"onnx/{name}-metadata.json")
    for key, value in saved.items():
        if value.startswith("{"):  # a JSON object may gain keys
            assert json.loads(metadata[key]).items() >= json.loads(value).items()
        else:
            assert metadata[key] == value


def test_a_run_of_a_recipe_that_has_changed_resumes_with_its_command(tmp_path, said):
    (text := tmp_path / "text.txt").write_text("To be, or not to be, that is the question. " * 200)
    small, flags = ["model.layers=1"], {"train": text, "out": tmp_path / "run"}
    halfstep.train(
        "shakespeare", [*small, "optimizer.name=adamw", "optimizer.lr=0.002"], max_steps=2, **flags
    )
    path = tmp_path / "run/checkpoints/step-00000002" / PROGRESS
    saved = read(path)
    del saved["checksum"], saved["progress"]["hashes_dropout"]
    path.write_text(json.dumps(saved | {"format_version": 2}))
    assert halfstep.train("shakespeare", small, max_steps=3, **flags).steps == 3
    assert "resuming after step 2" in said.text and "differ" not in said.text
