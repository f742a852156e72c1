"""Settling the config of a run that starts from a trained model."""

import copy
from typing import Any

from halfstep import messages
from halfstep.config.ctc import CtcConfig, CtcModelConfig
from halfstep.config.document import Document, assign, lookup, walk
from halfstep.config.validation import shown, validate

_ADJUSTABLE = {
    *("dropout", "input_dropout", "position_dropout", "attention_dropout"),
    *("layer_drop", "layer_drop_mode", "layer_drop_from"),
    *("dither", "edges", "init", "head_init"),
}
"""The names of the settings that the config decides. The trained model decides the others."""


class FineTuningDraft(CtcConfig):
    """A config with `init`, before that model is read. `model` holds what the config asks for."""

    model: Any = None


def settle(draft: CtcConfig, trained: CtcModelConfig, vocabulary_kind: str, document: Document) -> CtcConfig:
    """The config with the trained model's architecture and features, and with a note where it had others."""
    values = trained.model_dump(mode="json")
    asked = _asked_for(draft, values, document)
    encoder, other = asked["encoder"], values["encoder"]
    differences = []
    if _outline(encoder) != _outline(other):
        differences.append(f"{draft.spelling('model.encoder')}: {_outline(other)}, not {_outline(encoder)}")
        del asked["encoder"]
    for key, value in walk(asked):
        if isinstance(value, dict | list) or value == lookup(values, key):
            continue
        if key.rpartition(".")[2] in _ADJUSTABLE:
            assign(values, key, value)
        else:
            differences.append(
                f"{draft.spelling(f'model.{key}')}: {shown(lookup(values, key))}, not {shown(value)}"
            )
    if differences:
        messages.note(
            f"the architecture and the features are those of {draft.init}, where the config differs:"
            f"{messages.listed(differences, 8)}"
        )
    vocabulary = draft.vocabulary
    if not vocabulary.is_decided:
        if "kind" in vocabulary.model_fields_set and vocabulary.kind != vocabulary_kind:
            messages.note(
                f"{draft.spelling('vocabulary.kind')} has no effect: the model's vocabulary is kept, unless "
                "the config names another or --new-vocabulary is given"
            )
        vocabulary = vocabulary.model_copy(update={"kind": vocabulary_kind})
    settled = CtcConfig(**{**dict(draft), "model": values, "vocabulary": vocabulary})
    return settled.spelled_as(draft.spellings)


def _asked_for(draft: CtcConfig, trained: dict[str, Any], document: Document) -> dict[str, Any]:
    """The config's model, checked, with the trained model's settings wherever it gives none."""
    wishes, model = dict(draft)["model"] or {}, copy.deepcopy(trained)
    is_other_kind = lookup(wishes, "encoder.kind") not in (None, model["encoder"]["kind"])
    if is_other_kind or lookup(wishes, "encoder.blocks") or lookup(wishes, "encoder.layers"):
        del model["encoder"]  # the config describes one of its own
    values = {**draft.model_dump(), "model": model}
    for key, value in walk({"model": wishes}):
        if not isinstance(value, dict):
            assign(values, key, value)
    return validate(CtcConfig, values, document, draft.spellings).model.model_dump(mode="json")


def _outline(encoder: dict[str, Any]) -> str:
    """Encoders whose outlines agree have the same keys."""
    blocks = encoder.get("blocks")
    return f"{messages.counted(len(blocks), 'block')} of the Jasper family" if blocks else "a Conformer"
