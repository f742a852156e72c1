"""The one training loop. Every process runs it, and all come to the same decisions."""

import math
import signal
import time
from contextlib import closing
from typing import Generic

from halfstep.engine.checkpoints import Progress
from halfstep.engine.early_stop import reason_to_stop
from halfstep.engine.meter import Meter
from halfstep.engine.outline import Outline
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.saver import Saver
from halfstep.engine.skips import SkipWatch
from halfstep.engine.steps import Steps
from halfstep.engine.stopping import StopRequest, stop_requests
from halfstep.engine.trainer import Evaluation, StepResult
from halfstep.errors import Stopped, TrainingError
from halfstep.messages import say, warn
from halfstep.observe.display import RunDisplay, describe
from halfstep.observe.journal import Journal
from halfstep.tasks.task import Batch, Feed

_STEPS_WORTH_A_TRIAL = 10


class Loop(Generic[Batch]):
    def __init__(
        self, steps: Steps[Batch], outline: Outline, folder: RunFolder, progress: Progress, journal: Journal
    ) -> None:
        self.steps, self.trainer, self.task, self.world = steps, steps.trainer, steps.task, steps.world
        self.outline, self.config, self.total = outline, outline.config, outline.total_steps
        self.folder, self.progress, self.journal = folder, progress, journal
        self._saver = Saver(self.trainer, outline, folder, progress)
        self._skips = SkipWatch(self.trainer, self.config, progress)
        self._meter = Meter(steps, outline, journal, progress.step)
        self._has_warned = self._is_out_of_time = False
        self._resume_hint = f"To go on, run the same command with --out {folder.path}"

    def run(self, began: float) -> bool:
        """Train from the run's progress, then write its model. Returns False if its time ran out first."""
        progress, config = self.progress, self.config.trainer
        self._deadline = began + (config.max_time or math.inf)
        display = RunDisplay(progress.step, self.total, self.task.size_unit, config.progress_bar)
        with closing(display) as self._display, stop_requests(self.world.size > 1) as stop:
            if progress.step:
                self._saver.save_if_absent()  # as when the run came from elsewhere
            while not (self._is_finished or self._is_out_of_time):
                self._step()
                self._validate_and_save(stop)
            self._write_model()
        self.journal.record.is_finished = self._is_finished
        return self._is_finished

    @property
    def _is_finished(self) -> bool:
        return self.progress.step >= self.total or reason_to_stop(self.outline, self.progress) is not None

    def _step(self) -> None:
        progress, number = self.progress, self.progress.step + 1
        lr = self.outline.schedule(progress.step)
        is_logged = number % self.config.trainer.log_every == 0 or number == self.total
        step = self._meter.make_step(number, lr, is_logged)
        progress.step = self.journal.record.step = number
        progress.left_out += len(step.faults)
        self.journal.name_faults(step.faults)
        self._skips.record(step.result, step.micro_batches)
        latest = self._meter.window.latest
        self._display.advance(number, step.result.loss, latest.size / latest.seconds)
        if is_logged:
            with self._meter.pause("logging"):
                self._log(step.result, lr)
            self.journal.refresh_report()
        if (
            number == self._meter.first
            and self.total - number >= _STEPS_WORTH_A_TRIAL
            and self.world.is_first
        ):
            self.steps.try_largest(range(number, self.total), max(micro.size for micro in step.micro_batches))

    def _log(self, result: StepResult, lr: float) -> None:
        progress, scale = self.progress, self.trainer.loss_scale
        row = {"epoch": progress.step / self.outline.steps_per_epoch, "loss": result.loss, "lr": lr}
        row |= {"grad_norm": result.grad_norm, "skipped_steps": progress.skipped_steps}
        row |= {"left_out": progress.left_out} if progress.left_out else {}
        row |= {"loss_scale": scale.value} if scale.is_dynamic else {}
        terms = dict(zip(self.task.term_names, result.terms, strict=True))
        own, warning = self.task.describe_step(terms, progress.step)
        self.journal.write(progress.step, row | own | self._meter.metrics())
        self._warn_once(warning)

    def _warn_once(self, warning: str | None) -> None:
        if warning and not self._has_warned:
            self._has_warned = True
            warn(warning)

    def _validate(self) -> bool:
        """Whether the result is finite."""
        if self.task.val is None:
            return True
        step, validations, record = self.progress.step, self.progress.validations, self.journal.record
        with self._meter.pause("validation"):
            found = self._measure("val", self.task.val)
        validations[step], record.examples, record.examples_step = found.metrics, found.worst, step
        if not (is_finite := all(map(math.isfinite, found.metrics.values()))):
            del validations[step]
            warn(f"the validation after step {step:,} is not finite. {self._skips.advice}")
        else:
            self._warn_once(self.task.review(list(validations.values())))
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
        # Any process may get a signal, and their clocks differ.
        wishes = self.world.gather_numbers(stop.by or 0, self._saver.is_due, time.time() > self._deadline)
        asked_by, is_due, is_late = int(max(wishes[0])), wishes[1][0], bool(wishes[2][0])
        if is_healthy and (is_milestone or asked_by or is_due or is_late):
            with self._meter.pause("checkpoints"):
                self._saver.save()
        if asked_by and not self._is_finished:
            text = f"stopped {'and saved ' * is_healthy}after step {step:,}. {self._resume_hint}"
            raise Stopped(text, signal.Signals(asked_by))
        if is_late and not is_healthy:
            raise TrainingError("the time is up while the model gives NaN. Earlier checkpoints are kept.")
        self._is_out_of_time = is_late

    def _write_model(self) -> None:
        step = self.progress.step
        if step < self.total and (reason := reason_to_stop(self.outline, self.progress)):
            say(f"stopping early after step {step:,}: {reason}")
        elif step < self.total:
            limit = self.config.spelling("trainer.max_time")
            say(
                f"{limit} is up: stopped and saved after step {step:,} of {self.total:,}. {self._resume_hint}"
            )
        if self._saver.load_chosen_weights() and self.config.output.model == "average" and self.task.val:
            self._measure("average", self.task.val)
        if self.task.test is not None and self._is_finished:
            self._measure("test", self.task.test)
        self._saver.publish_model()

    def _measure(self, name: str, feed: Feed[Batch]) -> Evaluation:
        found = self.trainer.evaluate(feed, self.steps.workers)
        named = {f"{name}_{key}": value for key, value in found.metrics.items()}
        self.journal.name_faults(found.faults)
        self.journal.write(self.progress.step, named)
        self._display.line(self.progress.step, describe(named))
        return found
