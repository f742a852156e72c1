"""The memory, FLOPs and time that `check` states, and the refusal of what cannot fit."""

import json

import pytest
import torch

import halfstep
from halfstep.engine.setup import run
from halfstep.errors import UserError

GPT = """
task: language
tokenizer: characters
model: {layers: 4, width: 256, heads: 4, context: 128}
data: {train: {batch_size: 8}, split: [1, 0, 0]}
optimizer: {name: adamw, lr: 0.001}
trainer: {max_steps: 10, precision: fp32, profile_step: 0}
"""
LARGE = [
    "model={layers: 32, width: 4096, heads: 32, context: 2048}",
    "data.train={batch_size: 1, global_batch: 64}",
]


@pytest.fixture
def gpt(tmp_path):
    (tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 200)
    (tmp_path / "gpt.yaml").write_text(GPT)
    return tmp_path / "gpt.yaml", tmp_path / "text.txt"


def test_the_state_and_the_flops_follow_the_usual_formulas(gpt):
    found = halfstep.check(gpt[0], train=gpt[1])
    state = [found.memory[part] for part in ("weights", "gradients", "optimizer")]
    assert state == [4 * found.parameters, 4 * found.parameters, 8 * found.parameters]
    per_token = 6 * (4 * 12 * 256**2 + 128 * 256) + 12 * 4 * 256 * 128  # Kaplan et al., with attention
    assert found.flops == per_token * 8 * 128 * 10
    assert halfstep.check(gpt[0]).memory["activations"] == pytest.approx(
        found.memory["activations"], rel=0.01
    )


@pytest.mark.slow
def test_the_activations_are_what_a_real_step_allocates(gpt):
    found = run.Checked()
    setup = run.Setup(run.Request.of(gpt[0], [], {"train": gpt[1]}), run.World(), found)
    task, plan = setup.open_data()
    setup.prepare(task, plan)
    micro = task.train.load(task.train.plan.step(0)[0])
    task.loss(micro, torch.float32).total.backward()
    with torch.profiler.profile(profile_memory=True) as profile:
        task.loss(micro, torch.float32).total.backward()
    events = sorted(profile.profiler.kineto_results.events(), key=lambda each: each.start_ns())
    peak = torch.tensor([each.nbytes() for each in events if each.name() == "[memory]"]).cumsum(0).max()
    assert halfstep.check(gpt[0], train=gpt[1]).memory["activations"] == pytest.approx(int(peak), rel=0.05)
    recomputed = halfstep.check(gpt[0], ["trainer.recompute.method=uniform"], train=gpt[1])
    assert recomputed.memory["activations"] < 0.5 * peak


def test_a_speech_run_is_estimated_too(tones):
    small, large = (
        halfstep.check(tones / "tiny.yaml", train=tones / "train.json", batch_size=n) for n in (4, 16)
    )
    assert 2.5 < large.memory["activations"] / small.memory["activations"] < 4.5 and small.flops > 0


@pytest.mark.slow
def test_a_gpu_gets_the_time_and_the_layouts_that_fit(gpt, command):
    status, out, error = command("check", gpt[0], *LARGE, "--hardware", "H100", "--mfu", 0.5, "--json")
    found = json.loads(out)
    assert status == 2 and "too much for the 80.0 GB" in error and found["memory"]["total"] > 103e9
    assert found["seconds"] == pytest.approx(found["flops"] / 494.7e12 / 0.5)
    assert {layout["name"].partition(",")[0] for layout in found["layouts"]} >= {"tensor 2", "FSDP 2"}
    for layout in found["layouts"]:
        flags = " ".join(layout["overrides"]).split()
        status, out, _ = command("check", gpt[0], *LARGE, *flags, "--hardware", "h100")
        assert status == 0 and "layouts that fit" in out and "2 × H100" in out


def test_what_cannot_fit_is_refused_before_it_is_allocated(gpt, tones, tmp_path, monkeypatch):
    wide = ["model.width=1000000"]
    assert "is available" in halfstep.check(gpt[0], wide).problems[0]
    for use in (halfstep.train, halfstep.profile):
        with pytest.raises(UserError, match=r"needs .* GB .* is available"):
            use(gpt[0], wide, train=gpt[1], out=tmp_path / "wide")
    with pytest.raises(UserError, match="GB"):
        blocks = ["model.encoder.blocks=[{channels: 1000000, kernel: 3, repeat: 2}]"]
        halfstep.train(tones / "tiny.yaml", blocks, train=tones / "train.json", out=tmp_path / "speech")
    monkeypatch.setattr(run, "memory_limit", lambda _: 1e9)
    with pytest.raises(UserError, match="--batch-size 64 --accumulate 4"):
        halfstep.train(gpt[0], train=gpt[1], batch_size=256, out=tmp_path / "batch")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "overrides"),
    [
        ("an4-tdt", []),
        ("an4-tdt", ["trainer.precision=fp64"]),
        ("an4-streaming", []),
        ("librispeech-conformer", ["trainer.precision=fp64", "vocabulary={kind: characters}"]),
        ("wav2vec2-tiny", []),
        ("wav2vec2-tiny-ctc", []),
    ],
)
def test_every_kind_of_speech_model_can_be_simulated(tones, recipe, overrides):
    found = halfstep.check(recipe, overrides, train=tones / "train.json")
    assert not found.problems and found.memory["activations"] > 0


def test_the_flops_follow_a_ramp_up(gpt):
    full = ["data.train={batch_size: 2, global_batch: 8}"]
    ramp = [*full, "data.train.rampup=[4, 4, 20]"]
    flops = [halfstep.check(gpt[0], each, train=gpt[1]).flops for each in (ramp, full)]
    assert flops[0] / flops[1] == pytest.approx((5 * 4 + 5 * 8) / 80)


@pytest.mark.slow
def test_gpus_without_a_micro_batch_save_no_time(gpt):
    batch = ["data.train={batch_size: 2, global_batch: 8}"]
    seconds = [halfstep.check(gpt[0], batch, hardware="h100", devices=n).seconds for n in (1, 2, 3, 4, 8)]
    assert [each / seconds[0] for each in seconds] == pytest.approx([1, 0.5, 0.5, 0.25, 0.25])
