"""Running out of memory: early if at all, and with a message that says what to change."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from halfstep.errors import UserError
from halfstep.messages import counted, listed
from halfstep.observe.gauges import Gauges
from halfstep.tasks.task import MicroBatch


def is_out_of_memory(error: BaseException) -> bool:
    is_cpu_refusal = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_cpu_refusal or isinstance(error, MemoryError | torch.OutOfMemoryError)


def has_room_for(factor: int, device: torch.device) -> bool:
    """For so many times the memory used so far. A GPU that lacks it says so, but a host kills the process."""
    if device.type == "cuda":
        return True
    with suppress(OSError, ValueError):
        free = os.sysconf("SC_AVPHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        with suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
        return factor * Gauges(device).read()["peak_memory_bytes"] < free
    return False


def describe_batch(micro: MicroBatch, size_unit: str) -> str:
    return f"{counted(len(micro.sources), 'example')}, {micro.size:,.0f} {size_unit.replace('_', ' ')}"


@contextmanager
def explaining_memory(micro_batches: Sequence[MicroBatch], size_unit: str, remedy: str) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error) or not micro_batches:
            raise
        largest = max(micro_batches, key=lambda micro: micro.size)
        raise UserError(
            f"a micro-batch ({describe_batch(largest, size_unit)}) does not fit in memory. {remedy} Its "
            f"examples:{listed(largest.sources, 5)}"
        ) from None
