"""Writing a .nemo file."""

import io
import os
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import sentencepiece
import torch
import yaml

from halfstep.compat.nemo_archive import CONFIG, WEIGHTS
from halfstep.compat.nemo_export_config import model_sections
from halfstep.compat.nemo_model import padding_caveat
from halfstep.compat.nemo_weights import export_weights
from halfstep.config.features import FeatureConfig
from halfstep.data.vocabulary import SentencePieceVocabulary, Vocabulary
from halfstep.errors import UserError
from halfstep.files import replacing
from halfstep.messages import listed, warn
from halfstep.models.ctc import CtcNetwork

_VERSIONS = {"reflect": "2.4.0", "zeros": "3.0.0"}
"""For each kind of edges, a release that computes them. That is how the feature style is kept."""
_MODELS = "nemo.collections.asr.models"
_TOKENIZER = {
    "type": "bpe",
    "dir": ".",
    "model_path": "nemo:tokenizer.model",
    "vocab_path": "nemo:vocab.txt",
    "spe_tokenizer_vocab": "nemo:tokenizer.vocab",
}


def write_nemo(path: Path, network: CtcNetwork, vocabulary: Vocabulary) -> None:
    config, obstacles = model_sections(network.config, network.encoder.width, vocabulary.symbols)
    if obstacles:
        raise UserError(
            f"{path} is not written, because NeMo cannot express this model. Train one without:"
            f"{listed(obstacles)}"
        )
    features, files = network.config.features, {}
    assert isinstance(features, FeatureConfig)
    split: dict[str, Any] = {"manifest_filepath": None, "sample_rate": features.sample_rate, "batch_size": 16}
    if isinstance(vocabulary, SentencePieceVocabulary):
        config |= {"tokenizer": _TOKENIZER, "target": f"{_MODELS}.ctc_bpe_models.EncDecCTCModelBPE"}
        files = _tokenizer_files(vocabulary)
    else:
        config |= {"labels": vocabulary.symbols, "target": f"{_MODELS}.ctc_models.EncDecCTCModel"}
        split["labels"] = vocabulary.symbols
    config |= {"train_ds": split | {"shuffle": True}, "validation_ds": split | {"shuffle": False}}
    config["nemo_version"] = _VERSIONS[features.edges]

    weights = io.BytesIO()
    torch.save(export_weights(network), weights)
    text = yaml.dump(config, Dumper=_Dumper, sort_keys=False, allow_unicode=True)
    _write_archive(path, {CONFIG: text.encode(), **files, WEIGHTS: weights.getvalue()})
    if features.edges == "reflect":
        warn(
            "this model has old-style features, as up to NeMo 2.4. Later releases restore it but compute "
            "other features at the ends of each clip, so their transcripts can differ. halfstep reads the "
            "file back unchanged."
        )
    if caveat := padding_caveat(network.config):
        warn(f"{caveat}.")


class _Dumper(yaml.SafeDumper):
    """Writes each item of a list in full and in quotes, so that no reader takes a symbol for a number."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_sequence(
        self, tag: str, sequence: Any, flow_style: bool | None = None
    ) -> yaml.SequenceNode:
        node = super().represent_sequence(tag, sequence, flow_style)
        for item, value in zip(node.value, sequence, strict=True):
            if isinstance(value, str):
                item.style = '"'
        return node


def _tokenizer_files(vocabulary: SentencePieceVocabulary) -> dict[str, bytes]:
    """NeMo uses only the model, but wants the two lists of its pieces beside it."""
    processor = sentencepiece.SentencePieceProcessor(model_proto=vocabulary.model)
    scored = (f"{piece}\t{processor.get_score(token):g}\n" for token, piece in enumerate(vocabulary.symbols))
    marked = (f"##{piece}".removeprefix("##▁") or piece for piece in vocabulary.symbols)
    return {
        "tokenizer.model": vocabulary.model,
        "tokenizer.vocab": "".join(scored).encode(),
        "vocab.txt": "".join(f"{piece}\n" for piece in marked).encode(),
    }


def _write_archive(path: Path, files: Mapping[str, bytes]) -> None:
    try:
        with replacing(path) as draft, draft.open("wb") as file:
            with tarfile.open(fileobj=file, mode="w") as tar:
                for name, data in files.items():
                    member = tarfile.TarInfo(f"./{name}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise UserError(
            f"{path} cannot be written: {error.strerror}. Make room, or give another path."
        ) from None
