"""What becomes of a run whose steps are not finite."""

from collections.abc import Sequence
from typing import Generic

from halfstep.config.training import TrainingConfig
from halfstep.engine.checkpoints import Progress
from halfstep.engine.trainer import StepResult, Trainer
from halfstep.errors import TrainingError
from halfstep.messages import counted, listed, warn
from halfstep.tasks.task import Batch

MOST_IN_A_ROW = 20
_SUSPICIOUS = 3


class SkipWatch(Generic[Batch]):
    def __init__(self, trainer: Trainer[Batch], config: TrainingConfig, progress: Progress) -> None:
        self.trainer, self.config, self.progress = trainer, config, progress
        self._in_a_row = 0

    @property
    def is_failing(self) -> bool:
        return self._in_a_row >= _SUSPICIOUS

    def record(self, result: StepResult, micro_batches: Sequence[Batch]) -> None:
        """Counts a skipped step, and stops the run if they go on."""
        progress = self.progress
        if result.is_finite:
            self._in_a_row = 0
            return
        self._in_a_row += 1
        progress.skipped_steps += 1
        ends_badly = progress.step == progress.total_steps and (
            self.is_failing or self._in_a_row == progress.step
        )
        if self._in_a_row >= MOST_IN_A_ROW or ends_badly:
            raise TrainingError(self._diagnosis(micro_batches))
        if progress.skipped_steps.bit_count() == 1:  # ever more rarely
            fault = "had no usable example" if result.grad_norm == 0 else "was not finite"
            warn(f"step {progress.step:,} {fault} and is skipped ({progress.skipped_steps:,} so far).")

    def _diagnosis(self, micro_batches: Sequence[Batch]) -> str:
        if (found := self.trainer.locate_overflow(micro_batches)) is None:
            return "the training data can no longer be read, so the run stops. The warnings name the files."
        place, sources = found
        return (
            f"the run stops after {counted(self._in_a_row, 'step')} that were not finite, up to step "
            f"{self.progress.step:,}. The first overflow is in {place}. Earlier checkpoints are kept. "
            f"{self.advice} The batch was:{listed(sources, 64)}"
        )

    @property
    def advice(self) -> str:
        safer = {"fp16": "--precision bf16 or fp32, or ", "bf16": "--precision fp32, or "}
        return (
            f"Try {safer.get(self.trainer.precision.name, '')}a lower {self.config.spelling('optimizer.lr')}."
        )
