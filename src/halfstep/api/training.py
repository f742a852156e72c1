"""Training from a config, and checking all that comes before the first step."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

import torch

from halfstep.api.flags import RunFlags, out_folder, settings_from
from halfstep.api.start import find_start
from halfstep.compat.configs import load_config
from halfstep.config.ctc import CtcConfig
from halfstep.data.vocabulary import Vocabulary
from halfstep.engine.checkpoints import Progress
from halfstep.engine.loop import Loop
from halfstep.engine.outline import Outline
from halfstep.engine.precision import choose_device, choose_precision, device_name
from halfstep.engine.resume import announce_resume, compare_settings, resolve_devices
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.trainer import Trainer
from halfstep.errors import UserError
from halfstep.kernels import native
from halfstep.messages import counted, note, say
from halfstep.nn.weights import initialize
from halfstep.observe.metrics import last_scores
from halfstep.tasks.ctc import CtcTask
from halfstep.tasks.fine_tuning import freeze
from halfstep.tasks.speech_data import network_without_data, open_corpus


@dataclass(frozen=True)
class Run:
    folder: Path
    model: Path
    steps: int
    precision: str
    devices: int
    global_batch: int
    metrics: dict[str, float]
    """Of the last validation and of the test set, as in `metrics.jsonl`."""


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


def train(config: str | os.PathLike[str], overrides: Sequence[str] = (), **flags: Unpack[RunFlags]) -> Run:
    """Train from a recipe's name or a YAML file. A folder `out` that holds a run resumes it."""
    setup = _Setup(config, overrides, flags, Checked())
    task, outline = setup.open_data()
    folder, progress = setup.folder, setup.progress
    with folder.claimed():
        if progress.step >= outline.total_steps and folder.is_finished(progress.step):
            say(
                f"{folder.path} has made its {counted(progress.step, 'step')}, so nothing is left to do. "
                "Raise --max-steps to go on."
            )
        else:
            say(f"run folder: {folder.path}")
            fingerprint = task.train.fingerprint
            if progress.step:
                announce_resume(progress, fingerprint, outline.total_steps)
            progress.settings, progress.precision = setup.config.model_dump(mode="json"), setup.precision.name
            progress.total_steps, progress.data_fingerprint = outline.total_steps, fingerprint
            folder.write_config(setup.config)
            initialize(task.model, setup.config.seed)
            if setup.start:
                setup.start.fill(task.model, task.vocabulary)
                setup.start = None  # a second copy of the weights, which training does not need
            trainer = Trainer(task, setup.config, setup.device, setup.precision)
            with torch.random.fork_rng([setup.device] if setup.device.type == "cuda" else []):
                Loop(trainer, outline, folder, progress, setup.workers).run()
    metrics = last_scores(folder.path)
    return Run(
        folder.path,
        folder.model,
        progress.step,
        setup.precision.name,
        1,
        task.train.plan.global_batch,
        metrics,
    )


def check(
    config: str | os.PathLike[str], overrides: Sequence[str] = (), **flags: Unpack[RunFlags]
) -> Checked:
    """Make every check that `train` makes before its first step. Nothing is written."""
    found = Checked()
    try:
        setup = _Setup(config, overrides, flags, found)
        found.parameters = _parameters(network_without_data(setup.config, setup.kept_vocabulary()))
        if setup.config.data.train.manifests:
            task, outline = setup.open_data()
            found.parameters, found.steps = _parameters(task.model), outline.total_steps
        else:
            note("no training data was given, so only the config was checked")
    except UserError as error:
        found.problems.append(str(error))
    return found


def _parameters(model: torch.nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


class _Setup:
    """The steps that `train` and `check` share. Facts go into `found` as soon as they are known."""

    def __init__(
        self, source: str | os.PathLike[str], overrides: Sequence[str], flags: RunFlags, found: Checked
    ) -> None:
        overrides = [overrides] if isinstance(overrides, str) else overrides
        # A run that is resumed remembers the model that it started from.
        out = out_folder(flags)
        progress = RunFolder(out.expanduser()).checkpoints.newest() if out else None
        earlier_init = progress.settings.get("init") if progress else None
        loaded = load_config(os.fspath(source), overrides, settings_from(flags), earlier_init)
        found.task, found.ignored = loaded.config.task, loaded.ignored
        if loaded.ignored:
            note(f"keys without effect here (`halfstep check` says why): {', '.join(loaded.ignored)}")
        self.folder = RunFolder.choose(loaded.config, out)
        self.folder.check_usable()
        self.device = choose_device(loaded.config.trainer.device)
        self.progress = (progress if out else self.folder.checkpoints.newest()) or Progress()
        checkpoint = self.folder.checkpoints.path(self.progress.step) if self.progress.step else None
        config, self.start = find_start(loaded, checkpoint, flags.get("tokenizer"))
        self.config: CtcConfig = resolve_devices(config, self.progress, self.device)
        compare_settings(self.config, self.progress, self.folder)
        trainer = self.config.trainer
        self.precision = choose_precision(trainer.precision, self.device, kept=self.progress.precision)
        found.precision = self.precision.name
        found.global_batch = self.config.data.train.batch_size * trainer.devices * trainer.accumulate

        cores, workers = os.cpu_count() or 1, self.config.data.workers
        self.workers = min(cores, (1 if self.device.type == "cpu" else 8) if workers is None else workers)
        how = (
            f", {counted(torch.get_num_threads(), 'thread')}, {native.in_use()} kernels"
            if self.device.type == "cpu"
            else ""
        )
        say(f"device: {device_name(self.device)}{how}")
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
            f"model: {_parameters(task.model):,} parameters, "
            f"{counted(len(task.vocabulary.symbols), 'symbol')}"
        )
        outline = Outline(self.config, task)
        outline.report()
        return task, outline
