"""What setting up a run means for a CTC recogniser."""

import torch
from torch import Tensor, nn

from halfstep.api.ctc_loading import read_model
from halfstep.api.flags import RunFlags
from halfstep.api.resuming import Origin
from halfstep.api.speech_setup import SpeechSetup
from halfstep.api.start import find_start
from halfstep.compat.configs import LoadedConfig
from halfstep.compat.nemo_resume import read_training_state
from halfstep.config.ctc import CtcConfig
from halfstep.data.vocabulary import Vocabulary
from halfstep.errors import UserError
from halfstep.messages import counted, note
from halfstep.nn.weights import initialize
from halfstep.tasks.ctc import CtcTask
from halfstep.tasks.fine_tuning import Start, freeze
from halfstep.tasks.folder import fill
from halfstep.tasks.speech_data import network_without_data, open_corpus


class CtcSetup(SpeechSetup):
    config: CtcConfig

    def __init__(self, loaded: LoadedConfig, origin: Origin, flags: RunFlags) -> None:
        self._origin = origin
        config, self._start = find_start(loaded, origin.checkpoint, flags)
        config = origin.with_first_init(config)
        if foreign := origin.foreign_checkpoint:
            self._start = Start(
                *read_model(foreign, None, None, needs_tokenizer=not config.vocabulary.is_given)
            )
        if config.trainer.sync_batchnorm and config.model.encoder.model_dump().get("layer_drop"):
            raise UserError(
                "--sync-batchnorm needs every device to run every layer, which "
                f"{config.spelling('model.encoder.layer_drop')} prevents. Do without one of them."
            )
        self.config = config
        self.metric_names = CtcTask.metric_names_for(config)

    def model_without_data(self) -> nn.Module:
        return network_without_data(self.config, self._kept_vocabulary())

    def open_task(self) -> tuple[CtcTask, str]:
        task = CtcTask(self.config, *open_corpus(self.config, self._kept_vocabulary()))
        if self._start and not (self._origin.checkpoint or self._origin.foreign_checkpoint):
            self._start.report(task.vocabulary)
        freeze(task.model, self.config.freeze)
        return task, counted(len(task.vocabulary.symbols), "symbol")

    def read_foreign_state(self, task: CtcTask) -> tuple[int, dict[str, Tensor]]:
        assert self._origin.foreign_checkpoint
        saved = self._start.vocabulary if self._start else None
        if self.config.vocabulary.labels and saved and saved.symbols != task.vocabulary.symbols:
            raise UserError(
                f"{self._origin.foreign_checkpoint} has other labels than the config, so its run cannot "
                "go on. To start from its weights, give it as --init."
            )
        state = read_training_state(self._origin.foreign_checkpoint, task.model, self.config.optimizer)
        note("the weights, the optimizer and the step are NeMo's; the order of the data is halfstep's own")
        return state.step, state.optimizer

    def fill_weights(self, task: CtcTask, dtype: torch.dtype) -> None:
        initialize(task.model, self.config.seed)
        task.model.to(dtype)
        if self._start and (source := self._origin.checkpoint or self._origin.foreign_checkpoint):
            fill(task.model, self._start.network.state_dict(), source)
        elif self._start:
            self._start.fill(task.model, task.vocabulary)
        self._start = None  # a second copy of the weights, which training does not need

    def _kept_vocabulary(self) -> Vocabulary | None:
        """That of the checkpoint, or that of `init` unless the config asks for another."""
        asks_for_another = self.config.vocabulary.is_given or self.config.vocabulary.learn
        is_kept = self._origin.checkpoint or not asks_for_another
        return self._start.vocabulary if self._start and is_kept else None
