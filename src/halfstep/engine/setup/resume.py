"""Finds the folder and the checkpoint of a run that resumes, and checks its settings against them."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from halfstep.config.document import lookup, walk, within
from halfstep.config.schema import shown
from halfstep.config.training import TrainingConfig
from halfstep.engine.checkpoints import PROGRESS, Checkpoints, Progress, read_progress
from halfstep.engine.precision import Precision
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.run_plan import RunPlan
from halfstep.engine.task import Task
from halfstep.errors import UserError
from halfstep.formats.folder import read_description
from halfstep.formats.nemo.archive import last_checkpoint
from halfstep.messages import counted, listed, note, say, warn

Config = TypeVar("Config", bound=TrainingConfig)

_FIXED = ("task", "model", "lora", "optimizer.name", "optimizer.amsgrad")
"""The settings that the saved tensors depend on."""
_HARMLESS = (
    *("name", "output", "compile", "data.workers"),
    *("trainer.device", "trainer.threads", "trainer.progress_bar", "trainer.profile_step"),
    *("trainer.tensor_parallel", "trainer.pipeline_parallel", "trainer.fsdp", "trainer.fsdp_devices"),
    *("trainer.recompute", "trainer.nccl_timeout", "trainer.val_at_start", "trainer.sequence_parallel"),
    *("trainer.log_every", "trainer.timing_window"),
    *("trainer.max_steps", "trainer.max_epochs", "trainer.max_time", "trainer.early_stop"),
)
"""The settings that do not affect training, or whose change is reported with the schedule."""
_BATCH_KEYS = ("trainer.accumulate", "data.train.batch_", "data.train.global_batch")
"""Prefixes of the keys that, with `trainer.devices`, determine the global batch."""


def resumed_config(config: Config, progress: Progress, run: Path) -> Config:
    """Returns the config with the run's global batch. Refuses a changed model, and warns of other changes."""
    changes = {
        key: f"{config.spelling(key)}: {shown(old)} -> {shown(new)}"
        for key, old, new in _differences(progress.settings, config.model_dump(mode="json"))
        if not _within_any(key, (*_HARMLESS, *config.harmless_keys))
    }
    before, devices = progress.settings["trainer"], config.trainer.devices
    is_regrouped = any(key.startswith(_BATCH_KEYS) for key in changes)
    if devices == -1 or (devices != before["devices"] and not is_regrouped):
        if devices != -1:
            setting = f"{config.spelling('trainer.devices')}={before['devices']}"
            note(f"the run keeps the global batch that it had with {setting}; only its layout changes")
        config = config.with_value("trainer.devices", before["devices"])
        del changes["trainer.devices"]
    elif devices * config.trainer.accumulate == before["devices"] * before["accumulate"]:
        for key in ("trainer.devices", "trainer.accumulate"):
            changes.pop(key, None)
    if fixed := [text for key, text in changes.items() if _within_any(key, (*_FIXED, *config.fixed_keys))]:
        raise UserError(f"{run} holds a run of another model. Give another --out, or undo:{listed(fixed, 8)}")
    if changes:
        warn(f"the settings differ from those of the run in {run}:{listed(list(changes.values()))}")
    return config


def resume_progress(progress: Progress, run_plan: RunPlan, task: Task[Any], precision: Precision) -> None:
    """Records the run's current settings and data in `progress`, and warns of what has changed."""
    fingerprints = {"train": task.train.fingerprint, "val": task.val.fingerprint if task.val else ""}
    fingerprints["global_batch"] = size = f"{task.train.plan.global_batch:,}"
    if progress.step:
        say(f"resuming after step {progress.step:,}")
    if progress.fingerprints:  # which another toolkit's checkpoint lacks
        if fingerprints["train"] != progress.fingerprints["train"]:
            warn("the training data has changed, so some examples may be repeated or skipped.")
        if (earlier := progress.fingerprints.get("global_batch", size)) != size:
            warn(
                f"the global batch was {earlier} and is now {size}, which makes it another run. Its step now "
                f"lies in epoch {progress.step // run_plan.steps_per_epoch + 1:,}, so some examples may be "
                "repeated or skipped."
            )
        if fingerprints["val"] != progress.fingerprints["val"] and progress.validations:
            warn("the validation data has changed, so the choice of the best checkpoint starts afresh.")
            progress.validations.clear()
        if run_plan.total_steps != progress.total_steps:
            warn(
                f"the run was to last {counted(progress.total_steps, 'step')} and now lasts "
                f"{run_plan.total_steps:,}. The learning rate follows the new schedule from here."
            )
    progress.settings, progress.precision = run_plan.config.model_dump(mode="json"), precision.name
    progress.total_steps, progress.fingerprints = run_plan.total_steps, fingerprints


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """Returns each changed key with both values. Keys that a later release added are ignored."""
    found: list[tuple[str, Any, Any]] = []
    for key, before in walk(old):
        now = lookup(new, key)
        has_same_parts = type(before) is type(now) and (
            isinstance(before, dict) or (isinstance(before, list) and len(before) == len(now))
        )
        if not has_same_parts and before != now and not (found and within(key, found[-1][0])):
            found.append((key, before, now))
    return found


def _within_any(key: str, sections: tuple[str, ...]) -> bool:
    return any(within(key, section) for section in sections)


@dataclass(frozen=True)
class ResumeState:
    folder: RunFolder
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None
    """The folder that `progress` was read from."""
    foreign_checkpoint: Path | None = None
    """A checkpoint that another toolkit wrote, used in place of `checkpoint`."""

    @classmethod
    def within(cls, folder: RunFolder) -> "ResumeState":
        progress = folder.progress()
        return cls(folder, progress, folder.checkpoints.path(progress.step)) if progress else cls(folder)

    @property
    def is_own(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.parent == self.folder.checkpoints.folder

    def refuse_other_task(self, task: str) -> None:
        if self.checkpoint and (found := read_description(self.checkpoint).get("task")) != task:
            raise UserError(
                f"{self.checkpoint.parent.parent} holds a run of the task {found}, which cannot resume as "
                f"{task}. To start from its model, give it as --init, with another --out."
            )

    def with_first_init(self, config: Config) -> Config:
        """Returns the config with the `init` that the resumed run began with."""
        if not self.checkpoint or config.init == (began_with := self.progress.settings.get("init")):
            return config
        warn(
            f"{self.folder.path} resumes from its checkpoint, not from {config.init}. To start from that, "
            "give another --out."
        )
        return config.with_value("init", began_with)


def find_resume_state(config: TrainingConfig, named: ResumeState | None) -> ResumeState:
    """Decides where the run starts from. `named` is the state of the `--out` folder, if one was given."""
    output = config.output
    resume = named or ResumeState.within(RunFolder.numbered(config, newest=output.resume))
    if not output.resume_from:
        is_missing = output.resume and not named and not resume.checkpoint
        if is_missing and (foreign := last_checkpoint(resume.folder.path.parent)):
            say(f"resuming from NeMo's checkpoint {foreign}")
            return ResumeState(resume.folder, foreign_checkpoint=foreign)
        if is_missing and output.must_resume:
            key = config.spelling("output.must_resume")
            off = "false" if key == "output.must_resume" else "true"  # NeMo's key says the opposite
            raise UserError(
                f"{config.spelling('output.resume')} is on, but {resume.folder.path.parent} holds no "
                f"checkpoint to resume. For a first start, set {key}={off}."
            )
        return resume
    # A run that began from that checkpoint and was interrupted has newer checkpoints of its own.
    if output.resume_from == resume.progress.settings.get("output", {}).get("resume_from"):
        return resume
    source = _checkpoint_in(Path(output.resume_from).expanduser(), config.spelling("output.resume_from"))
    if resume.checkpoint and source.samefile(resume.checkpoint):
        return resume
    if resume.checkpoint and named:
        raise UserError(
            f"{resume.folder.path} holds a run of {resume.progress.step:,} steps, which resuming from "
            f"{source} would overwrite. Give another --out."
        )
    folder = RunFolder.numbered(config, newest=False) if resume.checkpoint else resume.folder
    if source.is_file():
        return ResumeState(folder, foreign_checkpoint=source)
    try:
        return ResumeState(folder, read_progress(source), source)
    except (OSError, ValueError) as error:
        raise UserError(f"the checkpoint {source} is damaged ({error}). Name an earlier one.") from None


def _checkpoint_in(path: Path, key: str) -> Path:
    if path.is_file() or (path / PROGRESS).is_file():
        return path.resolve()
    for checkpoints in (RunFolder(path).checkpoints, Checkpoints(path)):
        if progress := checkpoints.newest():
            return checkpoints.path(progress.step).resolve()
    raise UserError(
        f"{key} is {path}, which {'holds no checkpoint' if path.exists() else 'does not exist'}. Name a run, "
        "a folder in its checkpoints/ or a Lightning .ckpt. To start from a model's weights, use --init."
    )
