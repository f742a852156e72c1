"""Finding NeMo's files in a folder, and telling what they are for."""

from pathlib import Path

from halfstep.compat import nemo_archive
from halfstep.compat.nemo_kinds import refuse_megatron
from halfstep.compat.nemo_punctuation import is_punctuation
from halfstep.errors import UserError


def task_of(file: Path) -> str:
    """Whatever cannot be told is left for the reader of recognisers to explain."""
    return "punctuation" if (config := nemo_archive.peek_config(file)) and is_punctuation(config) else "ctc"


def model_in(folder: Path) -> Path | None:
    """Its one .nemo file, or the weights of an unpacked one."""
    if any(folder.glob("[mt]p_rank_[0-9]*")) or (folder / "model_weights").is_dir():
        refuse_megatron(folder)
    found = [*sorted(folder.glob("[!.]*.nemo")), *folder.glob(nemo_archive.WEIGHTS)]
    if len(found) > 1:
        raise UserError(f"{folder} holds {len(found)} models. Give one of them, such as {found[0]}.")
    return found[0] if found else None


def others_in(folder: Path) -> list[Path]:
    """The models that a user may have meant, the likeliest last."""
    return [*sorted(folder.glob("*.ckpt")), *sorted(folder.glob("checkpoints/*.nemo"))]


def last_checkpoint(experiment: Path) -> Path | None:
    """The one from which NeMo would resume in this folder. It marks those that it did not write whole."""
    found = experiment.glob("checkpoints/*last.ckpt")
    whole = (path for path in found if not path.with_name(f"{path.stem}-unfinished").exists())
    return max(whole, key=lambda path: path.stat().st_mtime, default=None)


def refuse_unreadable(file: Path, task: str) -> None:
    """Opening an archive refuses a damaged one, and NeMo's language models, which are all Megatron's."""
    if file.suffix != ".ckpt":
        with nemo_archive.open_archive(file):
            pass
    elif task == "language":
        raise UserError(
            f"{file} is a checkpoint of NeMo's, and halfstep reads no language model from those. "
            "Give a model that halfstep trained, or a GPT-2 of Hugging Face's."
        )
