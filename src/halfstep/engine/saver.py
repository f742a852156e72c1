"""Moving a run between memory and its folder, and choosing which checkpoints stay."""

import math
import time
from pathlib import Path
from typing import Any

import safetensors.torch

from halfstep.engine.checkpoints import OPTIMIZER, Progress
from halfstep.engine.outline import Outline
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.trainer import Trainer
from halfstep.errors import TrainingError
from halfstep.messages import note
from halfstep.observe.display import describe
from halfstep.tasks.folder import fill, read_weights, write_tensors


class Saver:
    def __init__(
        self, trainer: Trainer[Any], outline: Outline, folder: RunFolder, progress: Progress
    ) -> None:
        self.trainer, self.folder, self.progress = trainer, folder, progress
        self.config, self.monitor, self.checkpoints = outline.config, outline.monitor, folder.checkpoints
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._saved_at > 60 * self.config.output.save_every_minutes

    def save(self) -> None:
        step, scale = self.progress.step, self.trainer.loss_scale
        if not self.trainer.has_finite_state():
            raise TrainingError(
                f"the weights overflowed in an update up to step {step:,}, so they are not saved. "
                f"Lower {self.config.spelling('optimizer.lr')}."
            )
        self.progress.loss_scale = (scale.value, scale.good_steps) if scale.is_dynamic else None
        try:
            self.checkpoints.save(self.progress, self._write)
        except OSError as error:
            raise TrainingError(
                f"the checkpoint of step {step:,} could not be written: {error}. The earlier ones are "
                f"untouched. Make room, then run the same command with --out {self.folder.path}"
            ) from error
        self.checkpoints.tidy(step, self._best_steps())
        self._saved_at = time.monotonic()

    def _write(self, folder: Path) -> None:
        self.trainer.task.save(folder)
        write_tensors(folder / OPTIMIZER, self.trainer.optimizer_tensors())

    def restore(self) -> None:
        step, scale = self.progress.step, self.trainer.loss_scale
        self.load_weights(step)
        self.trainer.load_optimizer_tensors(
            safetensors.torch.load_file(self.checkpoints.path(step) / OPTIMIZER)
        )
        if scale.is_dynamic and self.progress.loss_scale:
            scale.value, scale.good_steps = self.progress.loss_scale

    def load_weights(self, step: int) -> None:
        path = self.checkpoints.path(step)
        fill(self.trainer.model, read_weights(path), path)

    def choose_model(self) -> int:
        """The step whose checkpoint becomes the run's model."""
        last = self.progress.step
        best = next(iter(self._best_steps()), last)
        if self.config.output.model == "best":
            return best
        if best != last:
            score = describe({f"val_{self.monitor}": self.progress.validations[best][self.monitor]})
            note(
                f"the model is that of the last step. Step {best:,} had {score}: "
                f"{self.checkpoints.path(best)}"
            )
        return last

    def _best_steps(self) -> list[int]:
        """The best validated steps that still have a checkpoint. Of equals, the later is better."""
        output, saved = self.config.output, self.checkpoints.steps()
        sign = 1 if output.mode == "min" else -1
        scores = {step: sign * metrics[self.monitor] for step, metrics in self.progress.validations.items()}
        ranked = [step for step in reversed(saved) if math.isfinite(scores.get(step, math.nan))]
        ranked.sort(key=scores.__getitem__)
        return ranked if output.keep_best == -1 else ranked[: max(output.keep_best, output.model == "best")]
