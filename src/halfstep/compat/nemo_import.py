"""From a .nemo file or a Lightning checkpoint to a network and its vocabulary."""

import re
from pathlib import Path

from halfstep import messages
from halfstep.compat.nemo_archive import SavedModel, open_archive
from halfstep.compat.nemo_checkpoint import is_checkpoint, read_checkpoint
from halfstep.compat.nemo_kinds import is_hybrid, refuse_other_kinds
from halfstep.compat.nemo_model import LOSS_PER, padding_caveat, translate_model
from halfstep.compat.nemo_symbols import Symbols
from halfstep.compat.nemo_translation import Block, Translation
from halfstep.compat.nemo_weights import import_weights, without_transducer
from halfstep.config.ctc import CtcModelConfig
from halfstep.config.features import FEATURE_STYLES, FeatureStyle
from halfstep.config.interpolation import interpolate
from halfstep.data.vocabulary import Vocabulary
from halfstep.models.ctc import CtcNetwork

LAST_OLD_VERSION = (2, 4)
_STYLES = {
    "old": "as up to NeMo 2.4 (each clip mirrored at its ends)",
    "new": "as from NeMo 2.5 (each clip padded with zeros)",
}


def read_nemo(
    path: Path,
    tokenizer: Path | None = None,
    feature_style: FeatureStyle | None = None,
    *,
    needs_tokenizer: bool = True,
) -> tuple[CtcNetwork, Vocabulary]:
    if is_checkpoint(path) or path.suffix == ".ckpt":
        return _import(read_checkpoint(path), tokenizer, feature_style, needs_tokenizer)
    with open_archive(path) as saved:
        return _import(saved, tokenizer, feature_style, needs_tokenizer)


def _import(
    saved: SavedModel, tokenizer: Path | None, feature_style: FeatureStyle | None, needs_tokenizer: bool
) -> tuple[CtcNetwork, Vocabulary]:
    document = saved.config
    has_transducer = is_hybrid(document)
    if not has_transducer:
        refuse_other_kinds(document)
    interpolate(document)
    translation = Translation(document, for_training=False)
    # Not opened: what else is at this level concerns training, and needs no accounting for.
    model = Block(translation, ("model",) if document.has("model.encoder") else ("",))
    head = Block(translation, (model.spelling("aux_ctc"),)) if has_transducer else model
    symbols = Symbols(saved, model, translate_model(model, head))
    style, explanation = _choose_style(model.get("nemo_version", str), feature_style)
    translation.put("model.features.edges", FEATURE_STYLES[style])
    translation.put("model.loss_per", LOSS_PER.get(str(head.peek("ctc_reduction")), "utterance"))
    config = translation.finish(CtcModelConfig, "model")

    vocabulary = symbols.vocabulary(tokenizer, needs_tokenizer=needs_tokenizer)
    network, state = CtcNetwork(config, len(vocabulary.symbols)), saved.read_weights()
    import_weights(network, without_transducer(state) if has_transducer else state, str(saved.path))
    if has_transducer:
        messages.note(
            f"{saved.path} is a hybrid model. Its CTC head is used and its transducer is left out, so "
            "transcripts are those that NeMo gives with decoder_type='ctc'"
        )
    for text in filter(None, [*translation.notes, padding_caveat(config)]):
        messages.note(text)
    messages.note(f"{saved.path} {explanation}")
    return network, vocabulary


def _choose_style(version: str | None, asked: FeatureStyle | None) -> tuple[FeatureStyle, str]:
    """The version is only a hint: a model that is fine-tuned in a later NeMo keeps its first one."""
    numbers = re.search(r"(\d{1,4})\.(\d{1,4})", version or "")
    is_old = numbers is None or (int(numbers[1]), int(numbers[2])) <= LAST_OLD_VERSION
    style: FeatureStyle = asked or ("old" if is_old else "new")
    features = f"{style}-style features, {_STYLES[style]}"
    if asked:
        return style, f"gets {features}, as was asked"
    hint = f"names NeMo {version}" if version else "names no NeMo version"
    other = "new" if is_old else "old"
    return style, f"{hint}, so it gets {features}; --feature-style {other} changes that"
