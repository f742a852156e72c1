"""Restating a SentencePiece model for Hugging Face's `tokenizers`."""

from typing import Any, cast

import tokenizers
from tokenizers import Regex, decoders, models, normalizers, pre_tokenizers

from halfstep.data.text_tokenizers import Pieces

_SPACE = "▁"


def restated(tokenizer: Pieces) -> tokenizers.Tokenizer | None:
    """With the same ids. None for a model of whole words."""
    from sentencepiece import sentencepiece_model_pb2  # only an export needs it

    (proto := cast(Any, sentencepiece_model_pb2).ModelProto()).ParseFromString(tokenizer.content)
    if proto.trainer_spec.model_type == proto.trainer_spec.WORD:
        return None
    library, rules = tokenizers.Tokenizer(_model(proto)), proto.normalizer_spec
    steps: list[Any] = (
        [normalizers.Precompiled(rules.precompiled_charsmap)] if rules.precompiled_charsmap else []
    )
    if rules.remove_extra_whitespaces:
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
    is_suffix = proto.trainer_spec.treat_whitespace_as_suffix
    if rules.add_dummy_prefix:
        steps.append(
            normalizers.Replace(Regex(r"(?<=[\s\S])\z"), " ") if is_suffix else normalizers.Prepend(" ")
        )
    library.normalizer = normalizers.Sequence([*steps, normalizers.Replace(" ", _SPACE)])
    if symbols := _symbols(proto):
        escaped = ("".join(f"\\x{{{ord(each):x}}}" for each in symbol) for symbol in symbols)
        library.pre_tokenizer = pre_tokenizers.Split(Regex("|".join(escaped)), "isolated")
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    library.decoder = decoders.Sequence(
        [*steps, decoders.Strip(" ", int(rules.add_dummy_prefix and not is_suffix))]
    )
    has_end = tokenizer.end < len(proto.pieces)
    library.add_special_tokens([proto.pieces[tokenizer.end].piece if has_end else "<|endoftext|>"])
    return library


def _symbols(proto: Any) -> list[str]:
    """Those that the user defined, which are never cut or joined; the longest first."""
    return sorted(
        (each.piece for each in proto.pieces if each.type == each.USER_DEFINED), key=len, reverse=True
    )


def _model(proto: Any) -> Any:
    spec, pieces = proto.trainer_spec, proto.pieces
    unknown = next(number for number, each in enumerate(pieces) if each.type == each.UNKNOWN)
    if spec.model_type == spec.UNIGRAM:
        return models.Unigram([(each.piece, each.score) for each in pieces], unknown, spec.byte_fallback)
    # SentencePiece keeps no merges: it joins whichever neighbours make the piece with the best score.
    ids = {each.piece: number for number, each in enumerate(pieces)}
    joined = sorted((each for each in pieces if each.type == each.NORMAL), key=lambda each: -each.score)
    halves = ((each.piece[:cut], each.piece[cut:]) for each in joined for cut in range(1, len(each.piece)))
    return models.BPE(
        ids,
        [(left, right) for left, right in halves if left in ids and right in ids],
        unk_token=pieces[unknown].piece,
        fuse_unk=True,
        byte_fallback=spec.byte_fallback,
        ignore_merges=bool(_symbols(proto)),
    )
