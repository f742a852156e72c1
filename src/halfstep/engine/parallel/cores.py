"""Sharing a host's cores among its processes."""

import math
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch

from halfstep.engine.parallel.world import World


def _own_cores() -> set[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else set(range(os.cpu_count() or 1))


def _quota() -> float:
    """A container may see all of its host's cores, but be allowed only the time of a few."""
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with suppress(OSError, ValueError):
            allowed, period = " ".join(Path("/sys/fs/cgroup", file).read_text() for file in files).split()
            if int(allowed) > 0:
                return math.ceil(int(allowed) / int(period))
    return math.inf


def cores_for_each(world: World) -> int:
    """A launcher may have bound each process to cores of its own already."""
    host, own = socket.gethostname(), _own_cores()
    neighbours = [cores for other, cores in world.gather((host, own)) if other == host]
    sharing = sum(bool(own & cores) for cores in neighbours)
    return max(int(min(len(own) / sharing, _quota() / len(neighbours))), 1)


def default_threads(world: World, cores: int) -> int:
    """One process keeps PyTorch's count. So do several if the user has set it, as opposed to torchrun."""
    setting = os.environ.get("OMP_NUM_THREADS")
    if world.size == 1 or (setting and not (setting == "1" and "TORCHELASTIC_RUN_ID" in os.environ)):
        return torch.get_num_threads()
    capabilities = torch.cpu.get_capabilities()
    physical, logical = (capabilities.get(f"num_{kind}_cores") or 1 for kind in ("physical", "logical"))
    return max(cores * min(physical, logical) // logical, 1)


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)
