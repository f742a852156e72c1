"""The folder that holds everything a run writes."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from filelock import FileLock, Timeout

from halfstep.config.training import TrainingConfig
from halfstep.engine.checkpoints import Checkpoints
from halfstep.errors import UserError


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.config, self.model = path / "config.yaml", path / "model"
        self.checkpoints = Checkpoints(path / "checkpoints")
        self._finished = self.checkpoints.folder / ".finished"

    @classmethod
    def choose(cls, config: TrainingConfig, out: Path | None) -> "RunFolder":
        """The folder that was asked for, or else a numbered one. Nothing is created yet."""
        if out is not None:
            return cls(out.expanduser())
        parent = Path(config.output.parent).expanduser() / re.sub(r"[/\\\0]", "_", config.name)
        newest = max((int(path.name) for path in parent.glob("*") if path.name.isdecimal()), default=0)
        return cls(parent / str(newest if newest and config.output.resume else newest + 1))

    @property
    def is_run(self) -> bool:
        return self.checkpoints.folder.is_dir() and self.config.is_file()

    def check_usable(self) -> None:
        nearest = next(path for path in (self.path, *self.path.absolute().parents) if os.path.lexists(path))
        if not nearest.is_dir() or not os.access(nearest, os.W_OK):
            raise UserError(
                f"the run cannot be written to {self.path}: {nearest} is not a writable folder. Give another "
                "--out."
            )
        has_checkpoints = bool(self.checkpoints.steps())
        in_the_way = [self.model] if self.is_run else [self.model, self.config, self.path / "metrics.jsonl"]
        for path in in_the_way:
            if path.exists() and not has_checkpoints:
                raise UserError(
                    f"{path} would be overwritten, and there is no checkpoint beside it to resume from. Give "
                    "another --out."
                )

    def is_finished(self, step: int) -> bool:
        """Whether `model/` was written after the checkpoint of this step."""
        return self.model.is_dir() and self._finished.is_file() and self._finished.read_text() == str(step)

    def publish_model(self, chosen_step: int, last_step: int) -> None:
        self.checkpoints.copy_model(chosen_step, self.model)
        self._finished.write_text(str(last_step))

    @contextmanager
    def claimed(self) -> Iterator[None]:
        """Keeps other runs out. The system releases the claim when the process ends, however it ends."""
        self.checkpoints.folder.mkdir(parents=True, exist_ok=True)
        try:
            claim = FileLock(self.checkpoints.folder / ".lock").acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"another run is writing to {self.path}. Stop it, or give another --out."
            ) from None
        with claim:
            yield

    def write_config(self, config: TrainingConfig) -> None:
        draft = self.config.with_name(".config.yaml.draft")
        text = yaml.safe_dump(
            config.model_dump(mode="json"), sort_keys=False, allow_unicode=True, default_flow_style=None
        )
        draft.write_text(text, encoding="utf-8")
        draft.replace(self.config)
