"""Checkpoints, each of which is a model folder with the optimizer state and the run's progress added."""

import dataclasses
import json
import shutil
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from halfstep.engine.task import Metrics
from halfstep.errors import UserError
from halfstep.files import atomic_write, read_json
from halfstep.formats.tensors import is_part_of
from halfstep.messages import warn

FORMAT_VERSION = 3
"""Version 1 lacks `left_out` and `best_steps`. Version 2 lacks `val_errors` and a checksum of its own."""
OPTIMIZER, PROGRESS = "optimizer.safetensors", "progress.json"
BASE_LOCATION = "base_model.txt"
"""It names the base model of LoRA. It has no checksum, so that it can be edited when that model moves."""
KEEP_LAST = 2
"""Two are kept, so that damage to the newest loses only the steps since the previous one."""


@dataclass
class Progress:
    """The state of a run apart from its tensors. The batch plan and the schedule depend only on `step`."""

    step: int = 0
    skipped_steps: int = 0
    left_out: int = 0
    """The number of times that an example was drawn for a step and could not be used."""
    loss_scale: tuple[float, int] | None = None
    validations: dict[int, Metrics] = field(default_factory=dict)
    val_errors: list[str] = field(default_factory=list)
    """The examples that every one of `validations` left out, which is what makes them comparable."""
    best_steps: list[int] = field(default_factory=list)
    """The steps whose checkpoints are kept for their validation scores, best first."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The run's config. It and the fields below detect changes when the run is resumed."""
    precision: str | None = None
    total_steps: int = 0
    fingerprints: dict[str, str] = field(default_factory=dict)
    kernels: dict[str, bool] = field(default_factory=dict)
    """Whether the run uses each of the GPU's kernels."""
    hashes_dropout: bool = True
    """It is false in a run that began with checkpoints of format 1 or 2, which keeps its masks and recipe."""


_PROGRESS = TypeAdapter(Progress)


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _own_checksum(content: dict[str, Any]) -> int:
    """Every later format version must keep this checksum, which tells it from a damaged version number."""
    return zlib.crc32(json.dumps({key: content[key] for key in content if key != "checksum"}).encode())


def _read_progress_file(folder: Path) -> tuple[Progress, dict[str, int]]:
    """Returns the progress and the other files' checksums."""
    match content := read_json(folder / PROGRESS):
        case {"format_version": int(version), "checksums": dict(checksums), "progress": dict(values)} if (
            version <= FORMAT_VERSION
        ):
            has_no_checksum = version in (1, 2) and len(content) == 3
            if has_no_checksum or content.get("checksum") == _own_checksum(content):
                values = {"hashes_dropout": version > 2} | values
                with suppress(TypeError, ValidationError):
                    return _PROGRESS.validate_python(vars(Progress(**values))), checksums
        case {"format_version": int(version), "checksum": checksum} if checksum == _own_checksum(content):
            raise UserError(
                f"{folder} was written by a later halfstep (format version {version}). Upgrade halfstep."
            )
    raise ValueError(f"{PROGRESS} has changed")


def _verify(folder: Path, checksums: dict[str, int]) -> None:
    for name, checksum in checksums.items():
        if _checksum(folder / name) != checksum:
            raise ValueError(f"{name} has changed")


def read_progress(folder: Path) -> Progress:
    """Verifies a checkpoint and returns its progress. Raises OSError or ValueError if a file is damaged."""
    progress, checksums = _read_progress_file(folder)
    _verify(folder, checksums)
    return progress


def verify_model(folder: Path) -> None:
    """Refuses a checkpoint whose model files have changed. Other model folders have no checksums."""
    if not (folder / PROGRESS).exists():
        return
    try:
        _, checksums = _read_progress_file(folder)
    except (OSError, ValueError, UserError) as error:
        warn(f"the checksums of {folder} cannot be read ({error}), so its weights are used unverified.")
        return
    try:
        of_model = {name: crc for name, crc in checksums.items() if not is_part_of(Path(name), OPTIMIZER)}
        _verify(folder, of_model)
    except (OSError, ValueError) as error:
        raise UserError(
            f"the checkpoint {folder} is damaged ({error}). Use another checkpoint. If you changed the file "
            f"on purpose, copy the folder without its {PROGRESS}."
        ) from None


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:08d}"

    def steps(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self.folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdecimal())

    def progress(self, step: int) -> Progress | None:
        """Returns the progress of a checkpoint, or None with a warning if it is damaged."""
        try:
            if (progress := read_progress(self.path(step))).step != step:
                raise ValueError(f"its {PROGRESS} is of step {progress.step:,}")
            return progress
        except (OSError, ValueError) as error:
            warn(f"the checkpoint {self.path(step)} is damaged ({error}), so it is skipped.")
            return None

    def newest(self) -> Progress | None:
        """Returns the progress of the newest intact checkpoint."""
        return next(filter(None, map(self.progress, reversed(self.steps()))), None)

    def save(self, progress: Progress, write_tensors: Callable[[Path], None]) -> None:
        with atomic_write(self.path(progress.step), is_folder=True) as folder:
            write_tensors(folder)
            files = sorted(path for path in folder.iterdir() if path.name != BASE_LOCATION)
            content: dict[str, Any] = {
                "format_version": FORMAT_VERSION,
                "checksums": {path.name: _checksum(path) for path in files},
                "progress": dataclasses.asdict(progress),
            }
            content["checksum"] = _own_checksum(content)
            (folder / PROGRESS).write_text(json.dumps(content), encoding="utf-8")

    def prune(self, newest: int, best: list[int]) -> None:
        """Updates the `last` and `best` links, and deletes checkpoints that are neither recent nor best."""
        for name, step in {"last": newest, "best": best[0] if best else None}.items():
            with suppress(OSError):  # the links are a convenience, and some file systems have none
                (self.folder / name).unlink(missing_ok=True)
                if step is not None:
                    (self.folder / name).symlink_to(self.path(step).name, target_is_directory=True)
        recent = [step for step in self.steps() if step <= newest][-KEEP_LAST:]
        for step in set(self.steps()) - {*recent, *best}:
            shutil.rmtree(self.path(step), ignore_errors=True)
        for leftover in self.folder.glob(".step-*"):
            shutil.rmtree(leftover, ignore_errors=True)
