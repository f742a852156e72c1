import csv
import io
import json
import os
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from rich.console import Console
from tensorboardX import SummaryWriter
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import halfstep
from halfstep.kernels import backend
from halfstep.nn.weights import initialize
from halfstep.observe.profile import Profiler, trace
from halfstep.observe.profile.modules import folded_names
from halfstep.observe.profile.tables import module_table, op_table
from halfstep.phases import PhaseClock, phase
from halfstep.tasks.asr.config import AsrModelConfig
from halfstep.tasks.asr.model import AsrNetwork

CPU = torch.device("cpu")
ENCODERS = {
    "jasper": {"blocks": [{"channels": 16, "kernel": 5, "repeat": 2, "separable": True, "dropout": 0.1}] * 2},
    "conformer": {"kind": "conformer", "layers": 2, "width": 16, "heads": 2, "kernel": 5},
}


def record(model, step, steps=1):
    profiler = Profiler(model, CPU)
    with PhaseClock(CPU).running():
        for _ in range(steps):
            with profiler.recording():
                step()
    return profiler.result(steps)


def speech_step(kind, dtype=torch.float32):
    torch.manual_seed(0)
    model = AsrNetwork(AsrModelConfig(features={"mels": 20}, encoder=ENCODERS[kind]), 5)
    initialize(model, seed=0)
    waves, optimizer = [torch.randn(9000), torch.randn(5000)], torch.optim.AdamW(model.parameters())

    def step():
        with phase("forward"):
            with phase("features"):
                features = model.features.packed(waves)
            loss = model.log_probs(*features, dtype)[0].cos().sum()
        with phase("backward"):
            loss.backward()
        with phase("optimizer"):
            optimizer.step()
            optimizer.zero_grad()

    return model, step


@pytest.fixture(scope="module")
def profile():
    return record(*speech_step("conformer"), steps=2)


def flops_of(op):
    return round((op.flops_per_second or 0) * op.seconds)


def flops_by_module(profile, phase):
    totals = defaultdict(int)
    for op in profile.ops:
        if op.phase == phase and op.flops_per_second:
            totals[op.module] += flops_of(op)
    return totals


@pytest.mark.parametrize("kind", ENCODERS)
def test_recording_changes_no_bit_and_leaves_no_hook(kind):
    results = []
    for is_recorded in (False, True):
        model, step = speech_step(kind)
        with Profiler(model, CPU).recording() if is_recorded else nullcontext():
            step()
        step()
        results.append([*model.state_dict().values(), torch.get_rng_state()])
        assert not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())
    assert all(map(torch.equal, *results))


def test_a_step_that_fails_leaves_nothing_behind():
    model = nn.Sequential(nn.Linear(3, 3))
    with pytest.raises(RuntimeError, match="shapes"), Profiler(model, CPU).recording():
        model(torch.ones(2, 4))
    assert not (model[0]._forward_hooks or model[0]._forward_pre_hooks or torch.autograd._profiler_enabled())


def test_gives_way_to_another_profiler(said):
    model = nn.Sequential(nn.Linear(3, 3))
    with torch.profiler.profile() as other:
        assert record(model, lambda: model(torch.ones(2, 3)), steps=2) is None
    assert said.text.count("another PyTorch profiler is running") == 1
    assert [event.name for event in other.events()].count("aten::linear") == 2


def test_gives_way_to_a_profiler_that_is_warming_up():
    model = nn.Sequential(nn.Linear(3, 3))
    with torch.profiler.profile(schedule=torch.profiler.schedule(wait=0, warmup=1, active=1)) as other:
        assert record(model, lambda: model(torch.ones(2, 3))) is None
        other.step()
        model(torch.ones(2, 3))
    assert "aten::linear" in [event.name for event in other.events()]
    assert record(model, lambda: model(torch.ones(2, 3))).flops == 36


@pytest.mark.slow
def test_prints_nothing():
    """It runs in its own process, because Kineto reads its settings once."""
    code = """
import torch
from halfstep.observe.profile import Profiler
profiler = Profiler(torch.nn.Identity(), torch.device("cpu"))
with profiler.recording():
    torch.ones(2)
assert profiler.result(1).ops[0].name == "aten::ones"
"""
    environment = {name: value for name, value in os.environ.items() if name != "KINETO_LOG_LEVEL"}
    done = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


@pytest.mark.skipif(backend.in_use() == backend.REFERENCE, reason="needs the compiled kernels")
def test_our_kernels_show_by_name_with_their_module_and_type():
    profile = record(*speech_step("jasper", torch.bfloat16), steps=2)
    ops = {op.name: op for op in profile.ops if op.dtype == "bf16"}
    for name, direction in {"depthwise": "forward", "depthwise_backward": "backward"}.items():
        op = ops[f"halfstep::{name}"]
        assert (op.module, op.phase, op.calls) == ("encoder.blocks.*.layers.*.depthwise", direction, 4)
    assert flops_of(ops["halfstep::depthwise"]) == 2 * (56 + 31) * 5 * (20 + 3 * 16)
    assert ops["halfstep::activate"].flops_per_second is None
    assert {op.module for op in profile.ops if op.name == "halfstep::filtered_spectrum"} == {"(features)"}


def test_no_time_is_lost_or_counted_twice(profile):
    assert sum(module.share for module in profile.modules if module.depth == 0) == pytest.approx(1)
    assert 0 < sum(op.share for op in profile.ops) < 1
    seconds = [op.seconds for op in profile.ops]
    assert seconds == sorted(seconds, reverse=True) and seconds[-1] > 0
    assert {op.module for op in profile.ops if op.phase == "optimizer"} == {"(optimizer)"}
    for module in profile.modules:
        own = [op.seconds for op in profile.ops if f"{op.module}.".startswith(f"{module.name}.")]
        assert sum(own) <= module.seconds


def test_a_slow_backward_pass_is_charged_to_the_module_that_caused_it():
    class Wait(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: time.sleep(0.05) or grad)

    class Slow(nn.Module):
        def forward(self, x):
            return Wait.apply(x)

    model = nn.Sequential(nn.Linear(3, 3), Slow(), nn.Tanh())
    modules = {
        each.name: each for each in record(model, lambda: model(torch.ones(3)).sum().backward()).modules
    }
    assert modules["1"].backward_seconds >= 0.05


def test_backward_work_belongs_to_the_module_of_its_forward_pass():
    model = nn.ModuleDict({"a": nn.Linear(3, 5), "b": nn.Linear(5, 7), "c": nn.Linear(7, 11)})

    def step():
        for _ in range(2):
            model.c(model.b(model.a(torch.ones(2, 3)).relu_())).sum().backward()

    profile = record(model, step)
    assert flops_by_module(profile, "forward") == {"a": 8 * 15, "b": 8 * 35, "c": 8 * 77}
    assert flops_by_module(profile, "backward") == {"a": 8 * 15, "b": 16 * 35, "c": 16 * 77}
    accumulated = {op.module: op.calls for op in profile.ops if op.name == "aten::add_"}
    assert accumulated == {"a": 2, "b": 2, "c": 2}


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_counts_as_recomputed(reentrant):
    model = nn.ModuleDict({"a": nn.Sequential(nn.Linear(3, 5), nn.Tanh())})
    x = torch.ones(2, 3, requires_grad=True)
    profile = record(model, lambda: checkpoint(model.a, x, use_reentrant=reentrant).sum().backward())
    assert (profile.flops, profile.recomputed_flops) == (4 * 60, 60)
    assert flops_by_module(profile, "backward") == {"a.0": 3 * 60}


def assert_counts_as_pytorch_does(function, *shapes):
    """Each input's gradient costs what the forward pass does."""
    inputs = [torch.ones(shape, requires_grad=True) for shape in shapes]
    with FlopCounterMode(display=False) as counter:
        function(*inputs)
    profile = record(nn.Identity(), lambda: function(*inputs).sum().backward())
    assert profile.flops == 3 * counter.get_total_flops() > 0


@pytest.mark.slow
@given(*[st.integers(1, 3)] * 6, st.booleans())
def test_flops_of_convolutions(axes, kernel, stride, padding, dilation, groups, transposed):
    convolve = getattr(F, f"conv{'_transpose' * transposed}{axes}d")
    settings = {"stride": stride, "padding": padding - 1, "dilation": dilation, "groups": groups}
    weight = (2 * groups, 3) if transposed else (3 * groups, 2)
    shapes = (2, 2 * groups, *(9, 8, 7)[:axes]), (*weight, *[kernel] * axes)
    assert_counts_as_pytorch_does(lambda x, weight: convolve(x, weight, **settings), *shapes)


def test_flops_of_matmuls():
    assert_counts_as_pytorch_does(torch.matmul, (2, 3, 4, 5), (3, 5, 6))
    assert_counts_as_pytorch_does(F.linear, (2, 3, 4), (5, 4), (5,))
    assert_counts_as_pytorch_does(torch.baddbmm, (2, 3, 5), (2, 3, 4), (2, 4, 5))
    assert_counts_as_pytorch_does(lambda a, b: torch.einsum("bij,kj->bik", a, b), (2, 3, 4), (5, 4))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(5, 9), (9, 5)])
def test_flops_of_fused_attention(causal, queries, keys):
    q, k = (torch.ones(2, 3, length, 8, requires_grad=True) for length in (queries, keys))
    profile = record(
        nn.Identity(), lambda: F.scaled_dot_product_attention(q, k, k, is_causal=causal).sum().backward()
    )
    matmul = 2 * 6 * 8 * int(torch.ones(queries, keys).tril(0 if causal else keys).sum())
    assert (profile.flops, profile.recomputed_flops) == (7 * matmul, matmul)


def test_only_repeated_layers_are_folded():
    mixed = nn.Sequential(nn.Embedding(2, 2), nn.Linear(2, 2), nn.ReLU(), nn.Linear(2, 2), nn.ReLU())
    model = nn.ModuleDict(
        {"mixed": mixed, "conv1": nn.ModuleList(nn.Sequential(nn.ReLU()) for _ in range(2))}
    )
    assert set(folded_names(model).values()) == {
        *["", "mixed", "mixed.0", "mixed.*Linear", "mixed.*ReLU", "conv1", "conv1.*", "conv1.*.*"]
    }


def assert_nested(events):
    by_thread = defaultdict(list)
    for event in events:
        ends, end = by_thread[event["pid"], event["tid"]], event["ts"] + event["dur"]
        while ends and ends[-1] <= event["ts"]:
            ends.pop()
        assert event["dur"] >= 0 and end <= min(ends, default=end)
        ends.append(end)


@pytest.mark.parametrize("most", [trace.MAX_SPANS, 300])
def test_the_trace_nests_and_is_bounded(profile, tmp_path, monkeypatch, most):
    monkeypatch.setattr(trace, "MAX_SPANS", most)
    profile.write(tmp_path / "new")
    written = json.loads((tmp_path / "new" / "trace.json").read_text())
    events = [event for event in written["traceEvents"] if event["ph"] == "X"]
    assert_nested(events)
    assert len(events) <= most and bool(written["otherData"]["short_spans_left_out"]) == (most == 300)
    names = {(event["cat"], event["name"]) for event in events}
    assert {("phase", "backward"), ("phase", "features"), ("module", "encoder.layers.1")} <= names
    assert {"backward", "operation"} <= {kind for kind, _ in names}


def test_the_csv_files_hold_every_row(profile, tmp_path):
    profile.write(tmp_path)
    for name, expected in {"ops": profile.ops, "modules": profile.modules}.items():
        rows = list(csv.DictReader((tmp_path / f"{name}.csv").read_text().splitlines()))
        assert [row["name"] for row in rows] == [each.name for each in expected]
        assert [float(row["seconds"]) for row in rows] == pytest.approx(
            [e.seconds for e in expected], rel=1e-5
        )


def printed(table):
    console = Console(file=io.StringIO(), width=80)
    console.print(table)
    return console.file.getvalue()


def test_the_terminals_tables_are_short_and_narrow(profile):
    assert "\n  layers.* " in printed(module_table(profile.modules).for_terminal())
    model = nn.ModuleDict({"q" * 150 + "end": nn.Linear(2, 2)})
    ops = record(model, lambda: model["q" * 150 + "end"](torch.ones(2))).ops
    text = printed(op_table(ops).shortened(1, 80).for_terminal())
    assert len(text.splitlines()) == 3 + len(ops) and "…qq" in text and "qend " in text
    assert all(op.name in text for op in ops)


def test_odd_names_stay_text(tmp_path):
    name = "=SUM(A1)|[b]<i>*"
    model = nn.ModuleDict({name: nn.Linear(2, 2)})
    profile = record(model, lambda: model[name](torch.ones(2)))
    assert name in printed(op_table(profile.ops).for_terminal())
    profile.write(tmp_path)
    assert all(f"'{name}" in (tmp_path / file).read_text() for file in ("ops.csv", "modules.csv"))
    with SummaryWriter(str(tmp_path)) as writer:
        profile.to_tensorboard(writer, 3)
    events = next(tmp_path.glob("events.*")).read_bytes()
    assert b"profile/operations" in events and b"profile/modules" in events
    assert events.count(b"| =SUM(A1)&#124;&#91;b&#93;&lt;i&gt;&#42; |") >= 2


def test_a_profile_needs_none_of_pytorchs_private_profiler_queries(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_profiler_type")
    assert {"forward", "backward"} <= {op.phase for op in record(*speech_step("jasper")).ops}


@pytest.mark.slow
def test_a_language_models_profile_has_every_rank_and_the_output_layers_backward_pass(
    tmp_path, forked_workers
):
    (text := tmp_path / "text.txt").write_text("the quick brown fox jumps over a lazy dog\n" * 50)
    overrides = ["model={layers: 1, width: 16, heads: 2, context: 16}", "trainer.tensor_parallel=2"]
    [run] = halfstep.profile("shakespeare", overrides, train=text, out=tmp_path / "out", devices=2, steps=1)
    events = json.loads((run.folder / "trace.json").read_text())["traceEvents"]
    assert {event["args"]["name"] for event in events if event["name"] == "process_name"} == {
        "rank 0 host",
        "rank 1 host",
    }
    assert any("shapes" in event["args"] for event in events)
    [head] = (each for each in run.modules if each.name.endswith("output"))
    assert head.backward_seconds > 0.1 * head.forward_seconds
