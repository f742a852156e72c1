"""The scripts that count a GPU's work, and that check one."""

import sys

import gpu_check
import pytest
import torch
from reference_costs import Counting, step_costs

WORKER = """
import json, os, sys, time
log = open(sys.argv[1], "a+", buffering=1)
log.seek(0)
states = {name: entry["state"] for name, entry in map(json.loads, log)}
def write(name, state): print(json.dumps([name, {"state": state, "detail": ""}]), file=log)
names = [name for name in ["crashes", "passes"] if states.get(name, "not run") == "not run"]
for name in names: write(name, "not run")
for name in names:
    write(name, "running")
    if name == "crashes": sys.exit("an illegal memory access")
    write(name, "pass")
"""


def test_a_crash_hides_no_other_check(tmp_path):
    log = gpu_check.Log(tmp_path / "tests.jsonl")
    gpu_check.supervise([sys.executable, "-c", WORKER, str(log.path)], log, 300)
    lines = list(gpu_check.report(log.read(), {}, {}, on_cpu=True))
    assert lines[0].endswith("1 FAIL, 1 pass")
    assert lines[-2:] == [
        "| `crashes` | FAIL: the process ended with status 1: an illegal memory access |",
        "| `passes` | pass |",
    ]


def test_a_hang_is_cut_short(tmp_path):
    log = gpu_check.Log(tmp_path / "tests.jsonl")
    gpu_check.supervise([sys.executable, "-c", "import time; time.sleep(600)"], log, 0.3)
    assert log.named("FAIL") == ["start-up"]


def test_without_a_gpu_the_check_fails_and_says_why(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["gpu_check.py"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="FLAGS=--cpu"):
        gpu_check.main()


def test_calls_and_bytes_are_counted():
    a, b = torch.empty(2, 3, device="meta"), torch.empty(4, 3, device="meta")
    with Counting() as counting:
        (a @ b.T).relu().view(-1) + torch.ones(1).to("meta").expand(8)
    costs = counting.costs
    assert dict(costs.bytes) == {"mm": 4 * (6 + 12 + 8), "relu": 4 * 16, "add": 4 * 17}
    assert (costs.calls.total(), costs.flops, costs.copies, costs.waits) == (3, 48, 1, 1)


def test_a_step_is_counted(tmp_path):
    costs, needed = step_costs("punctuation", tmp_path, "bf16", is_tiny=True)
    assert (costs.reads, costs.waits) == (1, 0) and needed < costs.flops < 2 * needed
    assert costs.calls["attention"] == costs.calls["attention_backward"] > 0
