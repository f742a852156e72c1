"""The rules on made-up measurements, and whole runs with slowdowns too large for noise to hide."""

import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import halfstep
from halfstep.data.audio import loader
from halfstep.engine import diagnostics
from halfstep.observe import advice
from halfstep.observe.metrics import MetricLog
from halfstep.observe.record import read_record
from halfstep.observe.speed import SpeedWindow, StepTiming
from halfstep.tasks.asr.task import AsrTask

BATCH = advice.BatchSetting("--batch-size ", 8)


def cost(seconds=1.0, waiting=0.0, compute=0.9, flops=1e9):
    """Returns the timing of ten steps."""
    phases = {"data": waiting, "forward": compute / 3, "backward": 2 * compute / 3, "optimizer": 0.04}
    return StepTiming(10, seconds, waiting, 100, flops, flops, phases)


def test_healthy_measurements_get_no_advice():
    healthy = cost(waiting=0.02)
    assert not any(
        [
            advice.waiting_for_data(healthy, 1),
            advice.logging_too_often(healthy, 0.002, 1),
            advice.slow_precision(advice.saved_share(healthy, 0.9), "fp32", "bf16", 0.9),
            advice.too_many_threads(healthy, 4, 2, 2, 1.3),
            advice.small_batches(healthy, BATCH, 1, 0.85),
            # Twice the time for twice the work, and a process without any.
            advice.slow_process([cost(compute=0.45, flops=5e8), healthy, cost(compute=0, flops=0)], "abc", 3),
            advice.validating_too_often(healthy, 3, 1, 400),
            advice.saving_too_often(healthy, 5, 6000, "minutes", 10),
        ]
    )


def test_each_finding_has_its_cost_and_its_remedy():
    found = [
        advice.waiting_for_data(cost(waiting=0.5, compute=0.45), 2),
        advice.logging_too_often(cost(), 0.025, 1),
        advice.slow_precision(advice.saved_share(cost(), 0.25), "fp16", "fp32", 0.25),
        advice.too_many_threads(cost(), 32, 2, 2, 0.5),
        advice.small_batches(cost(), BATCH, 8, 0.5),
        advice.slow_process([cost(compute=0.3), cost(compute=0.3), cost()], ["a", "a", "b"], 3),
        advice.validating_too_often(cost(), 0.9, 0.1, 10),
        advice.saving_too_often(cost(), 0.1, 1, "output.save_every_steps", 1),
    ]
    assert [(each.name, round(each.cost, 3), each.cure) for each in found] == [
        ("data", 0.5, "--workers 6"),
        ("logging", 0.2, "--log-every 50"),
        ("precision", 0.675, "--precision fp32"),
        ("threads", 0.45, "--threads 2"),
        ("batch", 0.45, "--batch-size 32 --accumulate 2"),
        ("slow-process", 0.6, "--devices 2"),
        ("validation", 0.5, "--val-every 200"),
        ("checkpoints", 0.5, "output.save_every_steps=50"),
    ]
    assert "process 2 on b" in found[5].text


def test_fewer_devices_are_advised_only_where_they_are_faster():
    costs = [cost(), *[cost(compute=0.55)] * 7]
    assert advice.slow_process(costs, "a" * 8, 8).cure == ""  # 7 devices would take two turns
    found = advice.slow_process(costs, "a" * 8, 56)
    assert found.cure == "--devices 7" and "CUDA_VISIBLE_DEVICES" in found.text


@given(st.floats(1e-4, 100), st.floats(1e-4, 100), st.integers(1, 1000))
def test_an_interval_that_follows_the_advice_gets_none(step, pause, every):
    steps = cost(seconds=10 * step)
    for rule in (
        lambda every: advice.logging_too_often(steps, pause, every),
        lambda every: advice.validating_too_often(steps, pause, pause, every),
        lambda every: advice.saving_too_often(steps, pause, every, "key ", every),
    ):
        if finding := rule(every):
            assert rule(int(finding.cure.split()[-1].lstrip("="))) is None


def test_the_window_slides_and_leaves_out_start_up():
    window = SpeedWindow(2)
    window.add(cost(seconds=50), is_typical=False)
    assert window.total().seconds == 50
    for seconds, is_typical in [(1, True), (2, True), (70, False), (4, True)]:
        window.add(cost(seconds=seconds), is_typical)
    assert window.total().seconds == 6


def slowed(monkeypatch, owner, name, seconds):
    """Makes each call seem longer by advancing the clock. Other threads really sleep: they are waited for."""
    original, clock, skipped = getattr(owner, name), time.perf_counter, [0.0]

    def call(*args):
        if threading.current_thread() is threading.main_thread():
            skipped[0] += seconds(*args)
        else:
            time.sleep(seconds(*args))
        return original(*args)

    monkeypatch.setattr(time, "perf_counter", lambda: clock() + skipped[0])
    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(
    ("name", "owner", "method", "seconds", "flags"),
    [
        ("data", loader, "load_clip", 0.05, {"val": None, "val_every": 100}),
        ("logging", MetricLog, "write", 0.1, {"val_every": 100}),
        ("validation", AsrTask, "score", 0.3, {"val_every": 1}),
        ("checkpoints", AsrTask, "save", 0.3, {"val_every": 1}),
    ],
)
def test_a_run_names_what_holds_it_up_once(train, monkeypatch, said, name, owner, method, seconds, flags):
    slowed(monkeypatch, owner, method, lambda *_: seconds)
    finding = {each.name: each for each in read_record(train(max_steps=5, **flags).folder).advice}[name]
    assert said.text.count(advice.advice_line(finding)) == 1


def profile_advice(tones, tmp_path, **flags):
    [run] = halfstep.profile(tones / "tiny.yaml", train=tones / "train.json", out=tmp_path, steps=2, **flags)
    return {finding.name: finding.cure for finding in run.advice}


@pytest.mark.slow
def test_a_slow_type_is_found_by_trying_the_other(tones, tmp_path, monkeypatch):
    slowed(monkeypatch, AsrTask, "loss", lambda task, batch, dtype: 0.25 * (dtype.itemsize == 8))
    assert profile_advice(tones, tmp_path, precision="fp64")["precision"] in (
        "--precision fp32",
        "--precision bf16",
    )


@pytest.mark.slow
def test_more_threads_than_cores_are_found_by_trying_fewer(tones, tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "cores_per_process", lambda world: 1)
    slowed(monkeypatch, AsrTask, "loss", lambda *_: 0.25 * (diagnostics.torch.get_num_threads() > 1))
    assert profile_advice(tones, tmp_path, threads=2)["threads"] == "--threads 1"


@pytest.mark.slow
def test_a_fixed_cost_for_each_batch_asks_for_larger_ones(tones, tmp_path, monkeypatch):
    slowed(monkeypatch, AsrTask, "loss", lambda *_: 0.15)
    assert profile_advice(tones, tmp_path, threads=1, batch_size=2)["batch"] == "--batch-size 8"


def test_communication_is_judged_by_the_rank_that_waits_least():
    def timing(seconds):
        return StepTiming(10, 1.0, 0.0, 100, 1e9, 1e9, {"communication": seconds})

    assert advice.much_communication([timing(0.65), timing(0.05)], "Why.", "--devices 1") is None
    found = advice.much_communication([timing(0.7), timing(0.65)], "Why.", "--devices 1")
    assert (found.name, found.cost, found.cure) == ("communication", 0.65, "--devices 1")
