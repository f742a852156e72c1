"""Starting a run's processes on this host. The caller only watches, so it outlives their failures."""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from halfstep import messages
from halfstep.engine.parallel.lifeline import Failure
from halfstep.engine.parallel.place import Place
from halfstep.engine.parallel.world import World
from halfstep.engine.stopping import StopRequest, stop_requests
from halfstep.errors import Stopped, TrainingError, UserError

Result = TypeVar("Result")
_SECONDS_TO_FOLLOW = 5


def run_in_processes(job: Callable[[World], Result], count: int) -> Result:
    """The first process's result. `job` and its result must pickle."""
    workers: list[subprocess.Popen[bytes]] = []
    with tempfile.TemporaryDirectory(prefix="halfstep-") as folder, ThreadPoolExecutor(count) as readers:
        try:
            with stop_requests() as stop:
                for rank in range(count):
                    workers.append(start_worker(job, rank, count, folder))
                outcomes = follow(workers, readers, stop)
        finally:
            statuses = [worker.poll() for worker in workers]
            end_workers(workers)
            messages.console.show_cursor()
    return result_of(outcomes, statuses, stop)


def start_worker(
    job: Callable[[World], object], rank: int, count: int, folder: str, descriptors: Sequence[int] = ()
) -> subprocess.Popen[bytes]:
    """They meet in `folder`."""
    command = [sys.executable, "-P", "-m", "halfstep.engine.parallel.worker"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    place = Place(rank, count, rank, "127.0.0.1", Path(folder, "store").as_uri(), "halfstep")
    message = pickle.dumps((place, folder, messages.logger.level, job))
    worker = subprocess.Popen(command, stdin=-1, stdout=-1, env=environment, bufsize=0, pass_fds=descriptors)
    worker.stdin.write(message)  # type: ignore[union-attr]
    return worker


def end_workers(workers: list[subprocess.Popen[bytes]]) -> None:
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.communicate()


def follow(
    workers: list[subprocess.Popen[bytes]], readers: ThreadPoolExecutor, stop: StopRequest
) -> list[Any]:
    """What the processes sent before they ended."""

    def outcome(worker: subprocess.Popen[bytes]) -> Any:
        sent = worker.stdout.read()  # type: ignore[union-attr]
        worker.wait()
        with suppress(pickle.UnpicklingError, EOFError):
            return pickle.loads(sent)

    outcomes, has_asked = [readers.submit(outcome, worker) for worker in workers], False
    while not wait(outcomes, 0.05, FIRST_COMPLETED).done:
        if stop.by and not has_asked:
            has_asked = True
            workers[0].terminate()  # which tells the others between two steps
    wait(outcomes, _SECONDS_TO_FOLLOW)
    return [each.result() for each in outcomes if each.done() and each.result() is not None]


def result_of(outcomes: list[Any], statuses: list[int | None], stop: StopRequest) -> Any:
    match outcomes:
        case [(result,), *_]:
            return result
        case [Stopped() as stopped, *_]:
            raise Stopped(str(stopped), stop.by or stopped.signal)
        case _ if stop.by and statuses[0] == -signal.SIGTERM:
            raise Stopped("stopped before training began.", stop.by)
    for rank, status in enumerate(statuses):
        if status and status < 0:
            hint = " (as when memory runs out)" if status == -signal.SIGKILL else ""
            how = f"was killed by {signal.Signals(-status).name}{hint}"
            raise TrainingError(Failure.lost(f"process {rank}", how).text)
    failure = outcomes[0] if outcomes else Failure(f"the processes ended with the statuses {statuses}.")
    raise (UserError if failure.status == 2 else TrainingError)(failure.text)
