"""Whole training steps on the Triton kernels, compiled and not."""

import numpy as np
import pytest
import torch
from first_steps import first_step
from helpers import assert_all_close
from reference_costs import step_costs
from synthetic_runs import FAMILIES, request
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters

import halfstep
from halfstep.engine.distributed.world import World
from halfstep.engine.setup.launch import Request
from halfstep.engine.setup.run import Checked, Setup
from halfstep.errors import UserError
from halfstep.kernels import backend
from halfstep.kernels.layout import DeviceLayout, PackedLayout
from halfstep.nn import compiling

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]
DROPOUT = {
    "quartznet": [f"model.encoder.blocks.{each}" for each in ("0.dropout=0.1", "1.kernel=7", "1.repeat=2")],
    "jasper": [],
    "conformer": [f"model.encoder.{each}dropout=0.1" for each in ("", "input_", "attention_")],
    "transducer": ["model.transducer.joint_dropout=0.1", "model.transducer.predictor_dropout=0.1"],
    "wav2vec2": ["model.encoder.dropout=0.1", "model.encoder.attention_dropout=0.1"],
    "pretraining": ["model.target_dropout=0.1"],
    "punctuation": ["model.encoder.dropout=0.1", "model.mark_head.dropout=0.1"],
    "gpt": ["model.dropout=0.1", "model.attention_dropout=0.1"],
    "rotary-gpt": ["model.dropout=0.1"],
}
FEW_CLIPS = dict.fromkeys(["quartznet", "jasper", "conformer", "transducer"], ("data.train.batch_size=2",))


def assert_same_step(step, expected, device):
    tolerance = 0.02 if device.type == "cuda" else 2e-4  # a GPU's fp32 is TF32
    assert step.loss == pytest.approx(expected.loss, rel=tolerance)
    assert_all_close([step.gradient.cpu()], [expected.gradient.cpu()], tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_equals_the_cpus_with_the_same_dropout_masks(device, tiny, family, said):
    has_own_masks = device.type == "cuda" and family == "gpt"  # PyTorch's attention draws them
    more = [*DROPOUT[family] * (not has_own_masks), *FEW_CLIPS.get(family, ())]
    expected = first_step(tiny, family, "cpu", more=more)
    with backend.forced(backend.TRITON):
        assert_same_step(first_step(tiny, family, device.type, like=expected, more=more), expected, device)
    assert "triton kernels" in said.text


@pytest.fixture
def compiler(monkeypatch):
    """Traces both passes as `torch.compile` does, and counts the programs. Generating code is too slow."""
    torch._dynamo.reset()
    counters.clear()
    counter, real = CompileCounterWithBackend("aot_eager"), torch.compile
    monkeypatch.setattr(
        torch, "compile", lambda function, dynamic, mode: real(function, backend=counter, dynamic=dynamic)
    )
    compiling._compiled.cache_clear()
    yield counter
    compiling._compiled.cache_clear()


@pytest.mark.parametrize("family", ["quartznet", "conformer", "wav2vec2", "punctuation"])
def test_compiled_layers_give_the_same_step_without_a_graph_break(device, tiny, family, compiler):
    more = [*FEW_CLIPS.get(family, ()), "trainer.accumulate=2"]
    more += ["model.encoder.blocks.1.kernel=7"] * (family == "quartznet")
    expected = first_step(tiny, family, "cpu", more=more)
    with backend.forced(backend.TRITON):
        step = first_step(tiny, family, device.type, more=[*more, "compile=true"])
    assert_same_step(step, expected, device)
    assert_all_close([each.cpu() for each in step.buffers], expected.buffers, 0.01)
    assert (compiler.frame_count, dict(counters["graph_break"])) == (1, {})


def test_one_program_serves_all_layers_and_batches_with_dropout(device, tiny, compiler, tmp_path):
    config, overrides, flags = tiny("conformer")
    more = [*DROPOUT["conformer"], "model.encoder.layers=2", "data.train.batch_size=1"]
    with backend.forced(backend.TRITON):
        run = halfstep.train(
            config, overrides + more, **flags, compile=True, device=device.type, out=tmp_path
        )
    assert (run.steps, compiler.frame_count, dict(counters["graph_break"])) == (2, 1, {})


def test_an_epoch_has_few_shapes_and_little_padding(tmp_path):
    setup = Setup(
        Request.of(*request("conformer", tmp_path, is_tiny=False)), World(), Checked(), resumes=False
    )
    task, shapes, real, padded = setup.open_data()[0], [], 0, 0
    for draw in task.train.plan.epoch():
        layout = PackedLayout([task.model.frames_for(len(wave)) for wave in task.train.load(draw).waves])
        on_device = DeviceLayout(layout)
        shapes.append(tuple(each.shape for each in vars(on_device).values()))
        real, padded = real + layout.frames, padded + len(on_device.bounds)
    assert len(set(shapes)) <= len(shapes) // 2 and padded < 1.08 * real
    sizes = {len(DeviceLayout(PackedLayout([frames])).bounds) for frames in np.arange(1000, 8000, 7)}
    assert len(sizes) <= 25


def test_without_the_kernels_compile_is_noted_and_with_recompute_refused(tiny, tmp_path, said):
    config, overrides, flags = tiny("conformer")
    compiling._note_uncompiled.cache_clear()
    halfstep.train(config, overrides, **flags, compile=True, device="cpu", out=tmp_path / "a")
    assert said.text.count("--compile has no effect") == 1
    with pytest.raises(UserError, match=r"does not work with trainer\.recompute"):
        halfstep.train(
            config, [*overrides, "trainer.recompute={}"], **flags, compile=True, out=tmp_path / "b"
        )


@pytest.mark.parametrize(
    ("family", "launches", "gigabytes"), [("conformer", 1500, 30), ("quartznet", 900, 26)]
)
def test_a_steps_launches_and_traffic(tmp_path, family, launches, gigabytes):
    pytest.importorskip("triton")
    costs, _ = step_costs(family, tmp_path, "bf16", is_tiny=False, with_kernels=True)
    assert costs.calls.total() <= launches and costs.bytes.total() <= gigabytes * 1e9
    assert (costs.reads, costs.waits) == (1, 0)
