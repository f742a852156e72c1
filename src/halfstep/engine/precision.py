"""Choosing the device, and the type that the model computes in."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from halfstep.config.training import DeviceName, PrecisionName, TrainerConfig
from halfstep.kernels import machine
from halfstep.kernels.devices import device_name
from halfstep.messages import note, warn

_DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16, "fp64": torch.float64}


@dataclass(frozen=True)
class Precision:
    name: str
    reason: str

    @property
    def dtype(self) -> torch.dtype:
        """Of the activations."""
        return _DTYPES[self.name]

    @property
    def weight_dtype(self) -> torch.dtype:
        """Of the weights, features, statistics and losses."""
        return torch.promote_types(self.dtype, torch.float32)


def choose_device(wanted: DeviceName) -> torch.device:
    if wanted != "cpu" and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    if wanted == "cuda":
        note("a GPU was asked for, but PyTorch finds none. Running on the CPU.")
    machine.keep_freed_memory()
    return torch.device("cpu")


def _fast_types(device: torch.device) -> list[str]:
    """The 16-bit types that beat fp32 on this device, the safest first."""
    if device.type == "cpu":
        return ["bf16"] if machine.has_fast_bf16() else []
    generation = torch.cuda.get_device_capability(device)[0]
    return ["bf16", "fp16"] if generation >= 8 else ["fp16"] if generation == 7 else []


def choose_precision(wanted: PrecisionName, device: torch.device, kept: str | None = None) -> Precision:
    """`kept` is the type of the run that is being resumed. Only a type asked for exactly replaces it."""
    fast, where = _fast_types(device), device_name(device)
    best, name = (fast or ["fp32"])[0], wanted.removeprefix("prefer-")
    if kept and wanted not in _DTYPES:
        choice = Precision(kept, "as when the run began")
    elif wanted == "auto":
        choice = Precision(best, f"the fastest safe type on {where}")
    elif wanted in _DTYPES or name in fast:
        choice = Precision(name, "as asked")
    else:
        choice = Precision(best, f"the config asks for {name}, which is slower on {where}")
    if choice.name not in ("fp32", "fp64", *fast):
        warn(f"{where} has no fast {choice.name}, so this can be many times slower than --precision {best}.")
    if choice.name == "fp32" and device.type == "cuda" and "bf16" in fast:
        return Precision("fp32", f"{choice.reason}; matrix products use TF32")
    return choice


@dataclass
class LossScale:
    """Keeps fp16 gradients in range: halved when they overflow, doubled after many good steps."""

    value: float = 1.0
    is_dynamic: bool = False
    good_steps: int = 0
    growth_steps: int = 1000

    @classmethod
    def for_precision(cls, precision: Precision, config: TrainerConfig) -> "LossScale":
        return cls(config.loss_scale, True, 0, config.loss_scale_steps) if precision.name == "fp16" else cls()

    def candidates(self) -> Iterator[float]:
        """The scales to try for a step, until its gradients are finite."""
        yield (value := self.value)
        while self.is_dynamic and value > 2.0**-4:
            yield (value := value / 2)

    def after_good_step(self, value: float) -> None:
        self.value, self.good_steps = value, self.good_steps + 1 if value == self.value else 1
        if self.is_dynamic and self.good_steps % self.growth_steps == 0:
            self.value *= 2
