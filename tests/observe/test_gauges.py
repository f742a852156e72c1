import resource
import sys
from types import SimpleNamespace

import numpy as np
import pynvml
import pytest
import torch

from halfstep.observe.gauges import Gauges


def test_peak_memory_outlasts_the_memory():
    size = 60_000_000
    np.ones(size, np.uint8)
    ((name, peak),) = Gauges(torch.device("cpu")).read().items()
    assert name == "peak_memory_bytes"
    assert size < peak <= 1.1 * 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


@pytest.fixture
def gpus(monkeypatch):
    """Two GPUs, of which CUDA sees only the second."""
    known = {"GPU-aa": (10, 70_000), "GPU-bb": (85, 312_500)}
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: SimpleNamespace(uuid="bb"))
    monkeypatch.setattr(torch.cuda, "max_memory_allocated", lambda device: 123)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetHandleByUUID", known.get)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetUtilizationRates", lambda gpu: SimpleNamespace(gpu=gpu[0]))
    monkeypatch.setattr(pynvml, "nvmlDeviceGetPowerUsage", lambda gpu: gpu[1])


def test_reads_the_gpu_that_cuda_uses(gpus):
    values = Gauges(torch.device("cuda", 0)).read()
    assert values == {"peak_memory_bytes": 123, "gpu_utilization": 0.85, "gpu_power_watts": 312.5}


@pytest.mark.parametrize(
    ("failing", "left"),
    [
        ("nvmlInit", []),
        ("nvmlDeviceGetHandleByUUID", []),
        ("nvmlDeviceGetUtilizationRates", ["gpu_power_watts"]),
        ("nvmlDeviceGetPowerUsage", ["gpu_utilization"]),
    ],
)
def test_what_nvml_cannot_tell_is_left_out(gpus, monkeypatch, failing, left):
    def fail(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    monkeypatch.setattr(pynvml, failing, fail)
    assert list(Gauges(torch.device("cuda", 0)).read()) == ["peak_memory_bytes", *left]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems tell only the peak")
def test_a_dry_run_is_no_part_of_the_peak():
    gauges = Gauges(torch.device("cpu"))
    before = gauges.read()["peak_memory_bytes"]
    torch.ones(before + 2**28, dtype=torch.uint8)
    gauges.exclude_recent_peak()
    assert gauges.read()["peak_memory_bytes"] < before + 2**27


def test_a_peak_that_grows_until_its_memory_is_released_is_excluded(monkeypatch):
    """A process that has trained keeps freed memory, so its peak moves with every page that it touches."""
    sizes = {"VmHWM": 100, "VmRSS": 100}
    monkeypatch.setattr("halfstep.observe.gauges.resident_bytes", sizes.get)
    monkeypatch.setattr(
        "halfstep.observe.gauges.release_freed_memory", lambda: sizes.update(VmHWM=901, VmRSS=100)
    )
    (gauges := Gauges(torch.device("cpu"))).read()
    sizes.update(VmHWM=900, VmRSS=900)
    gauges.exclude_recent_peak()
    assert gauges.read() == {"peak_memory_bytes": 100}
