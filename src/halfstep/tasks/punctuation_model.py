"""All that a punctuation model is made of, and its folder."""

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path

from halfstep.config.bert import PunctuationModelConfig
from halfstep.config.punctuation import WindowConfig
from halfstep.data.casing import Spellings
from halfstep.data.unspaced import has_unspaced_script
from halfstep.data.word_pieces import WordPieces
from halfstep.errors import UserError
from halfstep.models.bert import PunctuationNetwork
from halfstep.tasks.folder import CONFIG, read_description, with_weights, write_model

TASK = "punctuation"
_SPELLINGS = "spellings.json"


@dataclass
class PunctuationModel:
    network: PunctuationNetwork
    pieces: WordPieces
    marks: list[str]
    """What each class of the mark head writes."""
    capitals: list[bool]
    """Whether each class of the case head is a capital. A model that learnt no case has only one."""
    windows: WindowConfig
    spellings: Spellings = field(default_factory=Spellings)
    is_literal: bool = False
    """Words end only at spaces, and each label is applied as it is, as in the toolkit that trained it."""
    knows_unspaced: bool = False
    """It learnt a script without spaces, and so may put marks where the text has no space."""

    def save(self, folder: Path) -> None:
        description = {
            "task": TASK,
            "model": self.network.config.model_dump(mode="json"),
            "tokenizer": self.pieces.save(folder),
            "marks": self.marks,
            "capitals": self.capitals,
            "windows": self.windows.model_dump(),
            "knows_unspaced": self.knows_unspaced,
        }
        spellings = json.dumps(asdict(self.spellings), indent=1, ensure_ascii=False)
        (folder / _SPELLINGS).write_text(spellings + "\n", encoding="utf-8")
        write_model(folder, description, self.network)

    @classmethod
    def read(cls, folder: Path) -> "PunctuationModel":
        description = read_description(folder)
        try:
            config = PunctuationModelConfig.model_validate(description["model"])
            marks, capitals = description["marks"], description["capitals"]
            pieces = WordPieces.load(folder, description["tokenizer"])
            windows = WindowConfig.model_validate(description["windows"])
            spellings = Spellings(**json.loads((folder / _SPELLINGS).read_bytes()))
        except (AttributeError, KeyError, TypeError, ValueError, OSError) as error:
            raise UserError(
                f"{folder}: {CONFIG} or {_SPELLINGS} is missing, changed, or from a later halfstep: {error}"
            ) from None
        network = with_weights(PunctuationNetwork(config, len(marks), len(capitals)), folder)
        knows_unspaced = description.get("knows_unspaced", has_unspaced_script("".join(marks)))
        return cls(network, pieces, marks, capitals, windows, spellings, knows_unspaced=knows_unspaced)
