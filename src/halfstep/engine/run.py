"""Trains from a config, or checks one without training."""

import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch

from halfstep.engine.checkpoints import Progress
from halfstep.engine.distributed.world import World
from halfstep.engine.loop import Loop, reason_to_stop
from halfstep.engine.run_folder import RunFolder, explaining_full_disk
from halfstep.engine.setup.flags import RunFlags, out_folder
from halfstep.engine.setup.launch import Request, launch
from halfstep.engine.setup.resume import resume_progress
from halfstep.engine.setup.run import Checked, PreparedRun, Setup, count_parameters
from halfstep.engine.steps import Steps
from halfstep.errors import UserError
from halfstep.files import Source
from halfstep.kernels.devices import device_name
from halfstep.kernels.dropout import hashed_masks
from halfstep.messages import counted, say
from halfstep.observe.logger import RunLogger
from halfstep.observe.metrics import last_scores
from halfstep.observe.record import RunRecord


@dataclass(frozen=True)
class Run:
    folder: Path
    model: Path
    steps: int
    precision: str
    devices: int
    global_batch: int
    metrics: dict[str, float]
    """The metrics of the last validation and of the test set, as in `metrics.jsonl`."""
    finished: bool = True
    """False if `trainer.max_time` stopped the run. The same call then resumes it."""
    left_out: int = 0
    """The number of skips of unusable training examples. `left_out.txt` names the examples."""


def run_training(config: Source, overrides: Sequence[str], flags: RunFlags) -> Run:
    request = Request.of(config, overrides, flags)
    return launch(partial(_train, request, time.time()), request)


def _train(request: Request, began: float, world: World) -> Run:
    with explaining_full_disk(), ExitStack() as stack:
        folder, progress, global_batch, prepared = world.from_first(partial(_set_up, request, world, stack))
        is_finished = prepared is None or _run_loop(prepared, folder, progress, world, began)
        steps, metrics = world.from_first(lambda: (folder.finished_step, last_scores(folder.path)))
    precision = progress.precision or ""
    path, model, left_out = folder.path, folder.model, progress.left_out
    return Run(path, model, steps, precision, world.size, global_batch, metrics, is_finished, left_out)


def _set_up(
    request: Request, world: World, stack: ExitStack
) -> tuple[RunFolder, Progress, int, PreparedRun | None]:
    """Prepares the run, unless it is already finished. The folder's lock is added to `stack`."""
    if (out := out_folder(request.flags)) and RunFolder(out).checkpoints.folder.is_dir():
        with RunFolder(
            out
        ).claimed():  # fail early if another run holds the folder: checking the data can take minutes
            pass
    setup = Setup(request, world, Checked())
    folder, progress = setup.resume.folder, setup.resume.progress
    saved_before, is_new = folder.checkpoints.steps(), not out and not folder.path.exists()
    task, run_plan = setup.open_data()
    if is_new and not setup.config.output.resume:
        folder = RunFolder.create_numbered(setup.config)
    stack.enter_context(folder.claimed())
    if folder.checkpoints.steps() != saved_before:
        raise UserError(f"another run wrote to {folder.path} while this one was starting. Start it again.")
    global_batch, made = task.train.plan.global_batch, counted(folder.finished_step, "step")
    if folder.finished_step >= run_plan.total_steps:
        say(f"{folder.path} has made its {made}, so nothing is left to do. Raise --max-steps to continue.")
        return folder, progress, global_batch, None
    if folder.finished_step == progress.step and (reason := reason_to_stop(run_plan, progress)):
        say(f"{folder.path} stopped early after {made}, as {reason}. Nothing is left to do.")
        return folder, progress, global_batch, None
    say(f"run folder: {folder.path}")
    resume_progress(progress, run_plan, task, setup.precision)
    folder.write_config(setup.config)
    return folder, progress, global_batch, setup.prepare(task, run_plan)


def _run_loop(
    prepared: PreparedRun, folder: RunFolder, progress: Progress, world: World, began: float
) -> bool:
    task, run_plan, config = prepared.task, prepared.run_plan, prepared.run_plan.config
    with prepared.placed(world, progress.kernels) as world, hashed_masks(progress.hashes_dropout):
        parameters, trainer = count_parameters(task.model), prepared.trainer(world, prepared.precision)
        trainer.restore(prepared.optimizer, progress.loss_scale)
        prepared.optimizer, prepared.values = {}, None
        record = RunRecord(
            name=config.name,
            task=config.task,
            device=device_name(world.device),
            devices=world.size,
            layout=str(world.mesh) if world.size > 1 else "",
            resumed_at=[progress.step] if progress.step else [],
            threads=torch.get_num_threads() if world.device.type == "cpu" else None,
            precision=prepared.precision.name,
            parameters=parameters,
            global_batch=task.train.plan.global_batch,
            step=progress.step,
            total_steps=run_plan.total_steps,
        )
        numbers = range(progress.step, run_plan.total_steps)
        with (
            closing(RunLogger(folder.path if world.is_first else None, config, record)) as run_logger,
            closing(Steps(trainer, numbers, prepared.workers, prepared.batch)) as steps,
        ):
            return Loop(steps, run_plan, folder, progress, run_logger).run(began)
