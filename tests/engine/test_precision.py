import json
import math

import pytest
import torch
from helpers import assert_same_weights, metric_rows, relative_error, weights_of

import halfstep
from halfstep.engine import precision
from halfstep.engine.precision import LossScale, choose_precision
from halfstep.engine.task import Loss
from halfstep.engine.trainer import Trainer
from halfstep.kernels import backend
from halfstep.kernels.cpu import machine
from halfstep.kernels.devices import fast_fp32
from halfstep.nn import transformer
from halfstep.nn.weights import initialize
from halfstep.tasks.asr.config import AsrModelConfig
from halfstep.tasks.asr.model import AsrNetwork
from halfstep.tasks.asr.task import AsrTask

CONFORMER = ("~model.encoder", "model.encoder={kind: conformer, layers: 2, width: 16, heads: 2, kernel: 5}")
NO_CONFORMER_DROPOUT = (
    *CONFORMER,
    "model.encoder.dropout=0",
    "model.encoder.input_dropout=0",
    "optimizer.lr=0.002",
)


@pytest.mark.parametrize(
    ("hardware", "expected"),
    [
        ("plain cpu", ["fp32", "fp32", "fp32"]),
        ("bf16 cpu", ["bf16", "bf16", "bf16"]),
        ((6, 1), ["fp32", "fp32", "fp32"]),
        ((7, 5), ["fp16", "fp16", "fp16"]),
        ((8, 0), ["bf16", "bf16", "fp16"]),
    ],
)
def test_a_preferred_dtype_is_followed_only_where_it_is_fast(monkeypatch, said, hardware, expected):
    monkeypatch.setattr(machine, "has_fast_bf16", lambda: hardware == "bf16 cpu")
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: hardware)
    monkeypatch.setattr(precision, "device_name", str)
    device = torch.device("cpu" if isinstance(hardware, str) else "cuda")
    assert [
        choose_precision(preference, device).name for preference in ("auto", "prefer-bf16", "prefer-fp16")
    ] == expected
    assert not said.text
    assert choose_precision("fp16", device).name == "fp16" and ("no fast fp16" in said.text) == (
        "fp16" not in expected
    )


@pytest.mark.slow
def test_a_resumed_run_keeps_its_precision(train, monkeypatch):
    for is_fast, steps in [(False, 1), (True, 2)]:
        monkeypatch.setattr(machine, "has_fast_bf16", lambda is_fast=is_fast: is_fast)
        assert train(precision="auto", max_steps=steps).precision == "fp32"
    assert train(precision="auto", max_steps=1, out="new").precision == "bf16"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["bf16", "fp16"])
@pytest.mark.parametrize("model", [("model.encoder.blocks.1.dropout=0",), NO_CONFORMER_DROPOUT])
def test_sixteen_bits_follow_fp32(train, name, model):
    """Dropout is off, because the fp16 reference implementation draws other masks."""
    runs = [train(*model, precision=each, max_steps=20, out=each) for each in ("fp32", name)]
    exact, rounded = ([row["loss"] for row in metric_rows(run.folder)] for run in runs)
    assert exact[-1] < exact[0] / 2 and rounded != exact and rounded == pytest.approx(exact, rel=0.05)
    assert {weight.dtype for weight in weights_of(runs[1].model).values()} == {torch.float32}


def textbook_attention(qkv, layout, heads, context, relative, rate):
    q, k, v = qkv.unflatten(1, (3, heads, -1)).permute(1, 2, 0, 3)
    return ((q @ k.mT / q.shape[2] ** 0.5).softmax(2) @ v).transpose(0, 1).flatten(1)


@pytest.mark.parametrize("positions", ["relative", "absolute"])
def test_a_conformer_that_overflows_under_autocast_follows_fp32(monkeypatch, positions):
    torch.manual_seed(0)
    encoder = {"kind": "conformer", "layers": 2, "width": 32, "kernel": 5, "positions": positions}
    network = AsrNetwork(AsrModelConfig(encoder=encoder), 9).eval()
    initialize(network, seed=0)
    for layer in network.encoder.layers:
        layer.attention.query.weight.data *= 600
        layer.attention.key.weight.data *= 600
    features, layout = network.features.packed([torch.randn(16000)])
    exact, half = (network.log_probs(features, layout, dtype)[0] for dtype in (torch.float32, torch.float16))
    assert relative_error(half, exact) < 5e-3
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(half[:, 0].mean(), network.parameters()))

    monkeypatch.setattr(transformer, "attention", textbook_attention)
    with backend.forced(backend.REFERENCE):
        assert network.log_probs(features, layout)[0].isfinite().all()
        with torch.autocast("cpu", torch.float16):
            assert network.log_probs(features, layout)[0].isnan().any()


def test_subsampling_of_unnormalized_features_stays_accurate_in_bf16():
    """Their mean is far from zero, so rounding them to bf16 would lose most of what varies."""
    torch.manual_seed(0)
    network = AsrNetwork(AsrModelConfig(encoder={"kind": "conformer", "layers": 1, "width": 32}), 9)
    initialize(network, seed=0)
    subsampling = network.encoder.subsampling
    first = subsampling.stages[0].conv.weight.data
    first -= first.mean((2, 3), keepdim=True)  # edge detectors, as training makes them
    features, layout = torch.randn(200, 64) * 0.1 - 12, network.features.packed([torch.zeros(32000)])[1]
    exact = subsampling(features, layout, torch.float32)[0]
    error = relative_error(subsampling(features, layout, torch.bfloat16)[0], exact)
    assert error < 5e-3 and error < relative_error(
        subsampling(features.bfloat16().float(), layout, torch.float32)[0], exact
    )


@pytest.mark.slow
def test_a_loss_scale_that_is_too_high_drops_quietly_and_is_resumed(train, said):
    settings = ("schedule={name: constant, warmup_steps: 0}", f"trainer.loss_scale={2**40}")
    train(*settings, precision="fp16", max_steps=3)
    run = train(*settings, precision="fp16", max_steps=6)
    assert (
        metric_rows(run.folder)[-1]["skipped_steps"] == 0
        and 1 < metric_rows(run.folder)[-1]["loss_scale"] < 2**20
        and "not finite" not in said.text
    )
    assert_same_weights(run.model, train(*settings, precision="fp16", max_steps=6, out="unbroken").model)


def test_the_loss_scale_grows_after_many_good_steps():
    scale = LossScale(8.0, is_dynamic=True)
    for _ in range(2000):
        scale.after_good_step(scale.value)
    assert scale.value == 32


def spoil_steps(monkeypatch, is_corrupted):
    calls, loss = iter(range(1000)), AsrTask.loss  # the memory trial comes before step 1
    monkeypatch.setattr(
        AsrTask,
        "loss",
        lambda *args: Loss(loss(*args).total * (math.nan if is_corrupted(next(calls)) else 1)),
    )


def test_a_step_that_is_not_finite_leaves_no_trace(train, monkeypatch, said):
    settings = ("schedule={name: constant, warmup_steps: 0}",)
    before = train(*settings, max_steps=3, out="before")
    spoil_steps(monkeypatch, lambda step: step == 4)
    run = train(*settings, max_steps=4)
    assert_same_weights(before.model, run.model)
    states = [(each.folder / "checkpoints/last/optimizer.safetensors").read_bytes() for each in (before, run)]
    assert states[0] == states[1]
    assert metric_rows(run.folder)[-1]["skipped_steps"] == 1 and "step 4 was not finite" in said.text


@pytest.mark.slow
def test_a_run_that_stays_not_finite_stops_and_says_where(train, monkeypatch, tmp_path):
    steps, step = iter(range(1, 1000)), Trainer.step

    def diverge_at_step_7(trainer, *args):
        if next(steps) == 7:
            trainer.model.encoder.layers[1].conv.expand.weight.data *= 1e6
        return step(trainer, *args)

    monkeypatch.setattr(Trainer, "step", diverge_at_step_7)
    message = r"(?s)up to step 26.*encoder\.layers\.1\.conv\.expand.*bf16 or fp32.*train\.json, line"
    with pytest.raises(halfstep.TrainingError, match=message):
        train(*CONFORMER, precision="fp16", max_steps=100)
    assert json.loads((tmp_path / "run/checkpoints/last/progress.json").read_text())["progress"]["step"] == 6


def test_a_short_run_without_one_good_step_fails(train, monkeypatch):
    spoil_steps(monkeypatch, lambda step: True)
    with pytest.raises(halfstep.TrainingError, match="overflow is in the loss"):
        train(max_steps=2)


def test_weights_that_overflowed_are_never_saved(train, tmp_path):
    with pytest.raises(halfstep.TrainingError, match="not saved"):
        train("optimizer={name: sgd, lr: 3e38, weight_decay: 100}", max_steps=1)
    assert not list(tmp_path.rglob("*.safetensors"))


def test_a_model_whose_validation_is_not_finite_is_neither_saved_nor_published(train, tmp_path, said):
    with pytest.raises(halfstep.TrainingError, match="final model gives NaN"):
        train("optimizer.lr=1e30", max_steps=1)
    assert "validation after step 1 is not finite" in said.text and not list(tmp_path.rglob("*.safetensors"))


def test_tf32_is_switched_on_for_a_while_only():
    with fast_fp32(torch.device("cuda")):
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
        assert torch.get_float32_matmul_precision() == "high"  # as torch.compile asks for it
    assert torch.get_float32_matmul_precision() == "highest" and not torch.backends.cuda.matmul.allow_tf32


def test_tf32_stays_on_until_its_last_user_leaves():
    first, second = fast_fp32(torch.device("cuda")), fast_fp32(torch.device("cuda"))
    first.__enter__(), second.__enter__(), first.__exit__(None, None, None)  # as two threads overlap
    assert torch.backends.cuda.matmul.allow_tf32
    second.__exit__(None, None, None)
    assert not torch.backends.cuda.matmul.allow_tf32


def test_a_run_can_validate_in_its_own_precision(train):
    exact, own = (
        train(f"trainer.val_in_precision={on}", precision="bf16", max_steps=1, out=on).metrics["val_loss"]
        for on in ("false", "true")
    )
    assert own != exact and own == pytest.approx(exact, rel=0.02)
