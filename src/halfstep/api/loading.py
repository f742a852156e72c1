"""Opening anything that names a model."""

import os
from pathlib import Path
from typing import Literal

import torch

from halfstep.compat import hf_folder, hub, nemo_archive
from halfstep.compat.hf_wav2vec2 import read_wav2vec2
from halfstep.compat.nemo_import import read_nemo
from halfstep.compat.nemo_symbols import no_tokenizer_is_missing
from halfstep.config.document import lookup
from halfstep.config.features import FEATURE_STYLES, FeatureStyle
from halfstep.config.training import DeviceName, PrecisionName
from halfstep.config.validation import one_of
from halfstep.data.sources import Source
from halfstep.data.vocabulary import CharacterVocabulary, Vocabulary
from halfstep.engine.precision import choose_device, choose_precision
from halfstep.engine.run_folder import RunFolder
from halfstep.errors import UserError
from halfstep.kernels import native
from halfstep.kernels.prepared import has_fast_int8
from halfstep.messages import note
from halfstep.models.ctc import CtcNetwork
from halfstep.nn.weights import prepare
from halfstep.tasks import pretraining
from halfstep.tasks.fine_tuning import without_head
from halfstep.tasks.folder import CONFIG, WEIGHTS, is_model_folder, read_description
from halfstep.tasks.int8 import use_int8
from halfstep.tasks.recognizer import Recognizer, read_recognizer
from halfstep.tasks.replicas import replicas_of

InferencePrecision = Literal[PrecisionName, "int8"]
_KINDS = "a run folder, a model folder, a .nemo or .ckpt file, or a Hugging Face repository"


def load(
    model: Source,
    *,
    device: DeviceName = "auto",
    devices: int = 1,
    precision: InferencePrecision = "fp32",
    tokenizer: Source | None = None,
    feature_style: FeatureStyle | None = None,
) -> Recognizer:
    """Open a run, checkpoint or model folder, a .nemo or .ckpt file, or a Hugging Face repository.

    `tokenizer` supplies the one that a checkpoint lacks. `feature_style` replaces the model's own: "old" is
    how NeMo computed features up to 2.4. `devices` is how many GPUs share the batches. The precision "int8"
    is for x86 CPUs.
    """
    chosen_device = choose_device(one_of(device, DeviceName, "device"))
    one_of(precision, InferencePrecision, "precision")
    is_int8 = precision == "int8" and _suits_int8(chosen_device)
    chosen = choose_precision("fp32" if precision == "int8" else precision, chosen_device)
    network, vocabulary = read_model(find_model(model), tokenizer, feature_style)
    if not vocabulary.symbols:
        raise UserError(
            f"{model} is only pre-trained: it has no CTC head, so it cannot write text. Fine-tune it with "
            f"`halfstep train CONFIG --init {model}`, or give a model that was fine-tuned."
        )
    network.to(chosen_device, chosen.weight_dtype)
    if is_int8:
        use_int8(network)
    elif native.handles(network.head.weight):
        prepare(network.encoder, chosen.dtype)
    return Recognizer(network, vocabulary, chosen.dtype, replicas_of(network, chosen_device, devices))


def _suits_int8(device: torch.device) -> bool:
    if device.type != "cpu":
        raise UserError("int8 is for CPUs only. On a GPU use --precision auto, or else add --device cpu.")
    if not has_fast_int8():
        note("int8 is only fast with the compiled kernels on an x86 CPU with AVX2, so fp32 is used")
    return has_fast_int8()


def find_model(model: Source) -> Path:
    """A model folder, or one of NeMo's files. Only text can name a repository, and only if no path fits."""
    path = Path(os.path.expanduser(model))  # noqa: PTH111 (pathlib raises for an unknown user)
    if path.is_dir():
        return _model_in(path)
    if path.exists():
        return path.parent if path.name in (CONFIG, WEIGHTS, *hf_folder.WEIGHTS) else path
    if isinstance(model, str) and (repository := hub.repository_named(model)):
        return hub.download(repository, model)
    raise UserError(f"the model {path} does not exist. Give {_KINDS}.")


def read_model(
    path: Path, tokenizer: Source | None, feature_style: FeatureStyle | None, *, needs_tokenizer: bool = True
) -> tuple[CtcNetwork, Vocabulary]:
    """Of a path that `find_model` gave. A model that is only pre-trained has a vocabulary without symbols."""
    style = one_of(feature_style, FeatureStyle, "feature_style") if feature_style else None
    supplied = Path(tokenizer).expanduser() if tokenizer else None
    if not path.is_dir():
        return read_nemo(path, supplied, style, needs_tokenizer=needs_tokenizer)
    is_foreign = bool(hf_folder.model_type(path))
    if style and (is_foreign or lookup(read_description(path), "model.encoder.kind") == "wav2vec2"):
        note("--feature-style has no effect, as the model takes the waveform and not mel features")
        style = None
    if is_foreign:
        return read_wav2vec2(path, supplied, needs_tokenizer=needs_tokenizer)
    if tokenizer:
        raise no_tokenizer_is_missing(path)
    if read_description(path).get("task") == pretraining.TASK:
        return without_head(pretraining.read_pretrained(path)), CharacterVocabulary([])
    return read_recognizer(path, FEATURE_STYLES[style] if style else None)


def _model_in(path: Path) -> Path:
    run = RunFolder(path)
    for folder in (path, run.model):
        if is_model_folder(folder):
            if (newest := max(run.checkpoints.steps(), default=0)) > run.finished_step > 0:
                note(
                    f"this is the model that {path} finished with at step {run.finished_step:,}. "
                    f"Its later training is in {run.checkpoints.path(newest)}"
                )
            return folder
    if progress := run.checkpoints.newest():
        note(f"{path} is not finished, so its checkpoint of step {progress.step:,} is used")
        return run.checkpoints.path(progress.step)
    archives = [*sorted(path.glob("[!.]*.nemo")), *path.glob(nemo_archive.WEIGHTS)]
    if len(archives) == 1:
        return archives[0]
    if archives:
        raise UserError(f"{path} holds {len(archives)} models. Give one of them, such as {archives[0]}.")
    for folder in (path, run.model):
        if (folder / CONFIG).is_file():
            return folder  # reading it says what is wrong with it
    inside = [
        *sorted(path.glob("*.ckpt")),
        *sorted(path.glob("step-*")),
        *sorted(path.glob("checkpoints/*.nemo")),
        *(found.parent for found in sorted(path.glob("*/config.yaml"))),
    ]
    raise UserError(f"{path} holds no model. Give {_KINDS}" + (f", such as {inside[-1]}." if inside else "."))
