"""Queries and settings that work alike for CPUs and GPUs."""

import threading
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext

import torch

from halfstep.kernels import backend, choices
from halfstep.kernels.attention import attention
from halfstep.kernels.convolution import depthwise_convolution, gated_depthwise_convolution
from halfstep.kernels.cpu import machine
from halfstep.messages import counted


class _Tf32:
    """Keeps PyTorch's global TF32 setting on for as long as any thread needs it."""

    def __init__(self) -> None:
        self._lock, self._users, self._previous = threading.Lock(), 0, ""

    def __enter__(self) -> None:
        matmul = torch.backends.cuda.matmul
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._previous = matmul.fp32_precision
                # The older setting changes both. With only the newer, parts of `torch.compile` read neither.
                if self._previous != "tf32":
                    matmul.allow_tf32 = True

    def __exit__(self, *_: object) -> None:
        matmul = torch.backends.cuda.matmul
        with self._lock:
            self._users -= 1
            if not self._users and self._previous != "tf32":
                matmul.allow_tf32 = False
                matmul.fp32_precision = self._previous


_tf32 = _Tf32()


def fast_fp32(device: torch.device) -> AbstractContextManager[None]:
    """Enables TF32 matmuls on a GPU within the context."""
    return _tf32 if device.type == "cuda" else nullcontext()


def seed_generators(seed: int, device: torch.device) -> None:
    """Seeds the CPU's generator and the device's. `torch.manual_seed` takes a millisecond longer."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        torch.cuda.default_generators[index].manual_seed(seed)


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else machine.cpu_name()


def compute_resources(device: torch.device) -> str:
    """Describes what a device's speed depends on besides its name, such as `2 threads, avx2 kernels`."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_properties(device).multi_processor_count} multiprocessors"
    return f"{counted(torch.get_num_threads(), 'thread')}, {kernels_in_use(device)}"


def kernels_in_use(device: torch.device) -> str:
    name = backend.in_use()
    if device.type == "cuda" and backend.has_c_kernels():
        name = backend.TRITON if any(choices.chosen.values()) else backend.REFERENCE
    return f"{name} kernels"


def choose_kernels(device: torch.device, dtype: torch.dtype, earlier: Mapping[str, bool]) -> dict[str, bool]:
    """Returns which of the GPU's kernels a run in `dtype` uses. Those chosen `earlier` stay, if they work."""
    if device.type != "cuda" or not backend.has_c_kernels():  # as when HALFSTEP_KERNELS decides
        return dict(earlier)
    return {**earlier, **choices.choose_all(device, {dtype, torch.float32}, earlier)}


def can_compile_layers(device: torch.device, *dtypes: torch.dtype) -> bool:
    """Compiled layers need the kernels that find the utterances through a `DeviceLayout`."""
    return backend.prepare_tracing(
        device, dtypes, attention, depthwise_convolution, gated_depthwise_convolution
    )


def use_kernels(chosen: Mapping[str, bool]) -> None:
    """Takes the result of `choose_kernels`, which another process may have made."""
    choices.chosen.update(chosen)


def fast_half_types(device: torch.device) -> list[str]:
    """Returns the 16-bit types that are faster than fp32 on this device, the safest first."""
    if device.type == "cpu":
        return ["bf16"] if machine.has_fast_bf16() else []
    generation = torch.cuda.get_device_capability(device)[0]
    return ["bf16", "fp16"] if generation >= 8 else ["fp16"] if generation == 7 else []
