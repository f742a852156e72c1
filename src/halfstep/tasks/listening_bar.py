"""The progress bar of transcription, which also moves within a recording."""

import sys
from datetime import timedelta

from halfstep.data.hearing import Heard
from halfstep.messages import progress_bar


class ListeningBar:
    """Counts recordings, parts of them included, and shows how much sound has been heard."""

    def __init__(self, verb: str, recordings: int, *, gives_way: bool = False) -> None:
        """`gives_way` if the caller prints results. On a terminal, those would run into the bar."""
        self._bar, self._verb = progress_bar(), verb
        self._task = self._bar.add_task(verb, total=recordings)
        self._gives_way = gives_way and sys.stdout is not None and sys.stdout.isatty()
        self._recordings, self._seconds = 0, 0.0

    def __enter__(self) -> "ListeningBar":
        self._show(not self._gives_way)
        return self

    def __exit__(self, *exception: object) -> None:
        self._show(False)

    def advance(self, heard: Heard) -> None:
        if self._bar.disable:
            return
        seconds, share = self._seconds + heard.seconds, 0.0
        if heard.is_last:
            self._recordings, self._seconds = self._recordings + 1, seconds
        elif heard.expected_seconds:
            share = min(heard.seconds / heard.expected_seconds, 0.99)
        description = f"{self._verb}: {timedelta(seconds=round(seconds))} of audio"
        self._bar.update(self._task, completed=self._recordings + share, description=description)
        if self._gives_way:
            self._show(not heard.is_last)

    def _show(self, wanted: bool) -> None:
        if not self._bar.disable and wanted != self._bar.live.is_started:
            (self._bar.start if wanted else self._bar.stop)()
