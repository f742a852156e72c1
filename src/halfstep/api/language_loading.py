"""Opening a language model."""

import os
from pathlib import Path

from halfstep.api.finding import require_kind
from halfstep.compat import hf_folder
from halfstep.compat.hf_gpt2 import read_gpt2
from halfstep.compat.named_tokenizers import find_tokenizer, means_characters
from halfstep.data.sources import Source
from halfstep.data.text_tokenizers import Characters, Tokenizer
from halfstep.errors import UserError
from halfstep.tasks.language import TASK, TrainedGpt, read_gpt


def read_trained(path: Path, name: Source, tokenizer: Source | None) -> TrainedGpt:
    """Of a path that `find_model` gave. `tokenizer` must be the model's own, or supply one that it lacks."""
    require_kind(path, name, TASK)
    wanted = os.fspath(tokenizer) if tokenizer else None
    if hf_folder.model_type(path):
        trained = read_gpt2(path, lambda: find_tokenizer(wanted) if wanted else None)
    else:
        trained = read_gpt(path)
    if wanted:
        require_tokenizer(wanted, trained.tokenizer, name)
    return trained


def require_tokenizer(wanted: str, own: Tokenizer, model: Source, how: str = "trained") -> None:
    if not (
        isinstance(own, Characters)
        if means_characters(wanted)
        else find_tokenizer(wanted).fingerprint == own.fingerprint
    ):
        raise UserError(
            f"{model} was {how} with another tokenizer ({own}) than {wanted}. To keep that one, name no "
            "tokenizer; for the other, start again from the text."
        )
