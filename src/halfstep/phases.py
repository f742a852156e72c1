"""Marking the phases of a step, and timing them."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from itertools import pairwise
from typing import Any

import torch
from torch._C._profiler import ActiveProfilerType

LABEL = "phase: "
"""How the name of a phase's range begins in a profile."""

_running: ContextVar["PhaseClock | None"] = ContextVar("clock", default=None)


class PhaseClock:
    """Charges each moment to the innermost phase. On CUDA the moments are the device's, so nothing waits."""

    def __init__(self, device: torch.device) -> None:
        self.is_cuda = device.type == "cuda"
        self._open: list[str | None] = [None]
        self._marks: list[tuple[str | None, Any]] = []

    @contextmanager
    def running(self) -> Iterator[None]:
        token = _running.set(self)
        try:
            yield
        finally:
            _running.reset(token)

    def enter(self, name: str) -> None:
        self._open.append(name)
        self._mark()

    def leave(self) -> None:
        self._open.pop()
        self._mark()

    def _mark(self) -> None:
        if self.is_cuda:
            (event := torch.cuda.Event(enable_timing=True)).record()
        self._marks.append((self._open[-1], event if self.is_cuda else time.perf_counter()))

    def take(self) -> dict[str, float]:
        """The seconds of each phase since the last call. Waits for the device."""
        marks, self._marks = self._marks, []
        if self.is_cuda and marks:
            marks[-1][1].synchronize()
        seconds: defaultdict[str, float] = defaultdict(float)
        for (name, start), (_, end) in pairwise(marks):
            if name:
                seconds[name] += start.elapsed_time(end) / 1000 if self.is_cuda else end - start
        return dict(seconds)


def named_range(name: str, is_cuda: bool) -> ExitStack:
    """Opens a range for PyTorch's profiler, if that is running, and on CUDA for Nsight."""
    opened, profiler = ExitStack(), torch._C._autograd._profiler_type()
    if profiler != ActiveProfilerType.NONE:
        opened.enter_context(torch.profiler.record_function(name))
    if is_cuda and profiler != ActiveProfilerType.NVTX:  # which makes an NVTX range of the one above
        torch.cuda.nvtx.range_push(name)
        opened.callback(torch.cuda.nvtx.range_pop)
    return opened


@contextmanager
def phase(name: str) -> Iterator[None]:
    """Has no effect unless a clock is running in this thread."""
    if (clock := _running.get()) is None:
        yield
        return
    clock.enter(name)
    try:
        with named_range(LABEL + name, clock.is_cuda):
            yield
    finally:
        clock.leave()
