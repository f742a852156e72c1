"""Finding the model that a run starts from."""

from pathlib import Path

from halfstep.api.ctc_loading import read_model
from halfstep.api.finding import find_model
from halfstep.api.flags import RunFlags
from halfstep.compat import hf_folder, hf_wav2vec2
from halfstep.compat.configs import LoadedConfig
from halfstep.compat.nemo_symbols import ListedPieces
from halfstep.config.ctc import CtcConfig
from halfstep.config.document import lookup
from halfstep.config.features import FEATURE_STYLES
from halfstep.config.fine_tuning import settle
from halfstep.config.pretraining import PretrainingConfig
from halfstep.data.sources import Source
from halfstep.data.vocabulary import SentencePieceVocabulary
from halfstep.errors import UserError
from halfstep.messages import note
from halfstep.models.pretraining import PretrainingNetwork
from halfstep.nn.weights import initialize
from halfstep.tasks.fine_tuning import Start
from halfstep.tasks.folder import is_model_folder, read_description
from halfstep.tasks.pretraining import read_pretrained
from halfstep.tasks.recognizer import read_recognizer


def find_start(
    loaded: LoadedConfig, checkpoint: Path | None, flags: RunFlags
) -> tuple[CtcConfig, Start | None]:
    """The settled config, and the run's own checkpoint if it has one, or else its `init`, or else nothing."""
    config, tokenizer = loaded.config, flags.get("tokenizer")
    assert isinstance(config, CtcConfig)
    if not config.init:
        if tokenizer:
            raise UserError(
                "--tokenizer supplies the tokenizer that the checkpoint of --init lacks, and there is no "
                f"--init. To train with a tokenizer, set {config.spelling('vocabulary.path')}."
            )
        return config, Start(*read_recognizer(checkpoint)) if checkpoint else None
    # Every run's config.yaml names its edges, so a file alone does not change those of the model.
    changes_edges = bool(flags.get("feature_style")) or "model.features.edges" in loaded.document.overridden
    edges = lookup(config.model, "features.edges") if changes_edges else None
    start = (
        Start(*read_recognizer(checkpoint))
        if checkpoint
        else _read_init(config, config.init, tokenizer, edges)
    )
    has_pieces = isinstance(start.vocabulary, SentencePieceVocabulary | ListedPieces)
    kind = "sentencepiece" if has_pieces else "characters" if start.vocabulary else config.vocabulary.kind
    return settle(config, start.network.config, kind, loaded.document, changes_edges=changes_edges), start


def _read_init(draft: CtcConfig, init: str, tokenizer: Source | None, edges: str | None) -> Start:
    style = next((style for style, meant in FEATURE_STYLES.items() if meant == edges), None)
    needs_tokenizer = not (draft.vocabulary.is_given or draft.vocabulary.learn)
    network, vocabulary = read_model(find_model(init), tokenizer, style, needs_tokenizer=needs_tokenizer)
    return Start(network, vocabulary if vocabulary.symbols else None)


def read_wav2vec2_start(init: str, config: PretrainingConfig) -> PretrainingNetwork:
    """To go on pre-training. A model that has only the encoder gets the config's other parts, newly drawn."""
    path = find_model(init)
    if is_model_folder(path) and read_description(path).get("task") == config.task:
        return read_pretrained(path)
    if hf_folder.model_type(path) and (network := hf_wav2vec2.read_for_pretraining(path)):
        return network
    trained, _ = read_model(path, None, None, needs_tokenizer=False)
    if (encoder := trained.config.encoder).kind != "wav2vec2":
        raise UserError(f"{init} is not a wav2vec 2.0 model, so it cannot be pre-trained. Give one that is.")
    note(f"{init} has only the encoder, so the quantizer and the projections for pre-training are new")
    changes = {"features": trained.config.features, "encoder": encoder, "share_quantizer": False}
    network = PretrainingNetwork(config.model.model_copy(update=changes))
    initialize(network, config.seed)
    network.encoder.load_state_dict(trained.encoder.state_dict())
    return network
