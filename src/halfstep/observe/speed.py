"""How fast the steps since the last log line were."""

from dataclasses import dataclass


@dataclass
class SpeedWindow:
    """Wall-clock time, with waiting for data but without validation and checkpoints."""

    steps: int = 0
    seconds: float = 0.0
    waiting_seconds: float = 0.0
    size: float = 0.0
    flops: int = 0

    def add(self, seconds: float, waiting_seconds: float, size: float, flops: int) -> None:
        self.steps += 1
        self.seconds += seconds
        self.waiting_seconds += waiting_seconds
        self.size += size
        self.flops += flops

    def metrics(self, size_unit: str) -> dict[str, float]:
        return {
            "step_seconds": self.seconds / self.steps,
            f"{size_unit}_per_second": self.size / self.seconds,
            "tflops": self.flops / self.seconds / 1e12,
            "data_wait_share": self.waiting_seconds / self.seconds,
        }
