"""Turning Ctrl-C and SIGTERM into a request that the loop honours between two steps."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from halfstep.errors import Stopped

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@dataclass
class StopRequest:
    by: signal.Signals | None = None


@contextmanager
def stop_requests(is_one_of_many: bool = False) -> Iterator[StopRequest]:
    """A second Ctrl-C stops at once. Only the main thread can receive signals."""
    request = StopRequest()

    def receive(number: int, frame: FrameType | None) -> None:
        if request.by == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.by = signal.Signals(number)

    is_main = threading.current_thread() is threading.main_thread()
    previous = {number: signal.signal(number, receive) for number in _SIGNALS if is_main}
    try:
        yield request
    except Stopped:
        # A launcher passes on a SIGTERM that its processes may already have had, which must not kill them
        # while they close their files.
        if is_one_of_many and is_main:
            previous[signal.SIGTERM] = signal.SIG_IGN
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
