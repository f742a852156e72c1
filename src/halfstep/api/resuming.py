"""Finding the folder of a run, and the checkpoint that it goes on from."""

from dataclasses import dataclass, field
from pathlib import Path

from halfstep.compat.nemo_files import last_checkpoint
from halfstep.config.training import TrainingConfig
from halfstep.engine.checkpoints import PROGRESS, Checkpoints, Progress, read_progress
from halfstep.engine.resume import Config
from halfstep.engine.run_folder import RunFolder
from halfstep.errors import UserError
from halfstep.messages import say, warn
from halfstep.tasks.folder import read_description


@dataclass(frozen=True)
class Origin:
    folder: RunFolder
    progress: Progress = field(default_factory=Progress)
    checkpoint: Path | None = None
    """The folder that `progress` is from."""
    foreign_checkpoint: Path | None = None
    """In its place, a file that another toolkit wrote."""

    @classmethod
    def within(cls, folder: RunFolder) -> "Origin":
        progress = folder.progress()
        return cls(folder, progress, folder.checkpoints.path(progress.step)) if progress else cls(folder)

    @property
    def is_own(self) -> bool:
        return self.checkpoint is not None and self.checkpoint.parent == self.folder.checkpoints.folder

    def refuse_other_task(self, task: str) -> None:
        if self.checkpoint and (found := read_description(self.checkpoint).get("task")) != task:
            raise UserError(
                f"{self.checkpoint.parent.parent} holds a run of the task {found}, which cannot go on as "
                f"{task}. To start from its model, give it as --init, with another --out."
            )

    def with_first_init(self, config: Config) -> Config:
        """A run that goes on keeps the `init` that it began with."""
        if not self.checkpoint or config.init == (began_with := self.progress.settings.get("init")):
            return config
        warn(
            f"{self.folder.path} goes on from its checkpoint, not from {config.init}. To start from that, "
            "give another --out."
        )
        return config.with_value("init", began_with)


def find_origin(config: TrainingConfig, named: Origin | None) -> Origin:
    """`named` is what the folder of `--out` holds."""
    output = config.output
    origin = named or Origin.within(RunFolder.numbered(config, newest=output.resume))
    if not output.resume_from:
        is_missing = output.resume and not named and not origin.checkpoint
        if is_missing and (foreign := last_checkpoint(origin.folder.path.parent)):
            say(f"going on from NeMo's checkpoint {foreign}")
            return Origin(origin.folder, foreign_checkpoint=foreign)
        if is_missing and output.must_resume:
            key = config.spelling("output.must_resume")
            off = "false" if key == "output.must_resume" else "true"  # NeMo's key says the opposite
            raise UserError(
                f"{config.spelling('output.resume')} is on, but {origin.folder.path.parent} holds no "
                f"checkpoint to resume. For a first start, set {key}={off}."
            )
        return origin
    # A run that began from that checkpoint and was interrupted has come further since.
    if output.resume_from == origin.progress.settings.get("output", {}).get("resume_from"):
        return origin
    source = _checkpoint_in(Path(output.resume_from).expanduser(), config.spelling("output.resume_from"))
    if origin.checkpoint and source.samefile(origin.checkpoint):
        return origin
    if origin.checkpoint and named:
        raise UserError(
            f"{origin.folder.path} holds a run of {origin.progress.step:,} steps, which going on from "
            f"{source} would overwrite. Give another --out."
        )
    folder = RunFolder.numbered(config, newest=False) if origin.checkpoint else origin.folder
    if source.is_file():
        return Origin(folder, foreign_checkpoint=source)
    try:
        return Origin(folder, read_progress(source), source)
    except (OSError, ValueError, TypeError) as error:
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
