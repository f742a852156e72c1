"""Prepares a run for its first step. With several processes, only the first one does this."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from halfstep.config.document import Document, walk
from halfstep.config.recipes import earlier_settings
from halfstep.config.task_spec import task_spec
from halfstep.config.training import BasePrecision, TrainingConfig
from halfstep.data.loader import loader_threads
from halfstep.engine.adapter_folder import is_adapter_folder, unmerged
from halfstep.engine.checkpoints import OPTIMIZER
from halfstep.engine.distributed.mesh import Mesh, build_mesh, check_sizes, model_parallel_keys
from halfstep.engine.distributed.model_parallel import WeightSource
from halfstep.engine.distributed.trainer import ModelParallelTrainer
from halfstep.engine.distributed.world import World, cores_per_process, default_threads, using_threads
from halfstep.engine.lora import FrozenBase, LoraSetup, resolve_precisions
from halfstep.engine.memory_plan import MemoryPlan, MemoryPlanner, Workload
from halfstep.engine.precision import Precision, choose_device, choose_precision
from halfstep.engine.run_folder import RunFolder
from halfstep.engine.run_plan import RunPlan, monitored
from halfstep.engine.setup.flags import RunFlags, out_folder
from halfstep.engine.setup.launch import Request, processes_for
from halfstep.engine.setup.resume import ResumeState, find_resume_state, resumed_config
from halfstep.engine.setup.task import TaskSetup
from halfstep.engine.task import Task
from halfstep.engine.trainer import Trainer
from halfstep.errors import UserError
from halfstep.formats.tensors import StoredTensors, read_tensors
from halfstep.kernels.devices import (
    choose_kernels,
    compute_resources,
    device_name,
    kernels_in_use,
    use_kernels,
)
from halfstep.kernels.memory import keep_freed_memory, return_large_blocks
from halfstep.messages import counted, gigabytes, note, say, warn
from halfstep.nn.freezing import freeze_statistics, layers_of
from halfstep.observe.advice import BatchSetting
from halfstep.observe.gauges import memory_limit

_ESTIMATE_ERROR = 0.15
_MOST_BYTES_PER_FLOP = 0.1
"""A bound on a micro-batch's activations, which spares most runs the time of a simulation."""


@dataclass
class Checked:
    """The result of `check`. A field is None if a problem ended the check before it was known."""

    task: str | None = None
    parameters: int | None = None
    global_batch: int | None = None
    precision: str | None = None
    steps: int | None = None
    ignored: dict[str, str] = field(default_factory=dict)
    """The config's keys that have no effect here, each with the reason."""
    problems: list[str] = field(default_factory=list)
    notable: list[str] = field(default_factory=list)
    """The keys of `ignored` that may matter."""
    memory: dict[str, int] | None = None
    """The estimated bytes on each device: weights, gradients, optimizer, activations, runtime and total."""
    flops: float | None = None
    """The model FLOPs of the whole run."""
    hardware: str | None = None
    mfu: float | None = None
    seconds: float | None = None
    """With `hardware`, the time of the run at `mfu`."""
    layouts: list[dict[str, Any]] = field(default_factory=list)
    """With `hardware`, parallel layouts that fit: `name`, `devices`, `memory`, `seconds` and `overrides`."""


@dataclass
class PreparedRun:
    """Everything that a process needs to run training steps."""

    task: Task[Any]
    run_plan: RunPlan
    precision: Precision
    device_type: str
    workers: int
    batch: BatchSetting
    optimizer: Mapping[str, Tensor]
    mesh: Mesh
    values: WeightSource | None
    """The weights of a model-parallel model, which is still on the meta device."""
    base: FrozenBase | None
    """The base model of LoRA, whose matrices the model still lacks."""

    def trainer(self, world: World, precision: Precision) -> Trainer[Any]:
        arguments = (self.task, self.run_plan.config, world, precision)
        return (
            ModelParallelTrainer(*arguments, self.values) if self.values else Trainer(*arguments, self.base)
        )

    @contextmanager
    def placed(self, world: World, kernels: dict[str, bool] | None = None) -> Iterator[World]:
        """Assigns this process its device, its share of the host's cores, and the first process's kernels.

        `kernels` holds those of the run so far, and is updated.
        """
        kernels = {} if kernels is None else kernels
        if self.device_type == "cpu":
            keep_freed_memory()
            if self.mesh.fsdp > 1:  # FSDP allocates and frees whole layers constantly
                return_large_blocks()
        is_alone_on_gpu = self.device_type == "cuda" and world.size == 1
        world = replace(world, gpu_timeout=timedelta(seconds=self.run_plan.config.trainer.nccl_timeout))
        world = world.on(choose_device("cuda") if is_alone_on_gpu else torch.device(self.device_type))
        threads = default_threads(world, cores_per_process(world))
        with (
            using_threads(self.run_plan.config.trainer.threads or threads),
            torch.random.fork_rng([world.device] if self.device_type == "cuda" else []),
        ):
            kernels |= world.from_first(partial(choose_kernels, world.device, self.precision.dtype, kernels))
            use_kernels(kernels)
            means = (compute_resources if self.device_type == "cpu" else kernels_in_use)(world.device)
            each = f"{world.size} processes, each on " * (world.size > 1)
            say(f"device: {each}{device_name(world.device)}, {means}")
            yield (world := world.arranged(self.mesh))
            world.leave_groups()


def count_parameters(model: nn.Module) -> int:
    return sum(weight.numel() for weight in model.parameters())


class Setup:
    """The stages that `train`, `profile` and `check` share. They record their results in `found`."""

    def __init__(
        self, request: Request, world: World, found: Checked, *, resumes: bool = True, plans: bool = False
    ) -> None:
        """With `plans`, the device mesh is that of the processes which `train` would start."""
        flags, self.world = request.flags, world
        # A run that is resumed remembers the model that it started from.
        out = out_folder(flags)
        named = ResumeState.within(RunFolder(out)) if out and resumes else None
        earlier_init = named.progress.settings.get("init") if named else None
        loaded = request.load(earlier_init)
        found.task, found.ignored, found.notable = loaded.config.task, loaded.ignored, loaded.notable
        if loaded.ignored:
            count = len(loaded.ignored)
            note(f"the config has {counted(count, 'key')} without effect here; `halfstep check` lists them")
        fresh = ResumeState(RunFolder.numbered(loaded.config, newest=False))
        self.resume = find_resume_state(loaded.config, named) if resumes else fresh
        if not self.resume.progress.hashes_dropout and (earlier := earlier_settings(request.source)):
            note("the recipe has changed since this run began, and the run keeps the earlier one")
            loaded = replace(request, overrides=[*earlier, *request.overrides]).load(earlier_init)
        self.device = choose_device(loaded.config.trainer.device, is_required=flags.get("device") == "cuda")
        progress = self.resume.progress
        self.resume.refuse_other_task(loaded.config.task)
        with unmerged(self.resume.checkpoint):
            task_setup = task_spec(loaded.config.task).setup(loaded, self.resume, flags)
        self.task_setup: TaskSetup[Any, Any] = task_setup
        config, checkpoint = self.task_setup.config, self.resume.checkpoint
        if config.init and not (checkpoint or self.resume.foreign_checkpoint):
            say(f"starting from the weights of {config.init}, with a new optimizer and schedule")
        if checkpoint:
            config = resumed_config(config, progress, checkpoint.parent.parent)
        if config.trainer.devices == -1:
            config = config.with_value("trainer.devices", self._replicas_found())
        self.config = self.task_setup.config = config
        monitored(self.config, self.task_setup.metric_names)
        self.precision = choose_precision(self.config.trainer.precision, self.device, kept=progress.precision)
        self._base_precision: BasePrecision | None = None
        if config.lora:
            self._check_lora()
            size = count_parameters(self.task_setup.model_without_data())
            self.precision, self._base_precision = resolve_precisions(
                config, self.precision, self.device, size
            )
        found.precision, (found.global_batch, how) = self.precision.name, self.task_setup.global_batch()
        say(f"precision: {self.precision.name} ({self.precision.reason})")
        say(f"global batch: {how}")
        processes = world.size
        if model_parallel_keys(self.config):
            check_sizes(self.config, self.task_setup.model_without_data())
            processes = processes_for(request) if plans else processes
        self.mesh = build_mesh(self.config, processes)
        _report_layout(self.config, loaded.document, flags, world, self.mesh, self.device)

    def _check_lora(self) -> None:
        if not self.config.init:
            raise UserError("LoRA adapts a trained model. Give --init MODEL, or leave --lora out.")
        if keys := model_parallel_keys(self.config):
            raise UserError(f"LoRA does not work with model parallelism. Leave out --lora or {keys[0]}.")
        source = self.resume.checkpoint or self.resume.foreign_checkpoint
        if source and not is_adapter_folder(source):
            raise UserError(
                f"{source} was not trained with LoRA, so it cannot resume with it. To start from its "
                "weights, give it as --init, with another --out."
            )

    def _replicas_found(self) -> int:
        if self.device.type == "cpu":
            return 1
        is_launched = self.world.rank_info is not None and self.world.rank_info.launcher != "halfstep"
        found = self.world.size if is_launched else torch.cuda.device_count()
        return max(found // self.task_setup.config.trainer.processes_per_replica, 1)

    def _batch(self) -> BatchSetting:
        is_stated = bool(stated_global_batch(self.config.model_dump()))
        return replace(self.task_setup.batch_setting(), is_global_batch_stated=is_stated)

    def open_data(self) -> tuple[Task[Any], RunPlan]:
        task, remark = self.task_setup.open_task()
        say(f"model: {count_parameters(task.model):,} parameters, {remark}")
        if self.config.trainer.recompute and not layers_of(task.model):
            warn(f"{self.config.spelling('trainer.recompute')} has no effect, as the model has no layers.")
        self._lora = LoraSetup(task.model, self.config) if self.config.lora else None
        run_plan, resume = RunPlan(self.config, task), self.resume
        run_plan.report()
        self._optimizer: dict[str, Tensor] = {}
        if resume.foreign_checkpoint:
            resume.progress.step, self._optimizer = self.task_setup.read_foreign_state(task)
        if resume.progress.step > run_plan.total_steps > resume.folder.finished_step:
            source = resume.foreign_checkpoint or self.config.output.resume_from
            raise UserError(
                f"{resume.folder.path if resume.is_own else source} has already made "
                f"{counted(resume.progress.step, 'step')}, more than the {run_plan.total_steps:,} asked for. "
                "Raise --max-steps, or start another run."
            )
        most, mesh = task.train.plan.micro_batches_per_step, self.mesh
        accumulate = self.config.trainer.accumulate
        more_parts = (
            f"For the same global batch in more parts, use {self._batch().in_more_parts(accumulate)}."
        )
        if most < mesh.replicas:
            idle = mesh.size - most * mesh.size // mesh.replicas
            warn(
                f"a step has {counted(most, 'micro-batch')}, so {idle} of the {mesh.size} devices have no "
                f"work. {more_parts}"
            )
        elif (waiting := mesh.bubble_fraction(most)) > 0.25:
            note(f"the pipeline's stages wait for one another for {waiting:.0%} of a step. {more_parts}")
        return task, run_plan

    def memory_planner(self, model: nn.Module, workload: Workload | None = None) -> MemoryPlanner:
        return MemoryPlanner(
            model, self.config, self.precision, self.device.type, self._base_precision, workload
        )

    @property
    def _memory_per_device(self) -> float:
        is_launched = self.world.rank_info is not None and self.world.rank_info.launcher != "halfstep"
        sharing = self.mesh.size if self.device.type == "cpu" and not is_launched else 1
        return memory_limit(self.device) / sharing

    def require_memory(self, plan: MemoryPlan) -> None:
        """Refuses a run that is too large even if the estimate of its activations is too high."""
        if plan.total - _ESTIMATE_ERROR * plan.activations <= (limit := self._memory_per_device):
            return
        remedy = "Use a smaller model" + ", --lora 16" * bool(self.config.init and not self.config.lora)
        if plan.total - plan.activations < limit:
            smaller = self._batch().in_more_parts(self.config.trainer.accumulate, 4)
            remedy = f"Use smaller micro-batches ({smaller}), trainer.recompute.method=uniform"
        raise UserError(
            f"the run needs {plan} on each device, and {gigabytes(limit)} is available. {remedy}, or more "
            "memory. `halfstep check` with --hardware h100, or another GPU, lists the layouts that fit."
        )

    def _check_memory(self, task: Task[Any], steps: range) -> None:
        """Examples of different sizes get a real trial before the first step, so they need no estimate."""
        planner, recompute = self.memory_planner(task.model), self.config.trainer.recompute
        self.require_memory(plan := planner.plan(self.mesh, recompute))
        if task.train.sizes is None and (workload := Workload.of(task, steps)):
            most = plan.total + _MOST_BYTES_PER_FLOP * task.flops(workload.micro)
            if most > self._memory_per_device:
                self.require_memory(replace(planner, workload=workload).plan(self.mesh, recompute))

    def prepare(self, task: Task[Any], run_plan: RunPlan) -> PreparedRun:
        self._check_memory(task, range(run_plan.total_steps))
        checkpoint, device_type, values = self.resume.checkpoint, self.device.type, None
        fill_weights = partial(self.task_setup.fill_weights, task, self.precision.weight_dtype)
        if self.mesh.is_model_parallel:
            values = self.task_setup.weight_source(task)
        elif self._lora:
            self._lora.fill(fill_weights)
        else:
            fill_weights()
        self.task_setup.pretrained = None  # a second copy of the weights, which training does not need
        base = None
        if lora := self._lora:
            assert self._base_precision
            base = lora.resume(checkpoint) if checkpoint else lora.start(task, self._base_precision)
            freeze_statistics(task.model)
            trained = sum(weight.numel() for weight in task.model.parameters() if weight.requires_grad)
            say(f"LoRA: {lora.describe(base)}; {trained:,} parameters to train")
        read = StoredTensors if values else read_tensors
        optimizer = read(checkpoint / OPTIMIZER) if checkpoint else self._optimizer
        workers, batch = loader_threads(device_type, self.config.data.workers), self._batch()
        return PreparedRun(
            task, run_plan, self.precision, device_type, workers, batch, optimizer, self.mesh, values, base
        )


def stated_global_batch(settings: dict[str, Any]) -> str | None:
    """Returns `key=value` if the settings state a global batch explicitly."""
    found = (f"{key}={value}" for key, value in walk(settings) if ".global_batch" in key and value)
    return next(found, None)


def _report_layout(
    config: TrainingConfig,
    document: Document,
    flags: RunFlags,
    world: World,
    mesh: Mesh,
    device: torch.device,
) -> None:
    if mesh.is_model_parallel:
        say(f"layout: {mesh}")
    stated = stated_global_batch(config.model_dump())
    if flags.get("accumulate") and not stated and (replaced := stated_global_batch(document.tree)):
        warn(f"--accumulate replaces the config's {replaced}. To keep that global batch, leave the flag out.")
    elif mesh.replicas < config.trainer.devices:
        if not stated and _seems_to_make_up_for_devices(config, document, flags):
            warn(
                f"halfstep already compensates for running on {mesh.replicas} of the config's "
                f"{config.trainer.devices} devices, so an accumulation of {config.trainer.accumulate} "
                "multiplies the global batch. If you raised it to compensate, restore it, or also set "
                f"{config.spelling('trainer.devices')}={mesh.replicas}."
            )
        else:
            is_model_parallel = config.trainer.processes_per_replica > 1
            what = "replicas of the model" if is_model_parallel else "devices"
            note(
                f"the config's {config.trainer.devices} {what} are {mesh.replicas} here, taking the "
                "micro-batches in turn. The global batch and the result are the same."
            )
    asked = flags.get("devices")
    if asked and asked != world.size and world.rank_info and world.rank_info.launcher != "halfstep":
        note(f"--devices has no effect: {world.rank_info.launcher} started {world.size} processes")
    elif asked and device.type == "cuda" and asked > torch.cuda.device_count():
        note(f"--devices is {asked}, but there is only {counted(torch.cuda.device_count(), 'GPU')}")


def _seems_to_make_up_for_devices(config: TrainingConfig, document: Document, flags: RunFlags) -> bool:
    """Detects accumulation that was probably raised to make up for missing devices.

    It is taken as intended if the command line also overrides the config's device count.
    """
    is_typed = flags.get("accumulate") or document.is_overridden(config.spelling("trainer.accumulate"))
    is_whole = document.is_overridden(config.spelling("trainer.devices")) and not flags.get("devices")
    return config.trainer.accumulate > 1 and bool(is_typed) and not is_whole
