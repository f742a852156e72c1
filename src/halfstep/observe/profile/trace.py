"""A timeline in Chrome's trace format, which Perfetto opens."""

import dataclasses
import heapq
from collections.abc import Sequence
from typing import Any

from halfstep.observe.profile.timeline import Span

MOST_SPANS = 50_000
_LONGEST_NAME = 200
"""The names of CUDA kernels run to thousands of characters."""
_HOST, _DEVICE = 1, 2


def chrome_trace(spans: Sequence[Span]) -> dict[str, Any]:
    """Beyond `MOST_SPANS` the shortest are left out, and `otherData` says how many."""
    shown = _by_module(spans)
    kept = heapq.nlargest(MOST_SPANS, shown, key=lambda span: span.end - span.start)
    kept.sort(key=lambda span: (span.start, -span.end))
    events = [_slice(span, spans[0].start) for span in kept]
    names = []
    for process, thread in sorted({(event["pid"], event["tid"]) for event in events}):
        own = "main" if thread == spans[0].thread else f"thread {thread}"
        titles = ("host", own) if process == _HOST else ("device", f"stream {thread}")
        names += [
            {"ph": "M", "name": what, "pid": process, "tid": thread, "args": {"name": title}}
            for what, title in zip(("process_name", "thread_name"), titles, strict=True)
        ]
    left_out = {"short_spans_left_out": len(shown) - len(kept)}
    return {"traceEvents": names + events, "displayTimeUnit": "ms", "otherData": left_out}


def _by_module(spans: Sequence[Span]) -> list[Span]:
    """Autograd's nodes give way to one span for each stretch of a module's backward pass."""
    shown: list[Span] = []
    stretches: dict[int, Span] = {}
    for span in spans:
        stretch = stretches.get(span.thread)
        if span.kind == "backward" and span.module:
            if stretch and stretch.module == span.module:
                stretch.end = max(stretch.end, span.end)
            elif not stretch or stretch.end <= span.start:
                stretches[span.thread] = dataclasses.replace(span, name=span.module)
                shown.append(stretches[span.thread])
            continue
        if stretch and stretch.end <= span.start:
            del stretches[span.thread]
        if span.kind not in ("other", "backward"):
            shown.append(span)
    return shown


def _slice(span: Span, origin: int) -> dict[str, Any]:
    # Both ends are rounded alike, so that spans still nest.
    start, end = (span.start - origin) // 1000, (span.end - origin) // 1000
    details = {"module": span.module, "dtype": span.dtype, "flops": span.flops}
    return {
        "ph": "X",
        "cat": span.kind,
        "name": span.name[:_LONGEST_NAME],
        "pid": _DEVICE if span.kind == "kernel" else _HOST,
        "tid": span.thread,
        "ts": start,
        "dur": end - start,
        "args": {name: value for name, value in details.items() if value},
    }
