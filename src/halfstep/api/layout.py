"""Telling the user how the devices at hand relate to those of the config, and to its global batch."""

from typing import Any

import torch

from halfstep.api.flags import RunFlags
from halfstep.config.document import Document, walk
from halfstep.config.training import TrainingConfig
from halfstep.engine.parallel.grid import Grid
from halfstep.engine.parallel.world import World
from halfstep.messages import counted, note, say, warn


def stated_global_batch(settings: dict[str, Any]) -> str | None:
    """The setting that states it, with its value."""
    found = (f"{key}={value}" for key, value in walk(settings) if ".global_batch" in key and value)
    return next(found, None)


def report_layout(
    config: TrainingConfig,
    document: Document,
    flags: RunFlags,
    world: World,
    grid: Grid,
    device: torch.device,
) -> None:
    if grid.is_split:
        say(f"layout: {grid}")
    stated = stated_global_batch(config.model_dump())
    if flags.get("accumulate") and not stated and (replaced := stated_global_batch(document.tree)):
        warn(f"--accumulate replaces the config's {replaced}. To keep that global batch, leave the flag out.")
    elif grid.replicas < config.trainer.devices:
        if not stated and _seems_to_make_up_for_devices(config, document, flags):
            _warn_of_multiplied_batch(config, grid.replicas)
        else:
            is_split = config.trainer.processes_per_replica > 1
            what = "replicas of the model" if is_split else "devices"
            note(
                f"the config's {config.trainer.devices} {what} are {grid.replicas} here, taking the "
                "micro-batches in turn. The global batch and the result are the same."
            )
    asked = flags.get("devices")
    if asked and asked != world.size and world.place and world.place.launcher != "halfstep":
        note(f"--devices has no effect: {world.place.launcher} started {world.size} processes")
    elif asked and device.type == "cuda" and asked > torch.cuda.device_count():
        note(f"--devices is {asked}, but there is only {counted(torch.cuda.device_count(), 'GPU')}")


def _seems_to_make_up_for_devices(config: TrainingConfig, document: Document, flags: RunFlags) -> bool:
    """A command line that gives the config's devices and its accumulation, and no others, is meant so."""
    is_typed = flags.get("accumulate") or document.is_overridden(config.spelling("trainer.accumulate"))
    is_whole = document.is_overridden(config.spelling("trainer.devices")) and not flags.get("devices")
    return config.trainer.accumulate > 1 and bool(is_typed) and not is_whole


def _warn_of_multiplied_batch(config: TrainingConfig, used: int) -> None:
    written, accumulate = config.trainer.devices, config.trainer.accumulate
    warn(
        f"halfstep itself makes up for running on {used} of the config's {written} devices, so an "
        f"accumulation of {accumulate} multiplies the global batch. If it was raised to make up for them, "
        f"leave it as it was, or also set {config.spelling('trainer.devices')}={used}."
    )
