"""Reading a .nemo file: a tar archive of a config, weights and perhaps a tokenizer."""

import io
import re
import tarfile
import zlib
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

import sentencepiece
import torch
from torch import Tensor

from halfstep import messages
from halfstep.compat.nemo_kinds import refuse_other_kinds
from halfstep.compat.nemo_model import translate_model
from halfstep.compat.nemo_translation import OFF, Block, Translation
from halfstep.compat.nemo_vocabulary import check_tokenizer_type
from halfstep.compat.nemo_weights import import_weights
from halfstep.config import reading
from halfstep.config.ctc import CtcModelConfig
from halfstep.config.interpolation import interpolate
from halfstep.errors import UserError

CONFIG = "model_config.yaml"
WEIGHTS = "model_weights.ckpt"
MAX_MEMBERS = 1000
MAX_UNPACKED_BYTES = 16 << 30
MAX_TOKENIZER_BYTES = 64 << 20
MAX_COMPRESSION = 100
"""How many times its own size an archive may unpack to. Weights hardly compress at all."""
LAST_REFLECTING_VERSION = (2, 4)


@dataclass(frozen=True)
class NemoModel:
    config: CtcModelConfig
    labels: list[str] | None
    """The characters, if there is no tokenizer."""
    tokenizer: bytes | None
    """The SentencePiece model."""
    weights: dict[str, Tensor]
    """Under halfstep's names."""


def read_nemo(path: Path) -> NemoModel:
    try:
        with tarfile.open(path) as tar:
            return _read_model(_Archive(path, tar))
    except (FileNotFoundError, IsADirectoryError, PermissionError) as error:
        raise UserError(f"{path} cannot be read: {error.strerror}. Give the path of a .nemo file.") from None
    except (tarfile.TarError, EOFError, OSError, zlib.error):
        raise UserError(
            f"{path} is not a .nemo file, or is damaged: it cannot be read as a tar archive. "
            "Download or copy it again (from a Git repository, with `git lfs pull`)."
        ) from None


class _Archive:
    """The plain files of a tar archive, by name without their folders. Nothing is written to disk."""

    def __init__(self, path: Path, tar: tarfile.TarFile) -> None:
        self.path = path
        self.members: dict[str, tarfile.TarInfo] = {}
        self._tar = tar
        room = min(MAX_UNPACKED_BYTES, MAX_COMPRESSION * path.stat().st_size + MAX_TOKENIZER_BYTES)
        for count, member in enumerate(tar, start=1):
            room -= member.size
            if count > MAX_MEMBERS or room < 0:
                raise UserError(f"{path} unpacks to far more than a model needs. Check where it came from.")
            name = PurePosixPath(member.name.replace("\\", "/")).name
            if member.isfile() and not name.startswith("._"):  # macOS adds those
                self.members[name] = member

    def read(self, name: str, limit: int) -> bytes:
        member = self.members.get(name)
        file = self._tar.extractfile(member) if member else None
        if member is None or file is None:
            raise UserError(f"{self.path} holds no {name}. Give a file that NeMo's save_to() wrote.")
        if member.size > limit:
            raise UserError(f"{self.path}: {name} is over the limit of {limit >> 20:,} MB. Check the file.")
        return file.read()


def _read_model(archive: _Archive) -> NemoModel:
    document = reading.parse_yaml(archive.read(CONFIG, reading.MAX_BYTES), f"{archive.path} ({CONFIG})")
    refuse_other_kinds(document)
    interpolate(document)
    translation = Translation(document)
    # Not opened: what else is at this level concerns training, and needs no accounting for.
    model = Block(translation, ("model",) if document.has("model.encoder") else ("",))
    decoder = translate_model(model, for_training=False)
    decoder.ignore("num_classes vocabulary", "the weights and the tokenizer give them")
    tokenizer = model.child("tokenizer", strict=False)
    check_tokenizer_type(tokenizer)
    labels = None if tokenizer.exists else _labels(model, decoder)
    version = model.get("nemo_version", str)
    reflects = _is_old(version)
    translation.put("model.features.edges", "reflect" if reflects else "zeros")
    config = translation.finish(CtcModelConfig, "model")

    pieces = _tokenizer(archive, tokenizer) if tokenizer.exists else None
    symbols = _count_pieces(pieces, archive.path) if pieces is not None else len(labels or [])
    weights = import_weights(_state_dict(archive), config, symbols, str(archive.path))
    for text in translation.notes:
        messages.note(text)
    if reflects:
        age = f"was saved by NeMo {version}" if version else "names no NeMo version"
        messages.note(
            f"{archive.path} {age}, so its features are computed as up to NeMo 2.4, "
            "with each clip mirrored at its ends"
        )
    return NemoModel(config, labels, pieces, weights)


def _is_old(version: str | None) -> bool:
    numbers = re.search(r"(\d{1,4})\.(\d{1,4})", version or "")
    return numbers is None or (int(numbers[1]), int(numbers[2])) <= LAST_REFLECTING_VERSION


def _labels(model: Block, decoder: Block) -> list[str]:
    for block, name in ((decoder, "vocabulary"), (model, "labels"), (model, "train_ds.labels")):
        if block.peek(name) not in OFF:
            return block.get(name, list[str], [])
    decoder.refuse("vocabulary", "the model has neither labels nor a tokenizer. Save it again with them.")
    return []


def _tokenizer(archive: _Archive, tokenizer: Block) -> bytes:
    """The config names the file as `nemo:NAME`; early releases give a stale path or none."""
    name = re.split(r"[:/\\]", str(tokenizer.peek("model_path") or "tokenizer.model"))[-1]
    models = [member for member in archive.members if member.endswith(".model")]
    return archive.read(models[0] if len(models) == 1 else name, MAX_TOKENIZER_BYTES)


def _count_pieces(tokenizer: bytes, path: Path) -> int:
    processor = sentencepiece.SentencePieceProcessor()
    try:
        processor.LoadFromSerializedProto(tokenizer)
    except RuntimeError:
        raise UserError(f"{path}: its tokenizer is damaged. Download or copy the model again.") from None
    return processor.get_piece_size()


def _state_dict(archive: _Archive) -> dict[str, Tensor]:
    data = io.BytesIO(archive.read(WEIGHTS, MAX_UNPACKED_BYTES))
    try:
        state = torch.load(data, map_location="cpu", weights_only=True)
    except Exception:  # a damaged pickle can raise nearly anything
        state = None
    if isinstance(state, dict):
        state = state.get("state_dict", state)
    if not isinstance(state, dict) or not all(
        isinstance(name, str) and isinstance(value, Tensor) for name, value in state.items()
    ):
        raise UserError(
            f"{archive.path}: {WEIGHTS} is damaged, or holds more than named tensors, which is not safe "
            "to load. Download the model again, or save it again with NeMo's save_to()."
        )
    return state
