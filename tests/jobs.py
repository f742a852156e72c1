"""Work for other processes, which import it from here."""

from functools import partial

from halfstep.api.launching import Request
from halfstep.api.training import _train
from halfstep.engine.parallel.processes import run_in_processes
from halfstep.engine.parallel.world import World


def _train_each(requests, world):
    return [_train(Request.of(*request), 0.0, world) for request in requests]


def train_each(requests, devices):
    """Several runs in the same processes, since starting those is what takes the time."""
    job = partial(_train_each, requests)
    return job(World()) if devices == 1 else run_in_processes(job, devices)
