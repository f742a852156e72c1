"""All that comes before a run's first step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from halfstep.api.flags import RunFlags, out_folder, settings_from
from halfstep.api.start import find_start
from halfstep.compat.configs import load_config
from halfstep.config.ctc import CtcConfig
from halfstep.data.vocabulary import Vocabulary
from halfstep.engine.checkpoints import Progress
from halfstep.engine.outline import Outline, monitored
from halfstep.engine.precision import choose_device, choose_precision, device_name
from halfstep.engine.resume import compare_settings, resolve_devices
from halfstep.engine.run_folder import RunFolder
from halfstep.errors import UserError
from halfstep.kernels import native
from halfstep.messages import counted, note, say, warn
from halfstep.nn.weights import initialize
from halfstep.tasks.ctc import CtcTask
from halfstep.tasks.fine_tuning import freeze
from halfstep.tasks.speech_data import open_corpus


@dataclass
class Checked:
    """What `check` found. A fact that it could not get as far as is None."""

    task: str | None = None
    parameters: int | None = None
    global_batch: int | None = None
    precision: str | None = None
    steps: int | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    """The config's keys that have no effect here, each with the reason."""
    problems: list[str] = field(default_factory=list)


def count_parameters(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


class Setup:
    """The steps that `train` and `check` share. Facts go into `found` as soon as they are known."""

    def __init__(
        self, source: str | os.PathLike[str], overrides: Sequence[str], flags: RunFlags, found: Checked
    ) -> None:
        overrides = [overrides] if isinstance(overrides, str) else overrides
        # A run that is resumed remembers the model that it started from.
        out = out_folder(flags)
        progress = RunFolder(out.expanduser()).progress() if out else None
        earlier_init = progress.settings.get("init") if progress else None
        loaded = load_config(os.fspath(source), overrides, settings_from(flags), earlier_init)
        found.task, found.ignored = loaded.config.task, loaded.ignored
        if loaded.ignored:
            note(
                f"{len(loaded.ignored):,} of the config's keys have no effect here; `halfstep check` lists "
                "them"
            )
        self.folder = RunFolder.choose(loaded.config, out)
        self.device = choose_device(loaded.config.trainer.device)
        self.progress = (progress if out else self.folder.progress()) or Progress()
        checkpoint = self.folder.checkpoints.path(self.progress.step) if self.progress.step else None
        config, self.start = find_start(loaded, checkpoint, flags)
        if checkpoint and config.init != (began_with := self.progress.settings.get("init")):
            warn(
                f"{self.folder.path} goes on from its own checkpoint, not from {config.init}. To start from "
                "that, give another --out."
            )
            config = config.model_copy(update={"init": began_with})
        self.config: CtcConfig = resolve_devices(config, self.progress, self.device)
        compare_settings(self.config, self.progress, self.folder)
        if not self.config.data.train.manifests:
            monitored(self.config, CtcTask.metric_names)
        trainer = self.config.trainer
        self.precision = choose_precision(trainer.precision, self.device, kept=self.progress.precision)
        found.precision = self.precision.name
        found.global_batch = self.config.data.train.batch_size * trainer.devices * trainer.accumulate

        cores, workers = os.cpu_count() or 1, self.config.data.workers
        self.workers = min(cores, (1 if self.device.type == "cpu" else 8) if workers is None else workers)
        threads = f", {counted(torch.get_num_threads(), 'thread')}, {native.in_use()} kernels"
        say(f"device: {device_name(self.device)}{threads if self.device.type == 'cpu' else ''}")
        say(f"precision: {self.precision.name} ({self.precision.reason})")
        say(
            f"global batch: {found.global_batch:,} = batch size {self.config.data.train.batch_size:,} "
            f"× {counted(trainer.devices, 'device')} × accumulation {trainer.accumulate:,}"
        )
        if max(trainer.devices, flags.get("devices") or 1) > 1:
            note("training uses one device, which takes the micro-batches in turn. The result is the same.")

    def kept_vocabulary(self) -> Vocabulary | None:
        """That of the checkpoint, or that of `init` unless the config asks for another."""
        asks_for_another = self.config.vocabulary.is_given or self.config.vocabulary.learn
        return self.start.vocabulary if self.start and (self.progress.step or not asks_for_another) else None

    def open_data(self) -> tuple[CtcTask, Outline]:
        task = CtcTask(self.config, *open_corpus(self.config, self.kept_vocabulary()))
        if self.start and not self.progress.step:
            self.start.report(task.vocabulary)
        freeze(task.model, self.config.freeze)
        say(
            f"model: {count_parameters(task.model):,} parameters, "
            f"{counted(len(task.vocabulary.symbols), 'symbol')}"
        )
        outline = Outline(self.config, task)
        outline.report()
        if self.progress.step > outline.total_steps > self.folder.finished_step:
            raise UserError(
                f"{self.folder.path} has already made {counted(self.progress.step, 'step')}, more than the "
                f"{outline.total_steps:,} asked for. Raise --max-steps, or give another --out."
            )
        return task, outline

    def fill_weights(self, task: CtcTask) -> None:
        initialize(task.model, self.config.seed)
        if self.start:
            self.start.fill(task.model, task.vocabulary)
            self.start = None  # a second copy of the weights, which training does not need
