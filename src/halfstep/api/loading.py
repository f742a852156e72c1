"""Opening anything that names a model."""

import os
from pathlib import Path

from halfstep.compat.nemo_import import read_nemo
from halfstep.config.training import DeviceName, PrecisionName
from halfstep.config.validation import one_of
from halfstep.data.vocabulary import Vocabulary
from halfstep.engine.precision import choose_device, choose_precision
from halfstep.engine.run_folder import RunFolder
from halfstep.errors import UserError
from halfstep.messages import note
from halfstep.models.ctc import CtcNetwork
from halfstep.tasks.folder import CONFIG, WEIGHTS
from halfstep.tasks.recognizer import Recognizer, read_recognizer

_KINDS = "a run folder, a model folder or a .nemo file"


def load(
    model: str | os.PathLike[str], *, device: DeviceName = "auto", precision: PrecisionName = "fp32"
) -> Recognizer:
    """Open a run folder, a checkpoint or model folder, or a .nemo file."""
    chosen_device = choose_device(one_of(device, DeviceName, "device"))
    chosen = choose_precision(one_of(precision, PrecisionName, "precision"), chosen_device)
    network, vocabulary = read_model(Path(model).expanduser())
    return Recognizer(network.to(chosen_device, chosen.weight_dtype), vocabulary, chosen.dtype)


def read_model(path: Path) -> tuple[CtcNetwork, Vocabulary]:
    if not path.exists():
        raise UserError(f"the model {path} does not exist. Give {_KINDS}.")
    if path.name in (CONFIG, WEIGHTS):
        return read_recognizer(path.parent)
    return read_recognizer(_model_folder(path)) if path.is_dir() else read_nemo(path)


def _model_folder(path: Path) -> Path:
    run = RunFolder(path)
    for folder in (path, run.model):
        if (folder / CONFIG).is_file():
            return folder
    if progress := run.checkpoints.newest():
        note(f"{path} is not finished, so its checkpoint of step {progress.step:,} is used")
        return run.checkpoints.path(progress.step)
    inside = [*sorted(path.glob("*.nemo")), *(found.parent for found in sorted(path.glob("*/config.yaml")))]
    raise UserError(f"{path} holds no model. Give {_KINDS}" + (f", such as {inside[-1]}." if inside else "."))
