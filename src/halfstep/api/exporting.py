"""Writing a model in another toolkit's format."""

from pathlib import Path

from halfstep.api.ctc_loading import read_model
from halfstep.api.finding import find_model, task_of
from halfstep.api.language_loading import export_gpt
from halfstep.compat.nemo_export import write_nemo
from halfstep.config.features import FeatureStyle
from halfstep.data.sources import Source
from halfstep.errors import UserError


def export(
    model: Source, dest: Source, *, tokenizer: Source | None = None, feature_style: FeatureStyle | None = None
) -> Path:
    """Write a speech model as a .nemo file, or a language model as a folder for transformers."""
    target = Path(dest).expanduser()
    if task_of(source := find_model(model)) == "language":
        export_gpt(source, model, target, tokenizer)
        return target
    if target.suffix != ".nemo" or target.is_dir():
        raise UserError(
            f"a model cannot be exported to {target}. Give the name of a file that ends in .nemo."
        )
    if target.exists() and target.samefile(source):
        raise UserError(f"{target} is the model that is being exported. Give another name for the new file.")
    write_nemo(target, *read_model(source, tokenizer, feature_style))
    return target
