"""Every model-parallel layout gives the same run."""

import json
import random
from functools import partial

import model_parallel_jobs
import pytest
import torch
from helpers import metric_rows, relative_error

import halfstep
from halfstep.formats.tensors import read_tensors

pytestmark = pytest.mark.slow

# 29 characters are padded to 30 rows, which four shards do not divide. A step has 3 micro-batches, the last
# one short, and a validation has 3, so some replicas run out of them.
CONFIG = """
task: language
tokenizer: characters
model: {layers: 2, width: 16, heads: 4, context: 8, vocabulary_multiple: 2, deviation: 0.2, dropout: 0.1}
data: {train: {batch_size: 3, global_batch: 8}, split: [97, 3, 0], workers: 0}
optimizer: {name: adamw, lr: 0.01, weight_decay: 0.1}
trainer: {clip_norm: 1.0, log_every: 1, profile_step: 0, progress_bar: false}
output: {tensorboard: false}
"""
MODERN = [
    "model={positions: rotary, norm: rms, activation: swiglu, groups: 2, tie_embeddings: false, bias: false}",
    "model={layers: 5, feed_forward: 18}",
]
INNER_DROPOUT = ["model.attention_dropout=0.2", "model.activation_dropout=0.2", "model.qk_norm=true"]
TENSOR, PIPELINE, FSDP = "trainer.tensor_parallel=2", "trainer.pipeline_parallel=2", "trainer.fsdp=true"
SEQUENCE = "trainer.sequence_parallel=true"
RECOMPUTE = "trainer.recompute={method: uniform, layers: 2}"
LAYOUTS = {
    "alone": (1, []),
    "recomputed": (1, [RECOMPUTE]),
    "data 2": (2, ["trainer.recompute={method: block, layers: 1}"]),
    "tensor 2": (2, [TENSOR]),
    "sequence 2": (2, [TENSOR, SEQUENCE]),
    "pipeline 2": (2, [PIPELINE]),
    "FSDP 2": (2, [FSDP]),
    "tensor 2, data 2": (4, [TENSOR]),
    "tensor 4": (4, ["trainer.tensor_parallel=4"]),
    "pipeline 4": (4, ["trainer.pipeline_parallel=4"]),
    "tensor 2, pipeline 2": (4, [TENSOR, PIPELINE, RECOMPUTE, SEQUENCE]),
    "tensor 2, FSDP 2": (4, [TENSOR, FSDP, SEQUENCE]),
    "pipeline 2, FSDP 2": (4, [PIPELINE, FSDP, RECOMPUTE]),
    "pipeline 2, data 2": (4, [PIPELINE]),
    "FSDP 2, data 2": (4, [FSDP, "trainer.fsdp_devices=2"]),
    "FSDP 4": (4, [FSDP]),
}
MAIN = ["tensor 2", "pipeline 2", "FSDP 2", "tensor 2, data 2"]
FEW = dict(max_steps=2, precision="fp64")
KINDS = {
    "one step": (
        ["optimizer={name: sgd, momentum: 0.9, weight_decay: 0}"],
        dict(max_steps=1, precision="fp32"),
        MAIN,
    ),
    "fp64": (
        ["output={model: average, keep_best: 2}"],
        dict(max_steps=20, precision="fp64", val_every=10),
        MAIN,
    ),
    "modern": (MODERN, FEW, ["pipeline 4", "FSDP 4"]),
    "muon": ([*MODERN, "optimizer.name=muon"], FEW, ["pipeline 2", "tensor 2, FSDP 2", "FSDP 4", "data 2"]),
    "inner dropout": (INNER_DROPOUT, FEW, ["pipeline 2", "tensor 2"]),
    "odd lengths": (["data.length=7", *INNER_DROPOUT], FEW, ["sequence 2"]),
    "fp16": (["trainer.loss_scale=4e6"], dict(max_steps=1, precision="fp16"), ["tensor 2", "FSDP 2"]),
}
JOURNEY = [name for name in LAYOUTS if name not in ("tensor 2, data 2", "pipeline 4", "FSDP 4")]
WHOLE_JOURNEY = dict(max_steps=len(JOURNEY) + 1, precision="fp64", val_every=1)
SPOILT = "blocks.1.feed_forward.expand.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("splitting"), random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnopqrstuvwxyz.", k=rng.randint(2, 6))) for _ in range(60)]
    (folder / "text.txt").write_text(" ".join(rng.choices(words, k=400)))
    (folder / "gpt.yaml").write_text(CONFIG)
    return folder


def request(folder, out, layout, overrides=(), **flags):
    flags = {"train": folder / "text.txt", "out": folder / out, **flags}
    return folder / "gpt.yaml", [*overrides, *LAYOUTS[layout][1]], flags


@pytest.fixture(scope="module")
def runs(folder):
    """Returns the runs, keyed by kind and layout."""
    jobs = {}

    def add(kind, layout, overrides=(), job=model_parallel_jobs.train, out=None, **flags):
        wanted = request(folder, out or f"{kind}, {layout}", layout, overrides, **flags)
        jobs[kind, layout] = partial(job, wanted)

    for kind, (overrides, flags, layouts) in KINDS.items():
        for layout in ["alone", *layouts]:
            add(kind, layout, overrides, **flags)
    add("unbroken", "alone", **WHOLE_JOURNEY)
    for layout in JOURNEY:
        add("journey", layout, ["trainer.max_time=1e-3"], out="journey", **WHOLE_JOURNEY)
    add("first step", "alone", max_steps=1, precision="fp64")
    add(
        "skipped", "pipeline 2", job=partial(model_parallel_jobs.train_with_overflow, SPOILT, 2, False), **FEW
    )
    add("lost", "FSDP 2", job=partial(model_parallel_jobs.train_with_overflow, SPOILT, 1, True), max_steps=1)
    add("profile", "pipeline 2", [RECOMPUTE], job=model_parallel_jobs.profile)
    profiled = ["model.dropout=0", "trainer.profile_step=2"]
    add("uncompiled", "alone", profiled[:1], batch_size=8, **FEW)
    add(
        "compiled",
        "tensor 2",
        profiled,
        model_parallel_jobs.train_compiled,
        compile=True,
        batch_size=8,
        **FEW,
    )
    start = dict(init=folder / "modern, alone", max_steps=1, precision="fp64")
    add("init", "alone", **start)
    add("init", "tensor 2, FSDP 2", job=model_parallel_jobs.train_and_count, **start)

    made = {}
    for count in (1, 2, 4):
        made |= model_parallel_jobs.run_each(
            {key: jobs[key] for key in jobs if LAYOUTS[key[1]][0] == count}, count
        )
    end = partial(model_parallel_jobs.train, request(folder, "journey", "alone", **WHOLE_JOURNEY))
    return made | model_parallel_jobs.run_each({"journey's end": end}, 1)


def whole(path):
    return torch.cat([tensor.flatten().double() for _, tensor in sorted(read_tensors(path).items())])


def assert_same_run(run, expected, tolerance):
    for key in ("loss", "grad_norm", "val_loss"):
        ours, theirs = ([row[key] for row in metric_rows(each.folder, key)] for each in (run, expected))
        assert ours and ours == pytest.approx(theirs, rel=tolerance, abs=0)
    assert_same_state(run, expected, tolerance)
    assert run.global_batch == expected.global_batch == 8


def assert_same_state(run, expected, tolerance):
    for file in ("model/model.safetensors", "checkpoints/last/optimizer.safetensors"):
        assert relative_error(whole(run.folder / file), whole(expected.folder / file)) <= tolerance


@pytest.mark.parametrize("layout", MAIN)
def test_one_step_in_fp32_has_the_same_loss_and_gradients(runs, layout):
    """SGD's first momentum is the gradient, after clipping by the norm of all its shards."""
    assert_same_run(runs["one step", layout], runs["one step", "alone"], 1e-5)
    assert metric_rows(runs["one step", layout].folder)[0]["grad_norm"] > 1.1
    gradient = whole(runs["one step", layout].folder / "checkpoints/last/optimizer.safetensors")
    assert gradient.norm() == pytest.approx(1, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "layout"),
    [(kind, layout) for kind in ("fp64", "modern", "odd lengths") for layout in KINDS[kind][2]],
)
def test_steps_in_fp64_are_the_same(runs, kind, layout):
    assert runs[kind, layout].devices == LAYOUTS[layout][0]
    assert_same_run(runs[kind, layout], runs[kind, "alone"], 1e-8)


@pytest.mark.parametrize("layout", KINDS["inner dropout"][2])
def test_no_layout_changes_the_dropout_within_a_layer(runs, layout):
    assert_same_run(runs["inner dropout", layout], runs["inner dropout", "alone"], 1e-8)


def test_shards_are_compiled_once_although_the_first_is_profiled(runs):
    run, graphs = runs["compiled", "tensor 2"]
    assert graphs == [1, 1]
    assert_same_run(run, runs["uncompiled", "alone"], 1e-8)


def test_a_run_that_resumes_in_one_layout_after_another_stays_the_same(runs):
    """Each layout runs a step and a validation, so this also checks that the combinations agree."""
    made = [(runs["journey", layout].steps, runs["journey", layout].devices) for layout in JOURNEY]
    assert made == [(step, LAYOUTS[layout][0]) for step, layout in enumerate(JOURNEY, 1)]
    assert_same_run(runs["journey's end"], runs["unbroken", "alone"], 1e-8)


def test_a_model_parallel_run_starts_from_a_model_folder_and_each_process_holds_only_its_part(runs):
    run, processes = runs["init", "tensor 2, FSDP 2"]
    assert_same_run(run, runs["init", "alone"], 1e-8)
    total = whole(run.model / "model.safetensors").nbytes
    assert all(was_empty and total / 5 < held < total / 3.5 for was_empty, held in processes)


def test_a_model_in_shards_is_an_ordinary_model_folder(runs, folder):
    run, alone = runs["fp64", "tensor 2"], runs["fp64", "alone"]
    index = json.loads((run.model / "model.safetensors.index.json").read_text())
    assert {path.name for path in run.model.glob("*.safetensors")} == {*index["weight_map"].values()}
    assert index["weight_map"].keys() == read_tensors(alone.model / "model.safetensors").keys()
    mean = halfstep.average(run.folder, folder / "mean")
    assert relative_error(*(whole(each / "model.safetensors") for each in (mean, alone.model))) < 1e-8


@pytest.mark.parametrize("layout", KINDS["fp16"][2])
def test_all_shards_reach_the_same_loss_scale(runs, layout):
    ours, alone = (metric_rows(runs["fp16", each].folder) for each in (layout, "alone"))
    assert [row["loss_scale"] for row in ours] == [row["loss_scale"] for row in alone]
    assert ours[-1]["loss_scale"] < 4e6 and ours[-1]["skipped_steps"] == 0
    for key in ("loss", "grad_norm"):
        assert [row[key] for row in ours] == pytest.approx([row[key] for row in alone], rel=1e-2)


def test_an_overflow_in_one_process_makes_all_skip_the_step(runs):
    assert metric_rows(runs["skipped", "pipeline 2"].folder)[-1]["skipped_steps"] == 1
    assert_same_state(runs["skipped", "pipeline 2"], runs["first step", "alone"], 1e-8)
    assert f"The first overflow is in the weight {SPOILT}" in runs["lost", "FSDP 2"]


@pytest.mark.parametrize("layout", MAIN)
def test_speed_is_that_of_all_processes_and_tflops_that_of_one(runs, layout):
    def totals(run):
        row = metric_rows(run.folder)[0]
        return [row[key] * row["step_seconds"] for key in ("tokens_per_second", "tflops")]

    tokens, work = totals(runs["one step", "alone"])
    assert totals(runs["one step", layout]) == pytest.approx([tokens, work / LAYOUTS[layout][0]])


def test_a_profile_shows_recomputed_work_apart(runs):
    (found,), row = runs["profile", "pipeline 2"], metric_rows(runs["one step", "alone"].folder)[0]
    assert found.flops_per_step == pytest.approx(row["tflops"] * row["step_seconds"] * 1e12)
    assert 0.2 < found.metrics["recomputed_tflops"] / found.tflops < 0.45  # about a second forward pass
    assert found.phases["communication"] > 0 and found.top_ops


def test_a_tensor_parallel_model_generates_and_scores_as_the_whole_does(runs, folder):
    path = runs["fp64", "FSDP 2"].model
    baseline, sharded = halfstep.load(path), halfstep.load(path, devices=2)
    assert all(weight.is_meta for weight in sharded.network.parameters())
    assert relative_error(sharded.logits("abc"), baseline.logits("abc")) < 1e-5
    few = folder / "few.txt"
    few.write_text((folder / "text.txt").read_text()[:200])
    assert sharded.evaluate(few) == pytest.approx(baseline.evaluate(few), rel=1e-5)

    stream = sharded.stream("ab", 12, seed=1)  # beyond the context, and with other calls in between
    text = next(stream)
    next(sharded.stream("left unfinished", 5))
    for settings in (dict(temperature=0), dict(top_k=5, seed=3)):
        ours, theirs = (model.generate(["a", "bcd e"], 6, **settings) for model in (sharded, baseline))
        assert [each.tokens for each in ours] == [each.tokens for each in theirs]
        assert ours[1].log_probs == pytest.approx(theirs[1].log_probs, rel=1e-4)
    assert text + "".join(stream) == baseline.generate("ab", 12, seed=1).text

    unseeded = sharded.generate("a", 6)
    ids = baseline.tokenizer.encode(["a"])[0].tolist() + unseeded.tokens
    expected = baseline._logits(ids[:-1]).log_softmax(1)[range(len(ids) - 1), ids[1:]]
    assert unseeded.log_probs == pytest.approx(expected.tolist(), rel=1e-4)

    sharded._pool._workers[1].kill()
    with pytest.raises(halfstep.TrainingError, match="process 1 was killed"):
        sharded.generate("a", 2)
    with pytest.raises(halfstep.UserError, match=r"--devices is 3.*model.heads, which is 4.*allows: 1, 2, 4"):
        halfstep.load(path, devices=3)
