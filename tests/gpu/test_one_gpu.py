"""A GPU gives what the CPU gives, for every task."""

import math
from functools import cache

import pytest
import torch
from first_steps import first_step
from helpers import assert_all_close, metric_rows, relative_error
from mock_gpus import MockGpus
from synthetic_runs import FAMILIES

import halfstep
from halfstep.config.features import FeatureConfig
from halfstep.kernels import backend
from halfstep.kernels.layout import PackedLayout
from halfstep.kernels.norm import gate
from halfstep.kernels.padding import to_device
from halfstep.nn.features import MelFeatures
from halfstep.nn.weights import initialize
from halfstep.tasks.asr.decoding import Hypothesis
from halfstep.tasks.asr.decoding.greedy import GreedyTransducerDecoder
from halfstep.tasks.asr.heads.config import TransducerConfig
from halfstep.tasks.asr.heads.transducer import TransducerHead


@cache
def on_the_cpu(tiny, family):
    return first_step(tiny, family, "cpu")


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("family", FAMILIES)
def test_step(gpu, tiny, family, precision):
    expected = on_the_cpu(tiny, family)
    with gpu.installed():
        step = first_step(tiny, family, "cuda", precision, gpu.seen, like=expected)
        if gpu.seen:
            assert (gpu.seen["reads"], gpu.seen["waits"], gpu.seen["unfused attention"]) == (1, 0, 0)
            assert "gpt" in family or not gpu.seen["cuDNN attention"]
        found = [tensor.cpu() for tensor in (step.gradient, *step.code_logits)]
    # A real GPU's fp32 is TF32, which is as exact as fp16.
    tolerance = 0.15 if precision == "bf16" else 1e-4 if precision == "fp32" and gpu.seen else 0.05
    assert step.loss == pytest.approx(expected.loss, rel=tolerance / 5)
    assert_all_close(found, [expected.gradient, *expected.code_logits], tolerance)


RUNS = {
    "quartznet": ("fp16", ["model.encoder.blocks.1.dropout=0.1"]),
    "conformer": ("bf16", ["model.encoder.attention_dropout=0.1", "model.loss_per=utterance_token"]),
    "transducer": ("bf16", ["model.transducer.predictor_dropout=0.1"]),
    "wav2vec2": ("fp32", []),
    "pretraining": ("bf16", ["objective.channel_masks={share: 0.2, length: 2}"]),
    "punctuation": ("fp16", ["model.encoder.dropout=0.1"]),
    "rotary-gpt": ("bf16", ["model.dropout=0.1", "trainer.recompute={}", "data.val.limit_batches=2"]),
}


def outputs(family, model, data):
    if family == "punctuation":
        assert len(model.punctuate("one two three").split()) == 3
        return torch.tensor(list(model.evaluate(data)["support"].values()))
    if family == "rotary-gpt":
        completions = model.generate(["a", "bcd"], 3, top_k=5, top_p=0.9, seed=0)
        assert all(completion.tokens for completion in completions)
        return model.logits("abcde").float().cpu()
    assert [each.error for each in model.transcribe(data)] == [None] * 8
    return (model.encode if family == "transducer" else model.log_probs)(data.with_suffix(".wav"))


@pytest.mark.slow
@pytest.mark.parametrize("family", RUNS)
def test_train_validate_resume_and_infer(gpu, tiny, tmp_path, family):
    (config, overrides, flags), (precision, more) = tiny(family), RUNS[family]
    flags |= {
        "val": flags["train"],
        "out": tmp_path,
        "log_every": 1,
        "precision": precision,
        "profile_step": 0,
    }
    with gpu.installed():
        for steps in (1, 2):
            run = halfstep.train(config, overrides + more, **flags | {"device": "cuda", "max_steps": steps})
    rows = metric_rows(run.folder)
    assert [(row["step"], row["skipped_steps"]) for row in rows] == [(1, 0), (2, 0)]
    assert math.isfinite(run.metrics["val_loss"]) and rows[1]["peak_memory_bytes"] > 0
    if family == "pretraining":
        return
    expected = outputs(family, halfstep.load(run.model, device="cpu"), flags["train"])
    with gpu.installed():
        if gpu.seen:
            gpu.seen.clear()
        found = outputs(family, halfstep.load(run.model, device="cuda", precision=precision), flags["train"])
    assert relative_error(found, expected) < 0.03
    assert gpu.seen is None or (gpu.seen["cuda:0"] and not gpu.seen["cuDNN attention"])


def test_profile(gpu, tiny, tmp_path):
    config, overrides, flags = tiny("jasper")
    with gpu.installed():
        (run,) = halfstep.profile(config, overrides, steps=1, **flags, out=tmp_path, device="cuda")
    assert run.tflops > 0 and run.phases["backward"] > 0
    assert gpu.seen or run.top_ops  # mocks have no kernels to time


@pytest.mark.slow
@pytest.mark.cuda
def test_compiled_gpt(tiny, tmp_path):
    config, overrides, flags = tiny("rotary-gpt")
    flags |= {"out": tmp_path, "log_every": 1, "device": "cuda", "compile": True, "profile_step": 0}
    run = halfstep.train(config, overrides, **flags)
    assert metric_rows(run.folder)[0]["loss"] == pytest.approx(on_the_cpu(tiny, "rotary-gpt").loss, rel=0.02)


def test_a_gates_gradient_is_summed_exactly(gpu):
    with gpu.installed():
        x, gains = (
            torch.ones(1000, 8, device="cuda").bfloat16(),
            torch.ones(1, 8, device="cuda").requires_grad_(),
        )
        gate(x, PackedLayout([1000], "cuda"), lambda _: gains).sum().backward()
        assert gains.grad.tolist() == [[1000] * 8]


MISUSES = {
    "one device": (PackedLayout, "on_device", lambda self, array: torch.from_numpy(array)),
    "to a CPU kernel|to numpy": (backend, "BACKENDS", {"cpu": lambda x, module: True}),
    "'cuda' generator": (torch, "zeros_like", lambda x: x.clone().normal_(generator=torch.Generator())),
    "can't convert": (PackedLayout, "counts", lambda self, x: x.numpy()),
    "before it has arrived": (PackedLayout, "counts", lambda self, x: x.to("cpu", non_blocking=True)),
}


@pytest.mark.parametrize("message", MISUSES)
def test_the_mock_refuses_what_cuda_would(tiny, monkeypatch, message):
    monkeypatch.setattr(*MISUSES[message])
    with MockGpus(1).installed(), pytest.raises((RuntimeError, TypeError, AssertionError), match=message):
        first_step(tiny, "jasper", "cuda")


def test_the_mock_sees_hidden_waits():
    with MockGpus(1).installed() as gpus:
        x = torch.ones(3).to("cuda", non_blocking=True)
        assert x.sum() > 0 and x[x > 0].is_cuda and x[torch.tensor([0, 1])].is_cuda
    assert (gpus.seen["reads"], gpus.seen["waits"]) == (2, 2)


@pytest.mark.slow
@pytest.mark.parametrize("durations", [(), (0, 1, 2, 4)])
@pytest.mark.parametrize("predictor", ["lstm", "stateless"])
def test_a_transducer_decodes_alike_with_few_reads(gpu, durations, predictor):
    config = TransducerConfig(
        durations=durations, predictor=predictor, predictor_width=8, joint_width=8, max_symbols=3
    )
    initialize(head := TransducerHead(config, 8, 5).eval(), 0)
    head.out.weight.data *= 20
    head.out.bias.data[5] += 6
    frames = torch.randn(2, 100, 8, generator=torch.Generator().manual_seed(0))

    def decode(device):
        hypotheses, decoder = [Hypothesis() for _ in range(3)], GreedyTransducerDecoder(head.to(device))
        for chunk in frames:
            decoder.extend(hypotheses, to_device(chunk, device), PackedLayout([60, 1, 39], device))
        return hypotheses

    expected = decode("cpu")
    with gpu.installed():
        found = decode("cuda")
    for ours, theirs in zip(found, expected, strict=True):
        assert (ours.tokens, ours.starts, ours.ends) == (theirs.tokens, theirs.starts, theirs.ends)
        assert ours.probabilities == pytest.approx(theirs.probabilities, rel=1e-3)
    assert len(set(expected[0].tokens)) > 1 and len(set(expected[0].starts)) < 120
    assert not gpu.seen or gpu.seen["reads"] <= (120 + len(expected[0].tokens)) / 16 + 2


@pytest.mark.parametrize("edges", ["reflect", "zeros"])
def test_features_with_dither_equal_the_cpus(gpu, edges):
    features = MelFeatures(FeatureConfig(edges=edges, dither=0.01, normalize="none"))
    waves = [torch.randn(size, generator=torch.Generator().manual_seed(size)) for size in (1600, 3, 900, 257)]
    torch.manual_seed(0)
    expected = features.packed(waves)[0]
    with gpu.installed():
        torch.manual_seed(0)
        assert relative_error(features.to("cuda").packed(waves)[0].cpu(), expected) < 1e-5
