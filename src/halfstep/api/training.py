"""Training from a config, and checking one without training."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

import torch

from halfstep.api.flags import RunFlags
from halfstep.api.setup import Checked, Setup, count_parameters
from halfstep.engine.loop import Loop
from halfstep.engine.resume import carry_on
from halfstep.engine.trainer import Trainer
from halfstep.errors import UserError
from halfstep.messages import counted, note, say
from halfstep.observe.metrics import last_scores
from halfstep.tasks.speech_data import network_without_data


@dataclass(frozen=True)
class Run:
    folder: Path
    model: Path
    steps: int
    precision: str
    devices: int
    global_batch: int
    metrics: dict[str, float]
    """Of the last validation and of the test set, as in `metrics.jsonl`."""


def train(config: str | os.PathLike[str], overrides: Sequence[str] = (), **flags: Unpack[RunFlags]) -> Run:
    """Train from a recipe's name or a YAML file. A folder `out` that holds a run resumes it."""
    setup = Setup(config, overrides, flags, Checked())
    task, outline = setup.open_data()
    folder, progress = setup.folder, setup.progress
    with folder.claimed():
        if (steps := folder.finished_step) >= outline.total_steps:
            made = counted(steps, "step")
            say(f"{folder.path} has made its {made}, so nothing is left to do. Raise --max-steps to go on.")
        else:
            say(f"run folder: {folder.path}")
            carry_on(progress, outline, task, setup.precision)
            folder.write_config(setup.config)
            setup.fill_weights(task)
            trainer = Trainer(task, setup.config, setup.device, setup.precision)
            with torch.random.fork_rng([setup.device] if setup.device.type == "cuda" else []):
                Loop(trainer, outline, folder, progress, setup.workers).run()
            steps = progress.step
    return Run(
        folder=folder.path,
        model=folder.model,
        steps=steps,
        precision=progress.precision or setup.precision.name,
        devices=1,
        global_batch=task.train.plan.global_batch,
        metrics=last_scores(folder.path),
    )


def check(
    config: str | os.PathLike[str], overrides: Sequence[str] = (), **flags: Unpack[RunFlags]
) -> Checked:
    """Make every check that `train` makes before its first step. Nothing is written."""
    found = Checked()
    try:
        setup = Setup(config, overrides, flags, found)
        found.parameters = count_parameters(network_without_data(setup.config, setup.kept_vocabulary()))
        if setup.config.data.train.manifests:
            task, outline = setup.open_data()
            found.parameters, found.steps = count_parameters(task.model), outline.total_steps
        else:
            note("no training data was given, so only the config was checked")
    except UserError as error:
        found.problems.append(str(error))
    return found
