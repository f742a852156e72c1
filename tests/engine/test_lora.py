import shutil

import pytest
import torch
import yaml
from helpers import assert_same_weights, metric_rows, relative_error, weights_of
from jobs import train_each
from safetensors.torch import save_file

import halfstep

CONFIG = {
    "model": {
        "encoder": dict(kind="conformer", layers=2, width=64, heads=2, kernel=3, expansion=1),
        "features": {"mels": 20},
    },
    "optimizer": {"lr": 0.003},
    "trainer": {"log_every": 1, "val_every_steps": 1, "profile_step": 0, "device": "cpu"},
    "output": {"tensorboard": False},
}
STOP = "trainer.max_time=0.001"


@pytest.fixture(scope="module")
def request_for(tones, tmp_path_factory):
    (config := tmp_path_factory.mktemp("lora") / "config.yaml").write_text(yaml.safe_dump(CONFIG))
    usual = dict(train=tones / "train.json", val=tones / "val.json", max_steps=3, batch_size=3)
    return lambda out, *overrides, **flags: (config, overrides, usual | {"out": config.parent / out} | flags)


@pytest.fixture(scope="module")
def base(request_for):
    return train_each([request_for("base", precision="fp32")], devices=1)[0].model


@pytest.fixture
def adapt(request_for, base, tmp_path):
    def run(*overrides, out="run", **flags):
        flags = {"init": base, "lora": 2, "precision": "fp32"} | flags
        return train_each([request_for(tmp_path / out, *overrides, **flags)], devices=1)[0]

    return run


def losses(run):
    return [row["loss"] for row in metric_rows(run.folder)]


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "int8"])
def test_a_quantized_base_resumes_exactly_and_is_merged_into_the_original_weights(precision, adapt, base):
    settings = (f"lora.base_precision={precision}", "lora.alpha=3", "lora.train=[out_norm]")
    adapt(*settings, STOP, out="resumed")
    run = adapt(*settings)
    assert_same_weights(adapt(*settings, out="resumed").model, run.model)
    exact = losses(adapt(*settings[1:], out="exact"))
    assert losses(run) == pytest.approx(exact, rel=0.02) and losses(run) != exact
    saved, name = weights_of(run.folder / "checkpoints" / "last"), "encoder.layers.1.attention.value."
    expected = weights_of(base)[name + "weight"] + 3 / 2 * saved[name + "lora.B"] @ saved[name + "lora.A"]
    assert relative_error(weights_of(run.model)[name + "weight"], expected) < 1e-6


@pytest.mark.slow
def test_only_the_targets_and_the_modules_to_train_change(adapt, base):
    before, after = weights_of(base), weights_of(adapt("lora.targets=[query]", "lora.train=[head]").model)
    queries = {f"encoder.layers.{number}.attention.query.weight" for number in range(2)}
    changed = {name for name in before if not torch.equal(before[name], after[name])}
    assert changed == {"head.weight", "head.bias", *queries}


@pytest.mark.slow
def test_the_head_of_a_new_vocabulary_is_trained_in_full(adapt):
    run = adapt("vocabulary.labels=[z, a, b, c, d, e, f, ' ']")
    assert {"head.weight", "head.bias"} <= weights_of(run.folder / "checkpoints" / "last").keys()
    assert halfstep.load(run.model)


@pytest.mark.slow
def test_averaging_gives_the_mean_of_the_merged_models(adapt, base, tmp_path):
    run, name = adapt("output.keep_best=3", "output.model=average"), "encoder.layers.0.conv.out."
    steps = [weights_of(folder) for folder in run.folder.glob("checkpoints/step-*")]
    change = 2 * sum(step[name + "lora.B"] @ step[name + "lora.A"] for step in steps) / 3
    for folder in (run.model, halfstep.average(run.folder, tmp_path / "mean")):
        assert (
            relative_error(weights_of(folder)[name + "weight"] - weights_of(base)[name + "weight"], change)
            < 1e-3
        )
        assert halfstep.load(folder)


@pytest.mark.slow
def test_a_base_that_has_moved_or_changed_is_reported_and_can_be_pointed_to(adapt, base, tmp_path):
    own, moved = shutil.copytree(base, tmp_path / "own"), tmp_path / "moved"
    checkpoint = adapt(STOP, init=own).folder / "checkpoints" / "last"
    own.rename(moved)
    for use in (lambda: halfstep.load(checkpoint), lambda: adapt(init=own)):
        with pytest.raises(halfstep.UserError, match=r"base model .*own, which cannot be read.*base_model"):
            use()
    (checkpoint / "base_model.txt").write_text(f"\ufeff{moved}\r\n", encoding="utf-8")
    assert adapt(init=own).finished
    weights = weights_of(moved)
    weights["encoder.layers.1.conv.out.weight"][3, 4] += 1e-4
    save_file(weights, tmp_path / "changed")
    (tmp_path / "changed").replace(moved / "model.safetensors")
    with pytest.raises(halfstep.UserError, match="whose weights have changed"):
        halfstep.load(checkpoint)


@pytest.mark.parametrize(
    ("overrides", "flags", "message"),
    [
        ((), {"init": None}, "LoRA adapts a trained model"),
        (("lora.targets=[q_proj]",), {}, r"(?s)lora.targets has 'q_proj'.*layers\.\*\.attention\.query"),
        (("lora.train=[joint]",), {}, "lora.train has 'joint'"),
        (("freeze.encoder=true",), {}, "no matrix to adapt"),
        (("trainer.fsdp=true",), {}, "model parallelism"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, flags, message, adapt):
    with pytest.raises(halfstep.UserError, match=message):
        adapt(*overrides, **flags)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "then"), [(2, 4), (2, None), (None, 2)])
def test_a_run_cannot_resume_with_other_adapters(first, then, adapt):
    adapt(STOP, lora=first)
    with pytest.raises(halfstep.UserError, match="another --out"):
        adapt(lora=then)


@pytest.mark.slow
def test_two_devices_make_the_same_run_as_one(request_for, base):
    variants = {"fp64": ((), 1e-8), "fp32": (("lora.base_precision=int8", "optimizer.name=sgd"), 1e-3)}
    runs = [
        train_each(
            [
                request_for(
                    f"{name} on {devices}", *overrides, init=base, lora=2, accumulate=3, precision=name
                )
                for name, (overrides, _) in variants.items()
            ],
            devices,
        )
        for devices in (1, 2)
    ]
    for one, two, (_, tolerance) in zip(*runs, variants.values(), strict=True):
        assert two.devices == 2 and losses(two) == pytest.approx(losses(one), rel=tolerance)
        name = "encoder.layers.0.conv.out.weight"
        assert relative_error(weights_of(two.model)[name], weights_of(one.model)[name]) < tolerance
