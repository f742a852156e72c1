"""Translating the keys that start a run from a trained model, and those that freeze parts of it."""

from halfstep.compat.nemo_translation import OFF, SWITCHED_OFF, Block
from halfstep.config.ctc import FreezeConfig

_STARTS = (
    "init",
    "init_from_nemo_model",
    "init_from_pretrained_model",
    "init_from_ptl_ckpt",
    "restore_from_path",
    "pretrained_model",
)


def translate_start(root: Block, model: Block) -> None:
    """Fill in `init`. Comes first, because with it the model's own sections may be absent."""
    for name in _STARTS:
        root.ignore(name, SWITCHED_OFF)
        model.ignore(name, SWITCHED_OFF)
    root.ignore("init_strict", "the model's weights must always fit its own config")
    places = {block.spelling(name): (block, name) for block in (root, model) for name in _STARTS}
    given = [(block, name) for block, name in places.values() if block.peek(name) not in OFF]
    overridden = [(block, name) for block, name in given if block.is_overridden(name)]
    deciding = [] if "init" in root.translation.flags else overridden or given
    winner = deciding[0][0].spelling(deciding[0][1]) if deciding else "--init"
    for block, name in given:
        if (block, name) not in deciding:
            block.ignore(name, f"{winner} takes its place")
        elif block.spelling(name) != winner:
            block.refuse(name, f"{winner} names a model to start from too. Set one of the two to null.")
        elif isinstance(block.peek(name), dict):
            block.refuse(
                name,
                "halfstep does not support taking parts of models (include, exclude). Give one model's name "
                "or path; if its vocabulary differs, the output layer is adapted.",
            )
        else:
            block.put("init", block.get(name, str), name)


def translate_freezing(root: Block, model: Block) -> None:
    """`freeze` is halfstep's own section, which NeMo's files may have too."""
    root.child("freeze").copy("freeze", {name: name for name in FreezeConfig.model_fields})
    if model.peek("freeze_updates.enabled") in OFF:
        model.ignore("freeze_updates", SWITCHED_OFF)
    elif model.take("freeze_updates") and model.peek("freeze_updates.modules") == {"encoder": -1}:
        model.put("freeze.encoder", True, "freeze_updates")
    else:
        model.refuse(
            "freeze_updates",
            "halfstep can freeze only the encoder, and only for the whole run. Set modules to {encoder: -1}; "
            "to unfreeze it later, start another run with --init.",
        )
