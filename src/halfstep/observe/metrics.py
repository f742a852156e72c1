"""Where metrics go: `metrics.jsonl` and TensorBoard."""

import json
import math
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from tensorboardX import SummaryWriter
from tensorboardX.proto.summary_pb2 import Summary

FILE = "metrics.jsonl"


def last_scores(folder: Path) -> dict[str, float]:
    """The newest value of each validation and test metric."""
    scores: dict[str, float] = {}
    with suppress(OSError, ValueError), (folder / FILE).open(encoding="utf-8") as file:
        for line in file:
            scores |= {
                name: value for name, value in json.loads(line).items() if name.startswith(("val_", "test_"))
            }
    return scores


class MetricLog:
    def __init__(self, folder: Path, from_step: int, tensorboard: bool) -> None:
        """Rows after `from_step` are of steps that were lost and will be made again, so they are removed."""
        self._file = (folder / FILE).open("a+b")
        self._file.seek(0)
        self._file.truncate(sum(len(line) for line in self._rows_up_to(from_step)))
        self.events = (
            SummaryWriter(str(folder), purge_step=from_step + 1, flush_secs=20) if tensorboard else None
        )

    def _rows_up_to(self, step: int) -> list[bytes]:
        rows = []
        for line in self._file:
            try:
                if not line.endswith(b"\n") or json.loads(line)["step"] > step:
                    break
            except (ValueError, KeyError, TypeError):
                break
            rows.append(line)
        return rows

    def write(self, step: int, metrics: Mapping[str, float]) -> None:
        # JSON has no NaN.
        row = {"step": step} | {
            name: value if math.isfinite(value) else None for name, value in metrics.items()
        }
        self._file.write(json.dumps(row).encode() + b"\n")
        self._file.flush()
        if self.events and self.events.file_writer:  # one event for the row costs far less than one for each
            finite = ((name, value) for name, value in metrics.items() if math.isfinite(value))
            values = [Summary.Value(tag=name, simple_value=value) for name, value in finite]
            self.events.file_writer.add_summary(Summary(value=values), step)

    def close(self) -> None:
        self._file.close()
        if self.events:
            self.events.close()
