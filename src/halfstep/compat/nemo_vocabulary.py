"""Translating the labels, which a NeMo config repeats in up to six places, or the tokenizer."""

from halfstep.compat.nemo_translation import OFF, Block

TOKENIZER_CHANGES = {"special_tokens custom_tokenizer": "changes to a tokenizer"}
_Place = tuple[Block, str]


def translate_vocabulary(root: Block, model: Block, decoder: Block, splits: dict[str, Block]) -> None:
    in_effect = [(decoder, "vocabulary"), *((split, "labels") for split in splits.values())]
    shared = [(model, "labels"), (root, "labels")]
    tokenizer = model.child("tokenizer")
    if tokenizer.exists:
        _translate_tokenizer(tokenizer)
        for block, name in [*in_effect, *shared, (decoder, "num_classes")]:
            block.ignore(name, "the tokenizer gives the vocabulary")
    elif labels := _translate_labels(in_effect, shared):
        decoder.derived("num_classes", len(labels), "the list of labels")
    else:
        decoder.ignore("num_classes", "the labels are learnt from the training text")
        model.translation.notes.append(
            "the config lists no labels, so they are learnt from the training text"
        )


def _check_tokenizer_type(tokenizer: Block) -> None:
    """NeMo calls every SentencePiece model `bpe`."""
    kind = tokenizer.take("type")
    if kind not in OFF and str(kind).lower() != "bpe":
        tokenizer.refuse_whole(
            f"halfstep does not support the type {kind} for a new vocabulary. Use SentencePiece (type bpe)."
        )
    else:
        tokenizer.refuse_if_on(TOKENIZER_CHANGES)


def _translate_tokenizer(tokenizer: Block) -> None:
    _check_tokenizer_type(tokenizer)
    tokenizer.ignore("vocab_path spe_tokenizer_vocab", "the SentencePiece model holds the vocabulary")
    tokenizer.ignore("hf_kwargs", "it applies to WordPiece tokenizers only")
    tokenizer.ignore("update_tokenizer", "the model is new, so it has no tokenizer to keep")
    tokenizer.ignore("model_path", "it names a file inside a .nemo archive")
    names = "dir" if str(tokenizer.peek("model_path")).startswith("nemo:") else "model_path dir"
    path = None if tokenizer.take(names) in OFF else tokenizer.get(names, str)
    tokenizer.put("vocabulary.kind", "sentencepiece", "type")
    tokenizer.put("vocabulary.path", path, names if path else "dir")
    if tokenizer.translation.setting("vocabulary.path") is None:
        tokenizer.translation.notes.append(
            f"{tokenizer.spelling('dir')} is not set, so a SentencePiece tokenizer of up to 1,024 pieces "
            "is learnt from the training text"
        )


def _translate_labels(in_effect: list[_Place], shared: list[_Place]) -> list[str]:
    """An override of any one list holds for all. Otherwise those that NeMo uses must agree."""
    places = [*in_effect, *shared]
    given = [(block, name) for block, name in places if block.take(name) not in OFF]
    overridden = [(block, name) for block, name in given if block.is_overridden(name)]
    deciding = overridden or [place for place in given if place in in_effect] or given[:1]
    if not deciding:
        return []
    first, first_name = deciding[0]
    key, labels = first.spelling(first_name), first.get(first_name, list[str], [])
    first.put("vocabulary.labels", labels, first_name)
    first.translation.spellings["vocabulary"] = key

    replaced = []
    for block, name in given:
        others = block.get(name, list[str], labels)
        if others != labels and (block, name) in deciding:
            block.refuse(
                name, f"these labels differ from {key} {_difference(others, labels)}. Make them equal."
            )
        elif others != labels:
            block.overrule(name, f"{key} takes its place")
            replaced.append(block.spelling(name))
    if replaced:
        first.translation.notes.append(
            f"the labels of {key} also replace {', '.join(dict.fromkeys(replaced))}"
        )
    return labels


def _difference(labels: list[str], others: list[str]) -> str:
    unshared = sorted(set(labels) ^ set(others))
    return f"in {', '.join(map(repr, unshared[:10]))}" if unshared else "in their order"
