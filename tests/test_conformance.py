"""What every task and every family of speech encoders must do: train, resume, save, load and scale."""

import math
import shutil
from functools import cache
from typing import NamedTuple

import pytest
import torch
import yaml
from helpers import assert_same_weights, metric_rows, relative_error, weights_of
from jobs import train_each

import halfstep
from halfstep.config.encoders import encoder_configs
from halfstep.config.task_spec import task_spec
from halfstep.registry import TASKS


class Case(NamedTuple):
    task: str
    corpus: str
    settings: dict
    """They switch on the task's sources of randomness, since those make resuming and scaling hard."""


def recognizer(kind, settings=(), **encoder):
    features = {} if kind == "wav2vec2" else {"features": {"mels": 20}}
    augment = {"speed": {}, "masks": {"time_masks": 1, "time_width": 0.05}}
    model = {"encoder": {"kind": kind, **encoder}, **features, **dict(settings)}
    return Case("ctc", "speech", {"model": model, "augment": augment})


WAV2VEC2 = {
    "extractor": {
        "layers": [{"channels": 16, "kernel": 40, "stride": 40}, {"channels": 16, "kernel": 10, "stride": 8}]
    },
    **dict(
        layers=2, width=16, heads=2, feed_forward=24, position_kernel=8, position_groups=2, layer_drop=0.2
    ),
}
HYBRID_TDT = {
    "transducer": dict(predictor_width=8, joint_width=8, predictor_dropout=0.1, joint_dropout=0.1)
    | dict(durations=[0, 1, 2], omega=0.3, with_ctc=True),
    "intermediate_ctc": {"layers": [0], "weights": [0.2]},
}
CASES = {
    "jasper": recognizer("jasper", blocks=[{"channels": 32, "kernel": 5, "stride": 2, "dropout": 0.1}]),
    "conformer": recognizer("conformer", layers=2, width=16, heads=2, kernel=3, layer_drop=0.5),
    "wav2vec2": recognizer("wav2vec2", **WAV2VEC2),
    "transducer": recognizer(
        "conformer",
        HYBRID_TDT,
        layers=1,
        width=16,
        heads=2,
        kernel=3,
        other_contexts=[{"left": 2, "right": 0}],
    ),
    "pretraining": Case(
        "pretraining",
        "speech",
        {
            "model": {
                "encoder": WAV2VEC2 | {"input_quantizer": {"codes": 8, "width": 8}},
                "quantizer": {"codes": 40, "width": 8},
                "final_width": 8,
            },
            "objective": {
                "time_masks": {"share": 0.5, "length": 3},
                "channel_masks": {"share": 0.3, "length": 2},
                "negatives": {"same_clip": 5, "any_clip": 3, "codebook": 2},
            },
            "data": {"crop_seconds": 0.6},
            "augment": {"speed": {}},
        },
    ),
    "punctuation": Case(
        "punctuation",
        "text",
        {
            "model": {"encoder": dict(layers=1, width=16, heads=2, feed_forward=16, vocabulary_size=300)},
            "data": {"train": {"join": 0.8}},
        },
    ),
    "language": Case(
        "language",
        "text",
        {
            "default_tokenizer": "characters",
            "model": dict(layers=1, width=16, heads=2, context=16, dropout=0.1, attention_dropout=0.1),
            "data": {"reset_attention": True, "mask_ends": True},
        },
    ),
}
STEPS = 4
SHARED = {
    "optimizer": {"name": "adamw", "lr": 0.003},
    "schedule": {"name": "cosine", "warmup_steps": 1},
    "trainer": {"log_every": 1, "val_every_steps": 100, "profile_step": 0, "device": "cpu"},
    "output": {"tensorboard": False},
}
STOP = "trainer.max_time=0.001"
each_case = pytest.mark.parametrize("name", CASES)


def test_the_cases_cover_every_task_and_encoder_family():
    assert {case.task for case in CASES.values()} == set(TASKS)
    recognizers = [case for case in CASES.values() if case.task == "ctc"]
    assert {case.settings["model"]["encoder"]["kind"] for case in recognizers} == set(encoder_configs())


@pytest.mark.parametrize("task", TASKS)
def test_a_task_is_registered_under_the_name_in_its_config(task):
    assert task_spec(task).name == task


@pytest.fixture(scope="module")
def request_for(tones, tmp_path_factory):
    """Returns the arguments of `train` for a case. Two processes share 3 micro-batches unevenly."""
    folder = tmp_path_factory.mktemp("conformance")
    lines = [
        f"Well, {who} saw {what}.\nDid {who} call?\n" for who in ("Tom", "she") for what in ("NASA", "a dog")
    ]
    (folder / "train.txt").write_text("".join(lines) * 10)
    (folder / "val.txt").write_text("".join(lines))
    corpora = {
        "speech": {"train": tones / "train.json", "val": tones / "val.json"},
        "text": {"train": folder / "train.txt", "val": folder / "val.txt"},
    }
    for name, case in CASES.items():
        (folder / f"{name}.yaml").write_text(yaml.safe_dump({"task": case.task, **SHARED, **case.settings}))

    def request(name, out, *overrides, **flags):
        usual = dict(out=folder / name / out, max_steps=STEPS, batch_size=3, accumulate=3, precision="fp32")
        return folder / f"{name}.yaml", overrides, corpora[CASES[name].corpus] | usual | flags

    return request


@pytest.fixture(scope="module")
def train(request_for):
    @cache
    def run(name, out, *overrides, **flags):
        return train_each([request_for(name, out, *overrides, **flags)], devices=1)[0]

    return run


def logged(run):
    """Returns the logged values that do not depend on the clock."""
    keys = ("loss", "grad_norm", *task_spec(CASES[run.folder.parent.name].task).metrics)
    return [row[key] for row in metric_rows(run.folder) for key in keys if key in row]


@pytest.mark.slow
@each_case
def test_training_makes_the_steps_that_check_predicts_and_changes_the_weights(name, train, request_for):
    config, overrides, flags = request_for(name, "checked")
    found, run = halfstep.check(config, overrides, **flags), train(name, "whole")
    assert (found.problems, found.task, found.steps) == ([], CASES[name].task, STEPS)
    assert run.steps == len(metric_rows(run.folder)) == STEPS and run.global_batch == found.global_batch
    assert all(map(math.isfinite, [*logged(run), *run.metrics.values()]))
    first, last = (
        weights_of(train(name, "untrained", "optimizer.lr=0", max_steps=1).model),
        weights_of(run.model),
    )
    assert sum(not torch.equal(first[key], last[key]) for key in last) > len(last) / 2


@pytest.mark.slow
@each_case
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(name, train, said):
    assert not train(name, "resumed", STOP).finished
    resumed, whole = train(name, "resumed"), train(name, "whole")
    assert "resuming after step" in said.text and "has changed" not in said.text
    assert_same_weights(resumed.model, whole.model)
    assert (logged(resumed), resumed.metrics) == (logged(whole), whole.metrics)


@each_case
def test_a_saved_model_starts_another_run_with_its_weights(name, train):
    saved = train(name, "whole").model
    before, after = (
        weights_of(saved),
        weights_of(train(name, "init", "optimizer.lr=0", init=saved, max_steps=1).model),
    )
    assert before.keys() == after.keys()
    assert [key for key in before if "running" not in key and not torch.equal(before[key], after[key])] == []


MAIN_SCORES = {
    "ctc": ("val_cer", lambda scores: scores["cer"]),
    "punctuation": ("val_f1", lambda scores: scores["f1"]["punctuation"]),
    "language": ("val_loss", lambda scores: scores["loss"]),
}


@each_case
def test_a_loaded_model_scores_as_in_validation(name, train, request_for, tmp_path):
    run, task = train(name, "whole"), CASES[name].task
    folder = shutil.copytree(run.model, tmp_path / "copy")
    if task == "pretraining":
        with pytest.raises(halfstep.UserError, match="only pre-trained"):
            halfstep.load(folder)
        return
    model, (key, score) = halfstep.load(folder, device="cpu", task=task), MAIN_SCORES[task]
    scores = model.evaluate(request_for(name, "whole")[2]["val"])
    assert score(scores) == pytest.approx(run.metrics[key], rel=1e-5) and model.describe_scores(scores)


LORA = ("lora.rank=2", "lora.dropout=0.1")
ADAPTED = [name for name in CASES if name != "jasper"]  # whose case has no linear layer


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAPTED)
def test_lora_resumes_bit_for_bit_and_its_checkpoints_score_as_the_merged_model(name, train, request_for):
    base = train(name, "whole").model
    assert not train(name, "lora resumed", *LORA, STOP, init=base).finished
    resumed, whole = train(name, "lora resumed", *LORA, init=base), train(name, "lora", *LORA, init=base)
    assert_same_weights(resumed.model, whole.model)
    assert (logged(resumed), resumed.metrics) == (logged(whole), whole.metrics)

    before, after = weights_of(base), weights_of(whole.model)
    saved = weights_of(checkpoint := whole.folder / "checkpoints" / "last")
    adapted = {key.replace("lora.B", "weight") for key in saved if key.endswith("lora.B")}
    assert before.keys() == after.keys() and not adapted & saved.keys()
    changed = {key for key in before if not torch.equal(before[key], after[key])}
    assert changed and changed <= adapted
    if task := MAIN_SCORES.get(CASES[name].task):
        for folder in (checkpoint, whole.model):
            scores = halfstep.load(folder, device="cpu").evaluate(request_for(name, "whole")[2]["val"])
            assert task[1](scores) == pytest.approx(whole.metrics[task[0]], rel=1e-5)


@pytest.mark.slow
@each_case
def test_activation_checkpointing_changes_nothing(name, train):
    assert_same_weights(train(name, "recomputed", "trainer.recompute={}").model, train(name, "whole").model)


VARIANTS = {
    "fp64": ((), {"precision": "fp64"}, 1e-8),
    "fp32": (("optimizer.name=sgd",), {"max_steps": 1}, 1e-5),
}


@pytest.fixture(scope="module")
def on_two_devices(request_for):
    """All cases run in the same two processes, because starting those takes most of the time."""
    requests = {
        (name, variant): request_for(name, f"{variant} on 2", *overrides, **flags)
        for name in CASES
        for variant, (overrides, flags, _) in VARIANTS.items()
    }
    return dict(zip(requests, train_each(list(requests.values()), devices=2), strict=True))


@pytest.mark.slow
@each_case
@pytest.mark.parametrize("variant", VARIANTS)
def test_two_devices_make_the_same_run_as_one(name, variant, train, on_two_devices):
    overrides, flags, tolerance = VARIANTS[variant]
    one, two = train(name, variant, *overrides, **flags), on_two_devices[name, variant]
    assert two.devices == 2 and two.metrics == pytest.approx(one.metrics, rel=tolerance)
    assert logged(two) == pytest.approx(logged(one), rel=tolerance)
    weights = (torch.cat([each.flatten() for each in weights_of(run.model).values()]) for run in (two, one))
    assert relative_error(*weights) < tolerance
