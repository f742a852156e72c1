"""Loading in background threads. The decoders release the GIL, so processes are not needed."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")
MOST_LOADERS = 64


def prefetched(
    load: Callable[[Job], Result], jobs: Iterable[Job], workers: int, ahead: int
) -> Generator[Result, None, None]:
    """`map(load, jobs)` in order, with up to `ahead` results prepared while the last one is in use."""
    if workers == 0:
        yield from map(load, jobs)
        return
    pool = ThreadPoolExecutor(workers, thread_name_prefix="halfstep-loader")
    pending: deque[Future[Result]] = deque()
    try:
        for job in jobs:
            pending.append(pool.submit(load, job))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def loader_threads(device_type: str, wanted: int | None = None) -> int:
    """A model on the CPU needs the cores itself, so by default it gets one. Slow storage may want many."""
    default = 1 if device_type == "cpu" else min(os.cpu_count() or 1, 8)
    return default if wanted is None else min(wanted, MOST_LOADERS)
