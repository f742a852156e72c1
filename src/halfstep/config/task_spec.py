"""`TaskSpec`: everything that the rest of halfstep knows about a task."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pkgutil import resolve_name
from typing import Any, Literal, NamedTuple

from halfstep.config.document import Document
from halfstep.config.training import TrainingConfig
from halfstep.errors import UserError
from halfstep.registry import DEFAULT_TASK, TASKS

_FLAG_NAMES = {
    "vocabulary.learn": "--new-vocabulary",
    "vocabulary.extend": "--extend-vocabulary",
    "model.features.edges": "--feature-style",
}


class MetricInfo(NamedTuple):
    """Describes how the console and the report show a metric."""

    title: str
    better: Literal["lower", "higher"] | None
    """It is None for a metric that does not measure the model's quality."""
    is_fraction: bool = True
    short_title: str | None = None
    is_error_rate: bool = False
    """Error rates are printed in percent, and reported separately for each validation set."""


@dataclass(frozen=True)
class TaskSpec:
    """Each task defines one as `SPEC` in its `spec.py`.

    That file is imported to read any config, so it wraps all functions in `registry.lazy`.
    """

    config: type[TrainingConfig]
    model_kind: str
    """Messages use this name for the task's model, such as "a speech model"."""
    command: str
    """The command that runs the model."""
    setup: Callable[..., Any]
    """The task's subclass of `TaskSetup`."""
    load: Callable[..., Any]
    """Takes a path and `LoadOptions`, and returns a model that has `evaluate` and `describe_scores`."""
    export: Callable[..., None] | None = None
    """Takes the model's path, the destination and `ExportOptions`."""
    read_network: Callable[..., Any] | None = None
    """Takes a path and returns the network, so that another task can start from its encoder."""
    read_weights: Callable[..., Any] | None = None
    """Takes a path and returns the weights by name, as the base of LoRA. The default is the network's."""
    finetune_config: type[TrainingConfig] | None = None
    """Replaces `config` when a run has `init`, so that the file may leave the model out."""
    metrics: Mapping[str, MetricInfo] = field(default_factory=dict)
    """The metrics are in the order of the report. One that is not listed is shown under its key."""
    show_example: Callable[..., Any] | None = None
    """Replaces `observe.report.examples.show_example` for the task's validation examples."""

    hf_needs_tokenizer_files: bool = True
    """Whether a download includes `tokenizer.json` and similar files."""
    is_nemo_config: Callable[[Document], bool] | None = None
    translate_nemo_config: Callable[..., Any] | None = None
    """Takes the root and `model` sections of a NeMo config, and returns the section of each split."""
    reads_nemo_files: bool = False
    """Whether `load` reads .nemo files."""

    @property
    def name(self) -> str:
        return str(self.config.model_fields["task"].default)

    def schema(self, has_init: bool) -> type[TrainingConfig]:
        return (has_init and self.finetune_config) or self.config

    def flag_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the run flags' settings under this task's config keys, and refuses those it lacks."""
        renamed = {}
        for key, value in settings.items():
            own_key = self.config.flag_keys.get(key, key)
            if own_key and own_key.partition(".")[0] in self.config.model_fields:
                renamed[own_key] = value
            elif value is not None:
                flag = _FLAG_NAMES.get(key, key)
                raise UserError(f"{flag} does not apply to the task {self.name}. Leave it out.")
        return renamed


def task_spec(name: str) -> TaskSpec:
    return resolve_name(f"halfstep.tasks.{TASKS[name]}.spec:SPEC")


def task_specs() -> list[TaskSpec]:
    return [task_spec(name) for name in TASKS]


def spec_for_nemo_config(document: Document) -> TaskSpec:
    """A config that no task claims belongs to the default task, whose reader says what is wrong with it."""
    claims = (spec for spec in task_specs() if spec.is_nemo_config and spec.is_nemo_config(document))
    return next(claims, task_spec(DEFAULT_TASK))


def known_metrics() -> dict[str, MetricInfo]:
    return {name: info for spec in task_specs() for name, info in spec.metrics.items()}


def error_rates() -> list[str]:
    return [name for name, info in known_metrics().items() if info.is_error_rate]
