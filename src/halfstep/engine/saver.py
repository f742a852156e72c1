"""Writing a run's checkpoints and its model, and choosing which checkpoints stay. The first process does."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from torch import Tensor

from halfstep.engine.averaging import mean_weights
from halfstep.engine.checkpoints import OPTIMIZER, Progress
from halfstep.engine.outline import Outline
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.trainer import Trainer
from halfstep.errors import TrainingError
from halfstep.messages import note, say
from halfstep.observe.display import describe
from halfstep.tasks.folder import read_weights, write_tensors


def write_state(trainer: Trainer[Any], folder: Path) -> None:
    trainer.task.save(folder)
    write_tensors(folder / OPTIMIZER, trainer.optimizer_tensors())


class Saver:
    def __init__(
        self, trainer: Trainer[Any], outline: Outline, folder: RunFolder, progress: Progress
    ) -> None:
        self.trainer, self.folder, self.progress = trainer, folder, progress
        self.config, self.monitor, self.checkpoints = outline.config, outline.monitor, folder.checkpoints
        self._saved_at = time.monotonic()

    @property
    def is_due(self) -> bool:
        output = self.config.output
        is_multiple = self.progress.step % (output.save_every_steps or math.inf) == 0
        return is_multiple or time.monotonic() - self._saved_at > 60 * output.save_every_minutes

    def save(self) -> None:
        progress, scale = self.progress, self.trainer.loss_scale
        if self.trainer.world.is_first:
            if not self.trainer.has_finite_state():
                raise TrainingError(
                    f"the weights overflowed in an update up to step {progress.step:,}, so they are not "
                    f"saved. Lower {self.config.spelling('optimizer.lr')}."
                )
            progress.loss_scale = (scale.value, scale.good_steps) if scale.is_dynamic else None
            progress.best_steps = self._best_steps()
            with self._explaining_faults(f"the checkpoint of step {progress.step:,}"):
                self.checkpoints.save(progress, lambda folder: write_state(self.trainer, folder))
            self.checkpoints.tidy(progress.step, progress.best_steps)
        self._saved_at = time.monotonic()

    def load_chosen_weights(self) -> bool:
        """Those of the run's model. Returns whether they are other than the last step's."""
        if weights := self.trainer.world.from_first(self._chosen_weights):
            self.trainer.model.load_state_dict(weights)
        return bool(weights)

    def publish_model(self) -> None:
        if self.trainer.world.is_first:
            self.checkpoints.tidy(
                self.progress.step, self._best_steps()
            )  # a kill may have cut the last short
            with self._explaining_faults("the model"):
                self.folder.publish_model(self.trainer.task.save, self.progress.step)

    @contextmanager
    def _explaining_faults(self, what: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise TrainingError(
                f"{what} could not be written: {error}. The earlier checkpoints are untouched. Make room, "
                f"then run the same command with --out {self.folder.path}"
            ) from error

    def _chosen_weights(self) -> dict[str, Tensor] | None:
        last, wanted, ranked = self.progress.step, self.config.output.model, self._best_steps()
        if wanted == "last":
            if ranked and ranked[0] != last:
                score = describe({f"val_{self.monitor}": self.progress.validations[ranked[0]][self.monitor]})
                best = f"Step {ranked[0]:,} had {score}: {self.checkpoints.path(ranked[0])}"
                note(f"the model is that of the last step. {best}")
            return None
        whole = (step for step in ranked if self.checkpoints.progress(step))
        steps = sorted(whole) if wanted == "average" else [next(whole, last)]
        if steps in ([], [last]):
            return None
        listing = ", ".join(map(str, steps))
        say(f"the model is {'the mean of steps' if len(steps) > 1 else 'that of step'} {listing}")
        return mean_weights(read_weights(self.checkpoints.path(step)) for step in steps)

    def _best_steps(self) -> list[int]:
        """The best validated steps that have or are getting a checkpoint. Of equals, the later wins."""
        output, saved = self.config.output, {*self.checkpoints.steps(), self.progress.step}
        sign = 1 if output.mode == "min" else -1
        validations = self.progress.validations
        scores = {
            step: sign * validations[step].get(self.monitor, math.nan) for step in saved & {*validations}
        }
        ranked = sorted(
            (step for step in scores if math.isfinite(scores[step])), key=lambda s: (scores[s], -s)
        )
        return ranked if output.keep_best == -1 else ranked[: max(output.keep_best, output.model != "last")]
