"""What a resumed run keeps from its checkpoint, and what it has to say about changes since."""

from typing import Any, TypeVar

import torch

from halfstep.config.document import ABSENT, lookup, walk, within
from halfstep.config.training import TrainingConfig
from halfstep.config.validation import shown
from halfstep.engine.checkpoints import Progress
from halfstep.engine.outline import Outline
from halfstep.engine.precision import Precision
from halfstep.engine.run_folder import RunFolder
from halfstep.errors import UserError
from halfstep.messages import counted, listed, say, warn
from halfstep.tasks.task import Task

Config = TypeVar("Config", bound=TrainingConfig)

_FIXED = ("task", "model", "vocabulary", "freeze", "optimizer.name", "optimizer.amsgrad")
"""Settings that the saved tensors depend on."""
_HARMLESS = (
    *("name", "output", "data.workers", "vocabulary.path"),
    *(
        "trainer.device",
        "trainer.log_every",
        "trainer.progress_bar",
        "trainer.max_steps",
        "trainer.max_epochs",
    ),
)
"""Settings that do not change what is learnt, or whose change is reported with the schedule."""


def resolve_devices(config: Config, progress: Progress, device: torch.device) -> Config:
    """`devices: -1` counts the devices found at the first start, so that the global batch is kept."""
    if config.trainer.devices != -1:
        return config
    found = torch.cuda.device_count() if device.type == "cuda" else 1
    trainer = config.trainer.model_copy(
        update={"devices": progress.settings.get("trainer", {}).get("devices", found)}
    )
    return config.model_copy(update={"trainer": trainer})


def compare_settings(config: TrainingConfig, progress: Progress, folder: RunFolder) -> None:
    """Refuse to continue a run as another model, and report every other change."""
    changes = {
        key: f"{config.spelling(key)}: {_shown(old)} -> {_shown(new)}"
        for key, old, new in _differences(progress.settings, config.model_dump(mode="json"))
        if not _within_any(key, _HARMLESS)
    }
    if fixed := [text for key, text in changes.items() if _within_any(key, _FIXED)]:
        raise UserError(
            f"{folder.path} holds a run of another model. Give another --out, or undo:{listed(fixed, 8)}"
        )
    if changes:
        warn(f"the settings differ from those of the run in {folder.path}:{listed(list(changes.values()))}")


def carry_on(progress: Progress, outline: Outline, task: Task[Any], precision: Precision) -> None:
    """Note in `progress` what the run now is, and report how that differs from what it was."""
    fingerprints = {"train": task.train.fingerprint, "val": task.val.fingerprint if task.val else ""}
    if progress.step:
        say(f"resuming after step {progress.step:,}")
        if fingerprints["train"] != progress.fingerprints["train"]:
            warn("the training data has changed, so some examples may be repeated or passed over.")
        if fingerprints["val"] != progress.fingerprints["val"] and progress.validations:
            warn("the validation data has changed, so the choice of the best checkpoint starts afresh.")
            progress.validations.clear()
        if outline.total_steps != progress.total_steps:
            warn(
                f"the run was to last {counted(progress.total_steps, 'step')} and now lasts "
                f"{outline.total_steps:,}. The learning rate follows the new schedule from here."
            )
    progress.settings, progress.precision = outline.config.model_dump(mode="json"), precision.name
    progress.total_steps, progress.fingerprints = outline.total_steps, fingerprints


def _differences(old: dict[str, Any], new: dict[str, Any]) -> list[tuple[str, Any, Any]]:
    """A key that a later release added is no difference, but a list that grew is."""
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


def _shown(value: Any) -> str:
    return "absent" if value is ABSENT else shown(value)
