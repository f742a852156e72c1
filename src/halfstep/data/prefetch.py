"""Loading in background threads. The decoders release the GIL, so processes are not needed."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Result = TypeVar("Result")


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
