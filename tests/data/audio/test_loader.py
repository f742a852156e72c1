import hashlib
import json
import pickle

import pytest
import soundfile
import torch

import halfstep
from halfstep.data.audio.manifest import write_manifest
from halfstep.errors import UserError
from halfstep.formats.configs import load_config
from halfstep.nn.weights import initialize
from halfstep.tasks.asr.data import open_corpus
from halfstep.tasks.asr.task import AsrTask


@pytest.fixture
def task_of(tones):
    def make(*overrides, train=tones / "train.json"):
        config = load_config(tones / "tiny.yaml", overrides, {"data.train.manifests": [str(train)]}).config
        return AsrTask(config, *open_corpus(config))

    return make


@pytest.fixture
def records(tones):
    lines = map(json.loads, (tones / "train.json").read_text().splitlines())
    return [line | {"audio_filepath": str(tones / line["audio_filepath"])} for line in lines]


@pytest.fixture
def large(tmp_path, monkeypatch):
    """Writes a manifest that counts as large."""
    monkeypatch.setattr("halfstep.data.audio.splits.MAX_LINES_OPENED", 10)

    def write(records):
        write_manifest(tmp_path / "large.json", records)
        return tmp_path / "large.json"

    return write


def epoch(data_loader):
    return [data_loader.load(draw) for draw in data_loader.plan.epoch()]


def test_the_fingerprint_is_that_of_lengths_and_texts(task_of, records, monkeypatch):
    monkeypatch.setattr("halfstep.data.audio.clips._ROWS_AT_ONCE", 5)
    content = "\n".join(f"{soundfile.info(r['audio_filepath']).frames} {r['text']}" for r in records)
    assert task_of().train.fingerprint == hashlib.sha256(content.encode()).hexdigest()


def test_batches_keep_to_their_seconds(task_of, records):
    data_loader = task_of(
        "data.train.batch_size=null", "data.train.batch_seconds=3", "augment.speed=null"
    ).train
    sizes = [batch.size for batch in epoch(data_loader)]
    assert 2 < max(sizes) <= 3 and sum(sizes) == pytest.approx(sum(r["duration"] for r in records))
    assert 2.5 < data_loader.load(data_loader.plan.largest(data_loader.sizes, range(50))).size <= 3
    weighted = task_of("data.train.batch_seconds=3", "data.train.quadratic_seconds=1").train
    for batch in epoch(weighted):
        assert sum(each.duration + each.duration**2 for each in batch.utterances) <= 3


def test_a_stated_global_batch_wins_over_devices_and_accumulation(task_of):
    plan = task_of("data.train.global_batch=10", "trainer.accumulate=7", "trainer.devices=2").train.plan
    assert [[len(draw.indices) for draw in plan.step(step)] for step in (0, 2)] == [[4, 3, 3], [2]]
    with pytest.raises(UserError, match="drops all 22"):
        task_of("data.train.global_batch=30", "data.train.drop_last=true")


def test_a_large_manifest_gives_the_batches_of_a_small_one(task_of, records, large, monkeypatch):
    path = large([record | {"duration": None} for record in records])
    tasks = [task_of("data.train.batch_seconds=3", train=each) for each in (path, large(records))]
    monkeypatch.undo()
    small = task_of("data.train.batch_seconds=3")
    for task in tasks:
        assert task.train.fingerprint == small.train.fingerprint
        assert task.train.plan.epoch() == small.train.plan.epoch()


def test_late_errors_are_named_and_weigh_nothing(task_of, records, large, said):
    records = [record | {"duration": None} for record in records * 2]
    records[3]["audio_filepath"], records[8]["text"] = "gone.wav", "abc" * 100
    too_long = sum(soundfile.info(r["audio_filepath"]).duration > 1.1 for r in records[:3] + records[4:])
    batches = epoch(task_of("data.train.max_duration=1.1", train=large(records)).train)
    errors = "\n".join(fault for batch in batches for fault in batch.errors)
    assert "only a sample" in said.text and "large.json, line 4: " in errors and "gone.wav does not" in errors
    assert "line 9: " in errors and "too short for its 300-character transcript" in errors
    assert errors.count("max_duration is 1.1") == too_long > 0
    assert sum(batch.count for batch in batches) == 44 - 2 - too_long


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"audio_filepath": "gone.wav"}, "22 of the 22"),
        ({"duration": 900}, "milliseconds"),
        ({"text": 5}, "1-22"),
    ],
)
def test_a_large_manifest_that_is_wrong_throughout_is_refused(task_of, records, large, change, message):
    with pytest.raises(UserError, match=message):
        task_of("data.train.max_duration=20", train=large([record | change for record in records]))


@pytest.mark.parametrize("setting", ["data.train.global_batch_seconds=9", "vocabulary.kind=sentencepiece"])
def test_the_task_pickles_compactly(task_of, records, large, setting):
    few, many = (task_of(setting, "data.hold_out=0.1", train=large(records * times)) for times in (1, 101))
    expected = many.train.load(many.train.plan.step(3)[0])
    copy = pickle.loads(sent := pickle.dumps(many))
    batch = copy.train.load(copy.train.plan.step(3)[0])
    assert batch.sources == expected.sources and torch.equal(
        torch.cat(batch.waves), torch.cat(expected.waves)
    )
    assert (len(sent) - len(pickle.dumps(few))) / 2200 < len(records[0]["audio_filepath"]) + 100


@pytest.mark.slow
def test_each_set_is_scored_as_it_would_be_alone(tones, train, tmp_path, records):
    write_manifest(tmp_path / "dev-other.json", records[:5])
    sets = {"val": tones / "val.json", "dev_other": tmp_path / "dev-other.json"}
    run = train("output.monitor=val_dev_other_cer", val=list(sets.values()), max_steps=30)
    model = halfstep.load(run.folder)
    assert run.metrics["val_cer"] == model.evaluate(list(sets.values()))["cer"]
    for name, path in sets.items():
        assert run.metrics[f"val_{name}_cer"] == model.evaluate(path)["cer"]
    pooled = (7 * run.metrics["val_val_loss"] + 5 * run.metrics["val_dev_other_loss"]) / 12
    assert run.metrics["val_loss"] == pytest.approx(pooled)


def test_a_limit_holds_for_each_set_and_errors_give_examples(task_of, tones):
    sets = f"data.val.manifests=[{tones}/val.json,{tones}/train.json]"
    task = task_of(sets, "data.val.batch_size=3", "data.val.limit_batches=1")
    assert task.metric_names == AsrTask.metric_names_for(task.config)
    assert task.metric_names[:4] == AsrTask.metric_names and "train_wer" in task.metric_names
    first, second = epoch(task.val)
    assert (first.sets, second.sets) == (["val"] * 3, ["train"] * 3)
    initialize(task.model.eval(), 0)
    with torch.no_grad():
        score = task.score(first)
    assert [(each.source, each.reference) for each in score.examples] == [
        (u.where, u.text) for u in first.utterances
    ]
    assert sum(example.badness for example in score.examples) == score.sums["word_errors"]
