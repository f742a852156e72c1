"""Peak memory, and a GPU's utilisation and power."""

import re
import resource
import sys
from contextlib import suppress
from pathlib import Path

import pynvml
import torch


class Gauges:
    def __init__(self, device: torch.device) -> None:
        self._device, self._gpu = device, None
        if device.type == "cuda":
            # NVML numbers the GPUs in its own way, and ignores CUDA_VISIBLE_DEVICES.
            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                uuid = torch.cuda.get_device_properties(device).uuid
                self._gpu = pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")

    def read(self) -> dict[str, float]:
        """What NVML cannot tell is left out."""
        is_cuda = self._device.type == "cuda"
        peak = torch.cuda.max_memory_allocated(self._device) if is_cuda else _peak_resident_bytes()
        values: dict[str, float] = {"peak_memory_bytes": peak}
        if self._gpu is not None:
            with suppress(pynvml.NVMLError):
                values["gpu_utilization"] = pynvml.nvmlDeviceGetUtilizationRates(self._gpu).gpu / 100
            with suppress(pynvml.NVMLError):
                values["gpu_power_watts"] = pynvml.nvmlDeviceGetPowerUsage(self._gpu) / 1000
        return values


def _peak_resident_bytes() -> int:
    # On Linux, `ru_maxrss` starts at the size of the process that launched this one.
    with suppress(OSError):
        if found := re.search(rb"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_bytes()):
            return int(found[1]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
