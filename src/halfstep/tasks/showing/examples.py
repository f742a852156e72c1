"""A validation example as the report shows it."""

from collections.abc import Mapping
from typing import NamedTuple

from halfstep.errors import AudioError
from halfstep.tasks.showing.clips import Clip, load_clip
from halfstep.tasks.showing.differences import Differences, differences
from halfstep.tasks.task import Example


class ShownExample(NamedTuple):
    source: str
    differences: Differences
    clip: Clip | None
    fault: str
    """Why its recording is not shown."""


def show_example(example: Example, settings: Mapping[str, str], with_sound: bool) -> ShownExample:
    """`settings` are the run's, by dotted key and as an override spells them."""
    channel = int(text) if (text := settings.get("data.val.channel", "")).isdecimal() else None
    clip, fault = None, ""
    try:
        clip = load_clip(example.audio, example, channel, with_sound) if example.audio else None
    except (AudioError, OSError) as error:
        fault = str(error)
    clean_up = settings.get("data.clean_up_scoring") == "true"
    return ShownExample(example.source, differences(example.reference, example.output, clean_up), clip, fault)
