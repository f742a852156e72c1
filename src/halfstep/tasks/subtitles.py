"""The subtitle formats SubRip (SRT) and WebVTT."""

import html
import re
from collections.abc import Iterable

from halfstep.tasks.cues import Cue

_SRT_MARKUP = re.compile(r"<(?=\S)|{(?=\\|\w:)|\\(?=[Nnh])|--(?=>)")


def as_srt(cues: Iterable[Cue]) -> str:
    # SRT has no escapes. An invisible word joiner keeps players from taking text such as <unk> for a tag.
    return "".join(
        f"{number}\n{_times(cue, ',')}\n" + _SRT_MARKUP.sub("\\g<0>\u2060", "\n".join(cue.lines)) + "\n\n"
        for number, cue in enumerate(cues, start=1)
    )


def as_vtt(cues: Iterable[Cue]) -> str:
    return "WEBVTT\n\n" + "".join(
        f"{_times(cue, '.')}\n" + html.escape("\n".join(cue.lines), quote=False) + "\n\n" for cue in cues
    )


def _times(cue: Cue, point: str) -> str:
    def clock(time: float) -> str:
        seconds, milliseconds = divmod(round(time * 1000), 1000)
        return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{point}{milliseconds:03}"

    return f"{clock(cue.start)} --> {clock(cue.end)}"
