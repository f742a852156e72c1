"""The learning rate as a function of the optimizer step."""

import math

from halfstep.config.training import ScheduleConfig


class Schedule:
    def __init__(self, config: ScheduleConfig, lr: float, run_steps: int) -> None:
        self.config, self.lr = config, lr
        self.total = config.total_steps or run_steps
        self.warmup = self._length(config.warmup_steps, config.warmup_ratio)
        self.hold = self._length(config.hold_steps, config.hold_ratio)
        self.floor = self._length(config.floor_steps, config.floor_ratio) if config.name == "cosine" else 0

    def _length(self, steps: int | None, ratio: float | None) -> int:
        return steps if steps is not None else int((ratio or 0) * self.total)

    def __call__(self, step: int) -> float:
        """The rate of a step, counted from 0."""
        config, lr, warmup = self.config, self.lr, self.warmup
        if config.name == "noam":
            step = max(step, 1)
            scaled = lr * (config.model_width or 1) ** -0.5
            return scaled * step * warmup**-1.5 if step <= warmup else max(scaled * step**-0.5, config.min_lr)
        if warmup and step <= warmup:
            return lr * step / warmup if self.floor else lr * (step + 1) / (warmup + 1)
        if step < warmup + self.hold or config.name == "constant":
            return lr
        return config.min_lr if step > self.total else self._decayed(step)

    def _decayed(self, step: int) -> float:
        config, lr, start = self.config, self.lr, self.warmup + self.hold
        done = min((step - start) / max(self.total - self.floor - start, 1), 1)
        match config.name:
            case "cosine":
                return config.min_lr + (lr - config.min_lr) * (1 + math.cos(math.pi * done)) / 2
            case "linear":
                return config.min_lr + (lr - config.min_lr) * (1 - done)
            case "polynomial":
                return config.min_lr + (lr - config.min_lr) * (1 - done) ** config.power
            case "square":
                return max(lr * (1 - done) ** 2, config.min_lr)
            case "square_root":
                return max(lr * math.sqrt(1 - step / self.total), config.min_lr)
            case "one_minus_square_root":
                return max(lr * (1 - math.sqrt(done)), config.min_lr)
            case "inverse_square_root":
                return lr * math.sqrt((self.warmup + 1) / (step + 1))
            case _:  # noam_hold
                return max(
                    lr * (max(self.warmup, 1) / max(step - self.hold, 1)) ** config.decay_rate, config.min_lr
                )

    @property
    def peak(self) -> float:
        return self(self.warmup)
