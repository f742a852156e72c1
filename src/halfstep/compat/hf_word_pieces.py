"""The tokenizers of Hugging Face's encoders, from whichever files they were saved as."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers

from halfstep.compat.hf_folder import special_token, tokenizer_settings
from halfstep.data.lines import read_lines
from halfstep.data.word_pieces import FILE, WordPieces, read_tokenizer
from halfstep.errors import UserError

_FRAME = {"cls_token": ("[CLS]", "<s>"), "sep_token": ("[SEP]", "</s>"), "unk_token": ("[UNK]", "<unk>")}


def read_word_pieces(path: Path) -> WordPieces:
    """Of a folder, or of one of its files."""
    folder = path if path.is_dir() else path.parent
    settings = tokenizer_settings(folder)
    names = (FILE, "vocab.txt", "vocab.json", "sentencepiece.bpe.model")
    file = (
        next((folder / name for name in names if (folder / name).is_file()), path) if path.is_dir() else path
    )
    if not file.is_file():
        raise UserError(f"{path} holds no tokenizer ({', '.join(names)}). Save the model's tokenizer there.")
    try:
        if file.name == "vocab.json":
            tokenizer = Tokenizer(models.BPE.from_file(str(file), str(folder / "merges.txt")))
            tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        elif file.suffix in (".json", ".model"):
            tokenizer = read_tokenizer(file) if file.suffix == ".json" else _unigrams(file)
        else:
            tokenizer = from_token_list("\n".join(read_lines(str(file))), settings)
    except UserError:
        raise
    except Exception as error:  # the libraries raise nothing more exact
        raise UserError(f"{file} is not a whole tokenizer ({error}). Copy all its files again.") from None
    return framed(tokenizer, settings, file)


def from_token_list(text: str, settings: Mapping[str, Any]) -> Tokenizer:
    """BERT's vocab.txt. Unless the settings say otherwise, one without capitals is an uncased model's."""
    tokens = [line.rstrip(" \t\r") for line in text.rstrip("\n").split("\n")]
    is_uncased = settings.get("do_lower_case", not any("A" <= token[:1] <= "Z" for token in tokens))
    numbers = {token: number for number, token in enumerate(tokens)}
    tokenizer = Tokenizer(
        models.WordPiece(numbers, unk_token=special_token(settings, "unk_token") or "[UNK]")
    )
    tokenizer.normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=settings.get("tokenize_chinese_chars", True),
        strip_accents=settings.get("strip_accents"),
        lowercase=is_uncased,
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    return tokenizer


def framed(tokenizer: Tokenizer, settings: Mapping[str, Any], source: object) -> WordPieces:
    numbers = []
    for key, usual in _FRAME.items():
        found = (tokenizer.token_to_id(token) for token in (special_token(settings, key), *usual) if token)
        if (number := next((number for number in found if number is not None), None)) is None:
            raise UserError(f"{source} has no token {' or '.join(usual)}. Give the tokenizer of an encoder.")
        numbers.append(number)
    return WordPieces(tokenizer, numbers[0], numbers[1], numbers[2])


def _unigrams(file: Path) -> Tokenizer:
    """XLM-R has four special tokens in place of SentencePiece's first three."""
    model = sentencepiece.SentencePieceProcessor(model_file=str(file))
    pieces = [(model.id_to_piece(number), model.get_score(number)) for number in range(3, len(model))]
    special = [(token, 0.0) for token in ("<s>", "<pad>", "</s>", "<unk>")]
    tokenizer = Tokenizer(models.Unigram([*special, *pieces], 3, False))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    return tokenizer
