import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from filelock import FileLock

from halfstep.kernels import backend
from halfstep.kernels.cpu import machine, native

SIXTEEN_LANES = "sixteen-lanes"
BUILDS = machine.instruction_sets()


@pytest.fixture(scope="session")
def sixteen_lane_library(tmp_path_factory):
    """Builds the kernels with AVX-512's vector width, in instructions that any CPU runs."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    own = tmp_path_factory.getbasetemp()
    library = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "kernels.so"  # built once
    sources = sorted((Path(native.__file__).parent / "csrc").glob("*.c"))
    flags = ["-O1", "-DLANES=16", "-Wno-psabi", "-fno-strict-aliasing", "-shared", "-fPIC"]
    with FileLock(f"{library}.lock"):
        if not library.exists():
            subprocess.run(["cc", *flags, *sources, "-lm", "-o", library], check=True)
    return library


@pytest.fixture(params=BUILDS if "avx512" in BUILDS else [*BUILDS, SIXTEEN_LANES])
def build(request, monkeypatch):
    """Selects each build of the kernels that this machine can run."""
    if request.param == SIXTEEN_LANES:
        library = request.getfixturevalue("sixteen_lane_library")
        monkeypatch.setattr(machine, "library_path", lambda name: library)
    with backend.forced(request.param):
        yield request.param


@pytest.fixture(params=[False, True], ids=["floats", "pairs"])
def terms(request, monkeypatch):
    """Selects each way of multiplying bf16 values, whichever this CPU would choose."""
    monkeypatch.setattr(native, "in_pairs", lambda dtype: request.param and dtype == torch.bfloat16)
