"""From a CTC config to checked clips, a vocabulary and a model that fit one another."""

from dataclasses import dataclass

from halfstep.config.ctc import CtcConfig
from halfstep.config.speech_data import SpeechSplit
from halfstep.data.corpus import Clip, open_split
from halfstep.data.hold_out import hold_out
from halfstep.data.transcripts import check_text, keep_alignable
from halfstep.data.vocabulary import Vocabulary, build_vocabulary
from halfstep.errors import UserError
from halfstep.messages import note
from halfstep.models.ctc import CtcNetwork

ASSUMED_CHARACTERS = 28
_FINE_TUNING_REMEDY = (
    "Add --new-vocabulary to learn one from the training text (symbols that the model has keep their "
    "weights), or rewrite the text."
)


@dataclass(frozen=True)
class SpeechCorpus:
    vocabulary: Vocabulary
    train: list[Clip]
    val: list[Clip]
    test: list[Clip]


def open_corpus(config: CtcConfig, vocabulary: Vocabulary | None = None) -> tuple[CtcNetwork, SpeechCorpus]:
    """Also gives the model, without weights yet, since only it can tell which clips can be aligned."""
    data = config.data
    if not data.train.manifests:
        raise UserError(
            "there is no training data. Give --train MANIFEST, or set "
            f"{config.spelling('data.train.manifests')}."
        )
    if data.train.limit_batches == 0:
        raise UserError(
            f"{config.spelling('data.train.limit_batches')} is 0, which leaves nothing to train on."
        )

    def clips(split: SpeechSplit, name: str) -> list[Clip]:
        if not split.manifests or split.limit_batches == 0:
            return []
        rate = config.model.features.sample_rate
        return open_split(split, rate, name=name, spelling=config.spelling, workers=data.workers)

    train, val, test = clips(data.train, "train"), clips(data.val, "val"), clips(data.test, "test")
    vocabulary = vocabulary or build_vocabulary(
        config.vocabulary, (clip.utterance.text or "" for clip in train)
    )
    remedy = {"remedy": _FINE_TUNING_REMEDY} if config.init and not config.vocabulary.learn else {}
    if not remedy and not config.vocabulary.is_given:
        remedy = {"remedy": "The vocabulary is learnt from the training text, so add examples of them there."}
    for name, split in {"train": train, "val": val, "test": test}.items():
        check_text(split, vocabulary, name=name, **remedy)
    if not data.val.manifests and data.val.limit_batches != 0:
        train, val = hold_out(train, data.hold_out)
    if not val:
        note("there is no validation data, so no error rate is measured while training. Give --val MANIFEST.")

    network = CtcNetwork(config.model, len(vocabulary.symbols))
    train = keep_alignable(train, vocabulary, network.frames_for)
    return network, SpeechCorpus(vocabulary, train, val, test)


def network_without_data(config: CtcConfig, vocabulary: Vocabulary | None = None) -> CtcNetwork:
    """For checking a config alone. A vocabulary that is still to be learnt is given its likely size."""
    settings = config.vocabulary
    if vocabulary or settings.is_given:
        return CtcNetwork(config.model, len((vocabulary or build_vocabulary(settings, [])).symbols))
    return CtcNetwork(config.model, ASSUMED_CHARACTERS if settings.kind == "characters" else settings.size)
