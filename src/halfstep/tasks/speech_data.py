"""From a CTC config to checked clips, a vocabulary and a model that fit one another."""

from dataclasses import dataclass
from functools import partial

from halfstep.config.ctc import CtcConfig
from halfstep.config.speech_data import SpeechData
from halfstep.config.training import TrainingConfig
from halfstep.data.clips import Clips
from halfstep.data.hold_out import hold_out
from halfstep.data.splits import open_split
from halfstep.data.transcripts import check_text, keep_alignable, text_sample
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
    train: Clips
    val: Clips | None
    test: Clips | None


def open_splits(
    config: TrainingConfig, data: SpeechData, rate: int, *, need_text: bool
) -> tuple[Clips, Clips | None, Clips | None]:
    """The training, validation and test clips that the manifests name. Nothing is held out yet."""
    if not data.train.manifests:
        raise UserError(
            "there is no training data. Give --train MANIFEST, or set "
            f"{config.spelling('data.train.manifests')}."
        )
    if data.train.limit_batches == 0:
        raise UserError(
            f"{config.spelling('data.train.limit_batches')} is 0, which leaves nothing to train on."
        )
    opened = partial(
        open_split, sample_rate=rate, spelling=config.spelling, workers=data.workers, need_text=need_text
    )
    train = opened(data.train, name="train")
    val, test = (
        opened(split, name=name) if split.manifests and split.limit_batches != 0 else None
        for name, split in {"val": data.val, "test": data.test}.items()
    )
    return train, val, test


def with_validation(train: Clips, val: Clips | None, data: SpeechData) -> tuple[Clips, Clips | None]:
    """Hold training clips out if the config asks for that."""
    if not data.val.manifests and data.val.limit_batches != 0:
        train, val = hold_out(train, data.hold_out)
    return train, val or None


def open_corpus(config: CtcConfig, vocabulary: Vocabulary | None = None) -> tuple[CtcNetwork, SpeechCorpus]:
    """Also gives the model, without weights yet, since only it can tell which clips can be aligned."""
    train, val, test = open_splits(config, config.data, config.model.features.sample_rate, need_text=True)
    splits = {"train": train, "val": val, "test": test}
    samples = {name: text_sample(clips) for name, clips in splits.items() if clips}
    texts = (text for _, block in samples["train"].text_blocks() for text in block)
    vocabulary = vocabulary or build_vocabulary(config.vocabulary, texts)
    remedy = {"remedy": _FINE_TUNING_REMEDY} if config.init and not config.vocabulary.learn else {}
    if not remedy and not config.vocabulary.is_given:
        remedy = {"remedy": "The vocabulary is learnt from the training text, so add examples of them there."}
    for name, sample in samples.items():
        check_text(sample, vocabulary, name=name if sample.were_opened else f"sampled {name}", **remedy)
    train, val = with_validation(train, val, config.data)
    if not val:
        note("there is no validation data, so no error rate is measured while training. Give --val MANIFEST.")

    network = CtcNetwork(config.model, len(vocabulary.symbols))
    return network, SpeechCorpus(vocabulary, keep_alignable(train, vocabulary, network.frames_for), val, test)


def network_without_data(config: CtcConfig, vocabulary: Vocabulary | None = None) -> CtcNetwork:
    """For checking a config alone. A vocabulary that is still to be learnt is given its likely size."""
    settings = config.vocabulary
    if vocabulary or settings.is_given:
        return CtcNetwork(config.model, len((vocabulary or build_vocabulary(settings, [])).symbols))
    return CtcNetwork(config.model, ASSUMED_CHARACTERS if settings.kind == "characters" else settings.size)
