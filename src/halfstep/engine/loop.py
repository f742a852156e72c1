"""The one training loop."""

import math
import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Generic

from halfstep.data.prefetch import prefetched
from halfstep.engine.checkpoints import Progress
from halfstep.engine.outline import Outline
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.saver import Saver
from halfstep.engine.skips import SkipWatch
from halfstep.engine.stopping import StopRequest, stop_requests
from halfstep.engine.trainer import StepResult, Trainer
from halfstep.errors import Stopped, TrainingError
from halfstep.messages import warn
from halfstep.observe.display import RunDisplay, describe
from halfstep.observe.metrics import MetricLog
from halfstep.observe.speed import SpeedWindow
from halfstep.tasks.task import Batch, Feed, Metrics


class Loop(Generic[Batch]):
    def __init__(
        self, trainer: Trainer[Batch], outline: Outline, folder: RunFolder, progress: Progress, workers: int
    ) -> None:
        self.trainer, self.task, self.workers = trainer, trainer.task, workers
        self.outline, self.config, self.total = outline, outline.config, outline.total_steps
        self.folder, self.progress = folder, progress
        self._saver = Saver(trainer, outline, folder, progress)
        self._skips = SkipWatch(trainer, self.config, progress)
        self._speed = SpeedWindow()
        self._has_warned = False

    def run(self) -> None:
        """Train from the run's progress to its end, then write its model."""
        progress, plan, show_bar = self.progress, self.task.train.plan, self.config.trainer.progress_bar
        if progress.step:
            self._saver.restore()
        draws = (draw for step in range(progress.step, self.total) for draw in plan.step(step))
        ahead = plan.micro_batches_per_step + self.workers
        with (
            closing(MetricLog(self.folder.path, progress.step, self.config.output.tensorboard)) as self._log,
            closing(RunDisplay(progress.step, self.total, self.task.size_unit, show_bar)) as self._display,
            closing(prefetched(self.task.train.load, draws, self.workers, ahead)) as loaded,
            stop_requests() as stop,
        ):
            while progress.step < self.total:
                self._step(loaded)
                self._validate_and_save(stop)
            chosen = self._saver.choose_model()
            if self.task.test is not None:
                self._saver.load_weights(chosen)
                self._measure("test", self.task.test)
            self.folder.publish_model(chosen, progress.step)

    def _step(self, loaded: Iterator[Batch]) -> None:
        progress, started = self.progress, time.perf_counter()
        micro_batches = list(islice(loaded, len(self.task.train.plan.step(progress.step))))
        waited, lr = time.perf_counter() - started, self.outline.schedule(progress.step)
        result = self.trainer.step(micro_batches, lr)
        progress.step += 1
        self._skips.record(result, micro_batches)
        for fault in (fault for micro in micro_batches for fault in micro.faults):
            warn(f"{fault} It is left out of this batch.")

        size = sum(micro.size for micro in micro_batches)
        flops = sum(self.task.flops(micro) for micro in micro_batches if micro.count)
        self._speed.add(time.perf_counter() - started, waited, size, flops)
        self._display.advance(progress.step, result.loss, self._speed.size / self._speed.seconds)
        if progress.step % self.config.trainer.log_every == 0 or progress.step == self.total:
            self._log_step(result, lr)

    def _log_step(self, result: StepResult, lr: float) -> None:
        step, scale = self.progress.step, self.trainer.loss_scale
        row = {"epoch": step / self.outline.steps_per_epoch, "loss": result.loss, "lr": lr}
        row |= {"grad_norm": result.grad_norm, "skipped_steps": self.progress.skipped_steps}
        row |= {"loss_scale": scale.value} if scale.is_dynamic else {}
        self._log.write(step, row | self._speed.metrics(self.task.size_unit))
        self._speed = SpeedWindow()

    def _validate(self) -> bool:
        """Whether the result is finite."""
        if self.task.val is None:
            return True
        step, validations = self.progress.step, self.progress.validations
        validations[step] = self._measure("val", self.task.val)
        if not (is_finite := all(map(math.isfinite, validations[step].values()))):
            warn(f"the validation after step {step:,} is not finite. {self._skips.advice}")
        elif not self._has_warned and (warning := self.task.review(list(validations.values()))):
            self._has_warned = True
            warn(warning)
        return is_finite

    def _validate_and_save(self, stop: StopRequest) -> None:
        """Weights that may be beyond repair are not saved, so that they displace no earlier checkpoint."""
        step, is_healthy = self.progress.step, not self._skips.is_failing
        if is_milestone := is_healthy and self.outline.validates_after(step):
            is_healthy = self._validate()
        if not is_healthy and step == self.total:
            raise TrainingError(
                "the final model gives NaN, so it is not saved. Earlier checkpoints are kept."
            )
        signal = stop.by  # read once: one that arrives after the decision to save must wait a step
        if is_healthy and (is_milestone or signal or self._saver.is_due):
            self._saver.save()
        if signal and step < self.total:
            remedy = f"To go on, run the same command with --out {self.folder.path}"
            raise Stopped(f"stopped {'and saved ' * is_healthy}after step {step:,}. {remedy}", signal)

    def _measure(self, name: str, feed: Feed[Batch]) -> Metrics:
        metrics = self.trainer.evaluate(feed, self.workers)
        named = {f"{name}_{key}": value for key, value in metrics.items()}
        self._log.write(self.progress.step, named)
        self._display.line(self.progress.step, describe(named))
        return metrics
