"""Settings that every task shares: optimizer, schedule, trainer and run folder."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from halfstep.config.section import Probability, Section

Beta = Annotated[float, Field(ge=0, lt=1)]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16", "fp64", "prefer-bf16", "prefer-fp16"]
DeviceName = Literal["auto", "cpu", "cuda"]


class OptimizerConfig(Section):
    name: Literal["novograd", "adam", "adamw", "sgd"] = "adamw"
    lr: NonNegativeFloat = 1e-3
    weight_decay: NonNegativeFloat = 0.0
    betas: tuple[Beta, Beta] | None = None
    """(0.95, 0.98) for Novograd and (0.9, 0.999) for Adam and AdamW if absent."""
    eps: NonNegativeFloat = 1e-8
    amsgrad: bool = False
    grad_averaging: bool = False
    """Novograd only."""
    momentum: NonNegativeFloat = 0.0
    """SGD only, like `dampening` and `nesterov`."""
    dampening: NonNegativeFloat = 0.0
    nesterov: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.nesterov and (self.momentum == 0 or self.dampening != 0):
            raise ValueError("nesterov needs a momentum above 0 and no dampening")
        return self


class ScheduleConfig(Section):
    """The learning rate as a function of the optimizer step: warm-up, hold, then the named decay."""

    name: Literal[
        "constant",
        "cosine",
        "linear",
        "polynomial",
        "square",
        "square_root",
        "one_minus_square_root",
        "inverse_square_root",
        "noam",
        "noam_hold",
    ] = "constant"
    warmup_steps: NonNegativeInt | None = None
    warmup_ratio: Probability | None = None
    hold_steps: NonNegativeInt | None = None
    """Steps at the peak rate between warm-up and decay."""
    hold_ratio: Probability | None = None
    floor_steps: NonNegativeInt | None = None
    """`cosine` only: steps at `min_lr` at the end. With these, warm-up starts from 0."""
    floor_ratio: Probability | None = None
    min_lr: NonNegativeFloat = 0.0
    power: PositiveFloat = 1.0
    """The exponent of `polynomial`."""
    decay_rate: PositiveFloat = 0.5
    """The exponent of `noam_hold`."""
    model_width: PositiveInt | None = None
    """`noam` divides the optimizer's `lr` by the square root of this."""
    total_steps: PositiveInt | None = None
    """Where the schedule ends; the length of the run if absent."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for phase in ("warmup", "hold", "floor"):
            if getattr(self, f"{phase}_steps") is not None and getattr(self, f"{phase}_ratio") is not None:
                raise ValueError(
                    f"the {phase} is given both in steps and as a ratio; set one of them to null"
                )
        if self.name == "noam" and self.model_width is None:
            raise ValueError("the Noam schedule needs the model's width")
        return self


class TrainerConfig(Section):
    max_steps: PositiveInt | None = None
    max_epochs: PositiveInt | None = None
    """With `max_steps` too, the earlier of the two ends the run."""
    accumulate: PositiveInt = 1
    devices: PositiveInt | Literal[-1] = 1
    """The global batch is batch size × devices × accumulate, on any machine. -1 counts the devices found."""
    device: DeviceName = "auto"
    precision: PrecisionName = "auto"
    """A `prefer-` type is used only where it is fast; the others are obeyed exactly."""
    clip_norm: PositiveFloat | None = None
    clip_value: PositiveFloat | None = None
    log_every: PositiveInt = 10
    val_every_epochs: PositiveFloat = 1.0
    """0.25 validates four times an epoch. The last step is always validated."""
    val_every_steps: PositiveInt | None = None
    """Replaces `val_every_epochs`."""
    progress_bar: bool = True


class OutputConfig(Section):
    parent: str = "runs"
    """Without `--out`, a run goes to a numbered folder in PARENT/NAME."""
    resume: bool = False
    """Without `--out`, continue the newest of those folders instead of starting another."""
    tensorboard: bool = True
    monitor: str | None = None
    """The validation metric that ranks checkpoints; the task's main one if absent."""
    mode: Literal["min", "max"] = "min"
    keep_best: NonNegativeInt | Literal[-1] = 1
    """How many of the best checkpoints to keep beside the last two; -1 keeps all."""
    model: Literal["last", "best"] = "last"
    """Which checkpoint becomes the run's `model/`."""
    save_every_minutes: PositiveFloat = 10.0
    """Checkpoints are written at each validation and at least this often."""


class TrainingConfig(Section):
    """What the engine needs to know about a run. Each task's config extends it."""

    name: str = "run"
    seed: NonNegativeInt = 0
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    trainer: TrainerConfig = TrainerConfig()
    output: OutputConfig = OutputConfig()

    _spellings: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def spellings(self) -> dict[str, str]:
        return self._spellings

    def spelling(self, key: str) -> str:
        """What the user's own file calls the setting with this dotted key, for messages."""
        return self._spellings.get(key, key)

    def spelled_as(self, spellings: dict[str, str]) -> Self:
        renamed = self.model_copy()
        renamed._spellings = dict(spellings)
        return renamed
