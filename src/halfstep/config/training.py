"""Settings that every task shares: optimizer, schedule, trainer and run folder."""

import re
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    PrivateAttr,
    model_validator,
)

from halfstep.config.schema import Probability, Section

Beta = Annotated[float, Field(ge=0, lt=1)]
PrecisionName = Literal["auto", "fp32", "bf16", "fp16", "fp64", "prefer-bf16", "prefer-fp16"]
BasePrecision = Literal["fp32", "bf16", "int8"]
DeviceName = Literal["auto", "cpu", "cuda"]


def _to_seconds(value: object) -> object:
    if isinstance(value, str) and re.fullmatch(r"(\d+:){2,3}\d+", value.strip()):
        parts = reversed(value.split(":"))
        return sum(int(part) * unit for part, unit in zip(parts, (1, 60, 3600, 86400), strict=False))
    try:
        return timedelta(**value).total_seconds() if isinstance(value, dict) else float(str(value))
    except (TypeError, ValueError, OverflowError):
        raise ValueError("a time is seconds, HH:MM:SS, DD:HH:MM:SS or {hours: 3, minutes: 50}") from None


Seconds = Annotated[PositiveFloat, BeforeValidator(_to_seconds)]


class OptimizerConfig(Section):
    """The optimizer and its hyperparameters."""

    name: Literal["novograd", "adam", "adamw", "sgd", "muon"] = "adamw"
    """The optimization algorithm. `muon` is for the matrices of the layers, with AdamW for other weights."""
    lr: NonNegativeFloat = 1e-3
    """The peak learning rate, or the scale factor with the `noam` schedule."""
    weight_decay: NonNegativeFloat = 0.0
    """The weight decay coefficient."""
    decay_vectors: bool = True
    """Whether weight decay also applies to biases and normalization weights."""
    betas: tuple[Beta, Beta] | None = None
    """The defaults are (0.95, 0.98) for Novograd and (0.9, 0.999) for the others."""
    eps: NonNegativeFloat = 1e-8
    """The term that Novograd, Adam and AdamW add to the denominator."""
    amsgrad: bool = False
    """Use AMSGrad, which divides by the largest second moment so far. It does not apply to SGD."""
    grad_averaging: bool = False
    """Novograd only: scale each gradient by 1 minus the first beta."""
    momentum: NonNegativeFloat = 0.0
    """SGD only: the momentum factor."""
    dampening: NonNegativeFloat = 0.0
    """SGD only: the dampening of the momentum."""
    nesterov: bool = False
    """SGD only: use Nesterov momentum."""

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
        "step",
        "cyclic",
    ] = "constant"
    """The shape of the decay. `step` is PyTorch's StepLR or ExponentialLR, and `cyclic` is its CyclicLR."""
    warmup_steps: NonNegativeInt | None = None
    """The number of steps in which the learning rate rises linearly to its peak."""
    warmup_ratio: Probability | None = None
    """The warm-up as a fraction of all steps, instead of `warmup_steps`."""
    hold_steps: NonNegativeInt | None = None
    """The number of steps at the peak learning rate between warm-up and decay."""
    hold_ratio: Probability | None = None
    """The hold phase as a fraction of all steps, instead of `hold_steps`."""
    floor_steps: NonNegativeInt | None = None
    """`cosine` only: the number of final steps at `min_lr`. If it is set, warm-up starts from 0."""
    floor_ratio: Probability | None = None
    """The final constant phase as a fraction of all steps, instead of `floor_steps`."""
    min_lr: NonNegativeFloat = 0.0
    """The learning rate at the end of the decay."""
    power: PositiveFloat = 1.0
    """The exponent of `polynomial`."""
    decay_rate: PositiveFloat = 0.5
    """The exponent of `noam_hold`."""
    model_width: PositiveInt | None = None
    """`noam` divides the optimizer's `lr` by the square root of this."""
    total_steps: PositiveInt | None = None
    """The step at which the schedule ends. The default is the length of the run."""
    gamma: Annotated[float, Field(gt=0, le=1)] | None = None
    """The factor of each decay of `step`, or of the amplitude at each step of an `exp_range` cycle."""
    step_size: PositiveInt | None = None
    """`step` only: the number of steps between decays. The default is one epoch."""
    step_size_up: PositiveInt = 2000
    """`cyclic` only: the number of steps in which the learning rate rises from `min_lr` to its peak."""
    step_size_down: PositiveInt | None = None
    """`cyclic` only: the number of steps in which it falls again. The default is `step_size_up`."""
    mode: Literal["triangular", "triangular2", "exp_range"] = "triangular"
    """`cyclic` only: whether the amplitude is constant, halves in each cycle, or decays by `gamma`."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for phase in ("warmup", "hold", "floor"):
            if getattr(self, f"{phase}_steps") is not None and getattr(self, f"{phase}_ratio") is not None:
                raise ValueError(
                    f"the {phase} is given both in steps and as a ratio; set one of them to null"
                )
        if self.name == "noam" and self.model_width is None:
            raise ValueError("the Noam schedule needs the model's width")
        if self.name == "step" and self.gamma is None:
            raise ValueError("this schedule needs gamma, the factor of each decay")
        return self


class EarlyStopConfig(Section):
    """Early stopping, which ends the run when validation stops improving."""

    monitor: str | None = None
    """The validation metric to watch. The default is `output.monitor`, with its mode."""
    mode: Literal["min", "max"] = "min"
    """Whether a lower or a higher `monitor` is better."""
    patience: NonNegativeInt = 10
    """The number of consecutive validations without improvement that ends the run."""
    min_gain: NonNegativeFloat = 0.0
    """The margin by which a result must beat the best to count as an improvement (`min_delta`)."""
    good_enough: float | None = None
    """The stopping threshold: a better result ends the run at once."""
    hopeless: float | None = None
    """The divergence threshold: a worse result ends the run at once."""
    min_steps: NonNegativeInt = 0
    """The minimum number of steps before early stopping."""
    min_epochs: NonNegativeInt = 0
    """The minimum number of epochs before early stopping."""


class RecomputeConfig(Section):
    """Activation checkpointing, which recomputes activations in the backward pass to save memory."""

    method: Literal["uniform", "block"] = "uniform"
    """`uniform` keeps one input for every `layers` layers of a GPT, and for every layer of an encoder.
    `block` recomputes only the first `layers` of the model, or of each pipeline stage."""
    layers: PositiveInt = 1
    """The number of layers that `method` refers to."""


class EmaConfig(Section):
    """An exponential moving average (EMA) of the weights, which is validated and saved as the model."""

    decay: Probability = 0.999
    """The share of the average that each update keeps."""
    every: PositiveInt = 1
    """The number of steps between updates."""


class FrozenModule(Section):
    """A module that is not trained in a range of steps. A name alone stands for the whole run."""

    name: str
    """Consecutive parts of its weights' names, such as `encoder`, `attention.query` or `layers.1?`."""
    first_step: PositiveInt = 1
    """The first step in which it is frozen."""
    last_step: PositiveInt | None = None
    """The last step in which it is frozen. The default is the end of the run."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, values: object) -> object:
        return {"name": values} if isinstance(values, str) else values

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.last_step is not None and self.last_step < self.first_step:
            raise ValueError("the last step in which a module is frozen cannot be before the first")
        return self

    @property
    def is_permanent(self) -> bool:
        return self.first_step == 1 and self.last_step is None

    def covers(self, step: int) -> bool:
        return self.first_step <= step <= (self.last_step or step)


class LoraConfig(Section):
    """Low-rank adaptation (LoRA): the `init` model is frozen, and each target learns a product B × A."""

    rank: PositiveInt = 16
    """The rank of each adapter. `--lora RANK` sets it."""
    alpha: PositiveFloat | None = None
    """An adapter's output is multiplied by alpha / rank. The default is twice the rank."""
    dropout: Beta = 0.0
    """The dropout rate of the adapters' inputs."""
    targets: list[str] | None = None
    """The matrices to adapt, such as `[query, value]`, or `[qkv]` in a GPT. The default is all."""
    train: list[str] = Field(default_factory=list)
    """The modules to train in full, such as `[head, "*_norm"]`. Weights that are new always are."""
    base_precision: Literal["auto", BasePrecision] = "auto"
    """The type that the frozen matrices are held in. `auto` is the fastest, but int8 only above 500M
    parameters, and fp32 with `--precision fp32`."""

    @property
    def scale(self) -> float:
        return (self.alpha or 2 * self.rank) / self.rank


class TrainerConfig(Section):
    """The run's length, devices, precision, logging and validation."""

    max_steps: PositiveInt | None = None
    """The number of optimizer steps. Without this or `max_epochs`, a run lasts 100 epochs."""
    max_epochs: PositiveInt | None = None
    """The number of epochs. If `max_steps` is set too, the first limit reached ends the run."""
    max_time: Seconds | None = None
    """Save and stop this long after each start: seconds, `[DD:]HH:MM:SS` or `{hours: 3, minutes: 50}`."""
    early_stop: EarlyStopConfig | None = None
    accumulate: PositiveInt = 1
    """Gradient accumulation: the number of micro-batches per device in each optimizer step."""
    devices: PositiveInt | Literal[-1] = 1
    """The data-parallel size, or -1 for all devices. Global batch = batch size × devices × accumulate."""
    tensor_parallel: PositiveInt = 1
    """The tensor-parallel size, in processes for each of `devices`. The global batch is unchanged."""
    pipeline_parallel: PositiveInt = 1
    """The number of pipeline stages for each of `devices`."""
    sequence_parallel: bool = False
    """With tensor parallelism, also shard the residual stream and the norms' activations by token."""
    fsdp: bool = False
    """Shard weights, gradients and optimizer state across the data-parallel processes (FSDP)."""
    fsdp_devices: PositiveInt | None = None
    """Hybrid sharding: shard only within groups of this many devices, such as one host's GPUs."""
    recompute: RecomputeConfig | None = None
    ema: EmaConfig | None = None
    device: DeviceName = "auto"
    """The device type. `auto` selects a GPU if there is one."""
    threads: PositiveInt | None = None
    """The number of compute threads per process. By default the processes share the host's cores."""
    nccl_timeout: Seconds = 1800
    """How long a GPU waits for the others in a collective before the run fails, as for `max_time`."""
    sync_batchnorm: bool = False
    """Compute batch-norm statistics across all devices. Results then depend on the number of devices."""
    precision: PrecisionName = "auto"
    """The compute precision. A `prefer-` value applies only on hardware where that type is fast."""
    loss_scale: PositiveFloat = 2.0**12
    """The initial fp16 loss scale. A step that overflows is retried with half the scale."""
    loss_scale_steps: PositiveInt = 1000
    """The loss scale doubles after this many steps without an overflow."""
    clip_norm: PositiveFloat | None = None
    """Clip the global gradient norm to this value."""
    clip_value: PositiveFloat | None = None
    """Clip each gradient element to this absolute value."""
    log_every: PositiveInt = 10
    """The number of steps between training rows in `metrics.jsonl`."""
    timing_window: PositiveInt | None = None
    """The number of recent steps over which logged speeds are averaged. The default is `log_every`."""
    profile_step: NonNegativeInt | None = None
    """The step to profile, or 0 for none. The default is an early step on a CPU and the last on a GPU."""
    val_every_epochs: PositiveFloat = 1.0
    """The number of epochs between validations, such as 0.25. The last step is always validated."""
    val_every_steps: PositiveInt | None = None
    """The number of steps between validations, instead of `val_every_epochs`."""
    val_in_precision: bool = False
    """Validate in the run's `precision` instead of fp32. It is faster, but `evaluate` may score otherwise."""
    val_at_start: bool | None = None
    """Validate before the first step too, to compare with. The default is to do so when a run with `init` has
    several validation sets."""
    progress_bar: bool = True
    """Show a progress bar."""

    @property
    def processes_per_replica(self) -> int:
        return self.tensor_parallel * self.pipeline_parallel


class WandbConfig(Section):
    project: str | None = None
    """The W&B project."""
    name: str | None = None
    """The run's display name in W&B."""
    entity: str | None = None
    """The user or team that owns the project."""
    group: str | None = None
    """The group of runs that this one belongs to."""
    job_type: str | None = None
    """The run's job type within its group."""
    id: str | None = None
    """The W&B run id."""
    notes: str | None = None
    """A description of the run."""
    tags: list[str] | None = None
    """The run's tags."""
    offline: bool = False
    """Log to `wandb/` in the run folder, and send nothing."""


class OutputConfig(Section):
    """The run folder, its checkpoints and its loggers."""

    parent: str = "runs"
    """Without `--out`, a run goes to a numbered folder in PARENT/NAME."""
    resume: bool = False
    """Without `--out`, continue the newest of those folders instead of starting another."""
    must_resume: bool = False
    """With `resume`, fail if there is no run to continue."""
    resume_from: str | None = None
    """A checkpoint from another run to resume from, including its optimizer state and step."""
    tensorboard: bool = True
    """Write the metrics as TensorBoard events too."""
    wandb: WandbConfig | None = None
    """Also log to Weights & Biases, if it is installed."""
    monitor: str | None = None
    """The validation metric that ranks checkpoints. The default is the task's main metric."""
    mode: Literal["min", "max"] = "min"
    """Whether a lower or a higher `monitor` is better."""
    keep_best: NonNegativeInt | Literal[-1] = 1
    """The number of best checkpoints to keep in addition to the last two, or -1 to keep all."""
    model: Literal["last", "best", "average"] = "last"
    """The checkpoint that becomes the run's `model/`. `average` averages the best ones that are kept."""
    save_every_minutes: PositiveFloat = 10.0
    """Checkpoints are written at each validation and at least this often."""
    save_every_steps: PositiveInt | None = None
    """Also write a checkpoint at each multiple of this step."""


class TrainingConfig(Section):
    """The settings that the training engine needs. Each task's config extends this class."""

    task: str
    name: str = "run"
    """The name of the run, which is used for its folder and its report."""
    seed: NonNegativeInt = 0
    """The random seed for weight initialization, data order, augmentation and dropout."""
    optimizer: OptimizerConfig = OptimizerConfig()
    schedule: ScheduleConfig = ScheduleConfig()
    trainer: TrainerConfig = TrainerConfig()
    output: OutputConfig = OutputConfig()
    lora: LoraConfig | None = None
    compile: bool = False
    """Compile the model's repeated layers with `torch.compile`."""

    if TYPE_CHECKING:
        init: str | None
        """Each task declares this field itself, to document what it takes from the pretrained model."""

    fixed_keys: ClassVar[tuple[str, ...]] = ()
    """The task's settings that determine its saved tensors, which a resumed run cannot change."""
    harmless_keys: ClassVar[tuple[str, ...]] = ()
    """The task's settings that can change on resuming without affecting the result."""
    flag_keys: ClassVar[dict[str, str | None]] = {}
    """Maps a command-line flag's usual config key to this task's key, or to None if it has none."""
    _spellings: dict[str, str] = PrivateAttr(default_factory=dict)

    @property
    def spellings(self) -> dict[str, str]:
        return self._spellings

    def spelling(self, key: str) -> str:
        """Returns the name that the user's own file has for this dotted key, for use in messages."""
        return self._spellings.get(key, key)

    def spelled_as(self, spellings: dict[str, str]) -> Self:
        renamed = self.model_copy()
        renamed._spellings = dict(spellings)
        return renamed
