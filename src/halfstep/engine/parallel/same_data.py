"""Making sure that every host can read the data, which only the first process has checked."""

import socket

from halfstep.engine.parallel.world import World
from halfstep.errors import UserError
from halfstep.messages import listed
from halfstep.tasks.task import Batch, Feed

_STEPS_TRIED = 20


def common_batch(feed: Feed[Batch], world: World) -> Batch | None:
    """One of the first micro-batches, which each process loads for itself and must find the same."""
    for draw in (draw for step in range(_STEPS_TRIED) for draw in feed.plan.step(step)):
        micro = feed.load(draw)
        found = world.gather((socket.gethostname(), micro.size, micro.faults))
        for rank, (host, size, faults) in enumerate(found):
            if size != found[0][1]:
                raise UserError(
                    f"process {rank} on {host} does not find the training data that process 0 finds. Every "
                    f"host needs it at the same paths.{listed(faults, 3)}"
                )
        if micro.count:
            return micro
    return None
