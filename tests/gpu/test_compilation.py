"""The Triton kernels compile for NVIDIA's GPUs, and fit in them."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
compile_kernels = pytest.importorskip("compile_kernels")


def compiled(*arguments):
    """Triton cannot compile in a process that has imported it as an interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, ROOT / "benchmarks/compile_kernels.py", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    usages = [*map(json.loads, done.stdout.splitlines())]
    assert [usage for usage in usages if usage["faults"]] == [] and not done.returncode, done.stderr
    return usages


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_every_kernel_fits_at_real_sizes(precision):
    run = partial(compiled, "trials", "largest", "--precisions", precision, "--architectures")
    with ThreadPoolExecutor() as pool:
        usages = [usage for own in pool.map(run, ["80", "90", "100"]) for usage in own]
    sources = (ROOT / "src/halfstep/kernels/triton").glob("*.py")
    kernels = {
        f"{path.stem}.{part.split('(')[0]}"
        for path in sources
        for part in path.read_text().split("@Kernel\ndef ")[1:]
    }
    assert {usage["kernel"] for usage in usages} == kernels
    assert all(usage["has_tensor_cores"] for usage in usages if usage["kernel"].startswith("attention"))


@pytest.mark.large
def test_every_launch_of_every_family_fits():
    assert compiled("--precisions", "bf16", "fp16")


def test_each_fault_is_recognized():
    usage = {"spilled": 8, "shared": 2**17, "has_matmuls": True, "has_tensor_cores": False}
    assert len(compile_kernels.faults(usage)) == 3
