"""The one training loop."""

import time
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from pathlib import Path
from typing import Generic

import safetensors.torch

from halfstep.data.prefetch import prefetched
from halfstep.engine.checkpoints import OPTIMIZER, Progress
from halfstep.engine.outline import Outline
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.stopping import stop_requests
from halfstep.engine.trainer import StepResult, Trainer
from halfstep.errors import Stopped, TrainingError
from halfstep.messages import listed, note, warn
from halfstep.observe.display import RunDisplay, describe
from halfstep.observe.metrics import MetricLog
from halfstep.observe.speed import SpeedWindow
from halfstep.tasks.folder import fill, read_weights, write_tensors
from halfstep.tasks.task import Batch, Feed, Metrics

MOST_SKIPS_IN_A_ROW = 20


class Loop(Generic[Batch]):
    def __init__(
        self, trainer: Trainer[Batch], outline: Outline, folder: RunFolder, progress: Progress, workers: int
    ) -> None:
        self.trainer, self.outline, self.folder, self.progress, self.workers = (
            trainer,
            outline,
            folder,
            progress,
            workers,
        )
        self.task, self.config = trainer.task, outline.config
        self._skips_in_a_row, self._has_warned, self._saved_at = 0, False, time.monotonic()

    def run(self) -> None:
        """Train from the run's progress to its end, then write its model."""
        progress, config = self.progress, self.config
        if progress.step:
            self._restore()
        with (
            closing(MetricLog(self.folder.path, progress.step, config.output.tensorboard)) as self._log,
            closing(
                RunDisplay(
                    progress.step, self.outline.total_steps, self.task.size_unit, config.trainer.progress_bar
                )
            ) as self._display,
            stop_requests() as stop,
        ):
            for _ in self._steps():
                if is_milestone := self.outline.validates_after(progress.step):
                    self._validate()
                if (
                    is_milestone
                    or stop.by
                    or time.monotonic() - self._saved_at > 60 * config.output.save_every_minutes
                ):
                    self._save()
                if stop.by and progress.step < self.outline.total_steps:
                    raise Stopped(
                        f"stopped and saved after step {progress.step:,}. To go on, run the same command "
                        f"with --out {self.folder.path}",
                        stop.by,
                    )
            self._finish()

    def _steps(self) -> Iterator[None]:
        """Makes one step for each item."""
        plan, progress, total = self.task.train.plan, self.progress, self.outline.total_steps
        draws = (draw for step in range(progress.step, total) for draw in plan.step(step))
        window = SpeedWindow()
        with closing(
            prefetched(self.task.train.load, draws, self.workers, plan.micro_batches_per_step + self.workers)
        ) as loaded:
            while progress.step < total:
                started = time.perf_counter()
                micro_batches = list(islice(loaded, len(plan.step(progress.step))))
                waited, lr = time.perf_counter() - started, self.outline.schedule(progress.step)
                result = self.trainer.step(micro_batches, lr)
                progress.step += 1
                self._count_skips(result, micro_batches)

                flops = sum(self.task.flops(micro) for micro in micro_batches if micro.count)
                window.add(
                    time.perf_counter() - started, waited, sum(micro.size for micro in micro_batches), flops
                )
                self._display.advance(progress.step, result.loss, window.size / window.seconds)
                if progress.step % self.config.trainer.log_every == 0 or progress.step == total:
                    row = {
                        "epoch": progress.step / plan.steps_per_epoch,
                        "loss": result.loss,
                        "lr": lr,
                        "grad_norm": result.grad_norm,
                    }
                    self._log.write(
                        progress.step,
                        {
                            **row,
                            **window.metrics(self.task.size_unit),
                            "skipped_steps": progress.skipped_steps,
                        },
                    )
                    window = SpeedWindow()
                yield

    def _count_skips(self, result: StepResult, micro_batches: list[Batch]) -> None:
        self._skips_in_a_row = 0 if result.was_applied else self._skips_in_a_row + 1
        self.progress.skipped_steps += not result.was_applied
        step, precision = self.progress.step, self.trainer.precision.name
        # A dynamic loss scale finds its level by overflowing.
        if self._skips_in_a_row == 1 and not self.trainer.loss_scale.is_dynamic:
            warn(f"step {step:,} was not finite and is skipped ({self.progress.skipped_steps:,} so far).")
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            safer = {"fp16": "--precision bf16 or fp32, or ", "bf16": "--precision fp32, or "}.get(
                precision, ""
            )
            sources = [source for micro in micro_batches for source in micro.sources]
            raise TrainingError(
                f"the last {MOST_SKIPS_IN_A_ROW} steps, up to step {step:,}, were not finite, so the run "
                f"stops. Its checkpoints hold finite weights only. Try {safer}a lower "
                f"{self.config.spelling('optimizer.lr')}. The last batch was:{listed(sources)}"
            )

    def _measure(self, name: str, feed: Feed[Batch]) -> Metrics:
        metrics = self.trainer.evaluate(feed, self.workers)
        named = {f"{name}_{key}": value for key, value in metrics.items()}
        self._log.write(self.progress.step, named)
        self._display.line(self.progress.step, describe(named))
        return metrics

    def _validate(self) -> None:
        if self.task.val is None:
            return
        validations = self.progress.validations
        validations[self.progress.step] = self._measure("val", self.task.val)
        if not self._has_warned and (warning := self.task.review(list(validations.values()))):
            self._has_warned = True
            warn(warning)

    def _best_steps(self) -> list[int]:
        """The best validated steps that still have a checkpoint. Of equals, the later is better."""
        output, saved = self.config.output, set(self.folder.checkpoints.steps())
        sign = 1 if output.mode == "min" else -1
        scores = {
            step: sign * metrics[self.outline.monitor] for step, metrics in self.progress.validations.items()
        }
        ranked = sorted(
            (step for step in scores if step in saved and scores[step] == scores[step]),
            key=lambda step: (scores[step], -step),
        )
        return ranked if output.keep_best == -1 else ranked[: max(output.keep_best, output.model == "best")]

    def _save(self) -> None:
        def write(folder: Path) -> None:
            self.task.save(folder)
            write_tensors(folder / OPTIMIZER, self.trainer.optimizer_tensors())

        scale, checkpoints = self.trainer.loss_scale, self.folder.checkpoints
        self.progress.loss_scale = (scale.value, scale.good_steps) if scale.is_dynamic else None
        try:
            checkpoints.save(self.progress, write)
        except OSError as error:
            raise TrainingError(
                f"the checkpoint of step {self.progress.step:,} could not be written: {error}. The earlier "
                f"ones are untouched. Make room, then run the same command with --out {self.folder.path}"
            ) from error
        checkpoints.tidy(self.progress.step, self._best_steps())
        self._saved_at = time.monotonic()

    def _restore(self) -> None:
        path, scale = self.folder.checkpoints.path(self.progress.step), self.trainer.loss_scale
        fill(self.trainer.model, read_weights(path), path)
        self.trainer.load_optimizer_tensors(safetensors.torch.load_file(path / OPTIMIZER))
        if scale.is_dynamic and self.progress.loss_scale:
            scale.value, scale.good_steps = self.progress.loss_scale

    def _finish(self) -> None:
        checkpoints, last, best = self.folder.checkpoints, self.progress.step, self._best_steps()
        chosen = best[0] if best and self.config.output.model == "best" else last
        if best and best[0] != chosen:
            score = {f"val_{self.outline.monitor}": self.progress.validations[best[0]][self.outline.monitor]}
            note(
                f"the model is that of the last step. Step {best[0]:,} had {describe(score)}: "
                f"{checkpoints.path(best[0])}"
            )
        if self.task.test is not None:
            fill(self.trainer.model, read_weights(checkpoints.path(chosen)), checkpoints.path(chosen))
            self._measure("test", self.task.test)
        self.folder.publish_model(chosen, last)
