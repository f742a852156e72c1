"""Measures a family's training speed on synthetic data. Worker processes import this module."""

import gc
from contextlib import closing
from functools import partial
from pathlib import Path

import torch
from synthetic_runs import request

from halfstep.engine.distributed.world import World
from halfstep.engine.setup.launch import Request, launch
from halfstep.engine.setup.run import Checked, PreparedRun, Setup
from halfstep.engine.steps import Steps
from halfstep.observe.gauges import Gauges
from halfstep.observe.peak import Utilization
from halfstep.observe.speed import StepTiming

BATCHES, _MOST_ROUNDS, _ENOUGH_SECONDS = 3, 5, 1.0


def step_speed(
    family: str, precision: str, devices: int, folder: Path, *, on_cpu: bool, compiles: bool = False
) -> dict[str, float]:
    """Returns the metrics of a row of `metrics.jsonl`. Each device runs one micro-batch per step."""
    config, overrides, flags = request(family, folder, is_tiny=on_cpu)
    flags |= {"device": "cpu" if on_cpu else "cuda", "precision": precision, "compile": compiles}
    asked = Request.of(config, overrides, flags | {"devices": devices, "accumulate": devices})
    try:
        return launch(partial(_measure, asked), asked)
    finally:
        if not on_cpu:
            gc.collect()
            torch.cuda.empty_cache()


def _prepare(asked: Request, world: World) -> PreparedRun:
    setup = Setup(asked, world, Checked(), resumes=False)
    return setup.prepare(*setup.open_data())


def _measure(asked: Request, world: World) -> dict[str, float]:
    """Times the same few batches in rounds. The first round is a warm-up."""
    prepared, costs = world.from_first(partial(_prepare, asked, world)), list[StepTiming]()
    numbers = list(range(BATCHES)) * (1 + _MOST_ROUNDS)
    with prepared.placed(world) as world:
        trainer = prepared.trainer(world, prepared.precision)
        utilization = Utilization(world.device, trainer.precision.dtype, world.is_first)
        (gauges := Gauges(world.device)).exclude_recent_peak()
        with closing(Steps(trainer, numbers, prepared.workers, prepared.batch)) as steps:
            for _ in range(1 + _MOST_ROUNDS):
                made = [steps.make(0.0) for _ in range(BATCHES)]
                if not all(step.result.is_finite for step in made):
                    raise FloatingPointError("a step's loss or gradient is not finite")
                costs += [step.timing for step in made]
                if any(world.gather_numbers(sum(c.seconds for c in costs[BATCHES:]) > _ENOUGH_SECONDS)[0]):
                    break
        metrics = StepTiming.total(costs[BATCHES:]).metrics(prepared.task.size_unit, world.size)
        return metrics | utilization.metrics(metrics["tflops"]) | gauges.read()
