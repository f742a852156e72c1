"""Filling the template and writing the file."""

import base64
import hashlib
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

import jinja2

from halfstep.errors import AudioError, UserError
from halfstep.messages import counted
from halfstep.observe.report import numbers, summary
from halfstep.observe.report.charts import SIZE, draw_charts
from halfstep.observe.report.clips import Clip, load_clip
from halfstep.observe.report.differences import Differences, differences
from halfstep.observe.report.runs import Run, read_runs

FILE = "report.html"


class ShownExample(NamedTuple):
    source: str
    differences: Differences
    clip: Clip | None
    fault: str
    """Why its recording is not shown."""


def write_report(runs: Sequence[Path], dest: Path, audio: bool = False) -> None:
    """A reader of `dest` sees the old page or the new one, never a part."""
    if dest.is_dir() or (dest.exists() and dest.suffix.lower() not in (".html", ".htm")):
        raise UserError(f"{dest} exists and is not a page, so it is kept. Give a name that ends in .html.")
    # Names of files that are not UTF-8 hold lone surrogates.
    page = _render(read_runs(runs), audio).encode(errors="backslashreplace")
    draft = dest.with_name(f".{dest.name}.{os.getpid()}.draft")
    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(page)
        draft.replace(dest)
    except OSError as error:
        raise UserError(
            f"{dest} cannot be written: {error.strerror}. Make room, or give another --out."
        ) from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _render(runs: Sequence[Run], audio: bool) -> str:
    charts, zero = draw_charts(runs)
    return _template().render(
        runs=runs,
        charts=charts,
        zero=zero,
        examples=[list(_examples(run, audio)) for run in runs],
        written=datetime.now(UTC),
    )


def _examples(run: Run, audio: bool) -> Iterator[ShownExample]:
    clean_up = run.settings.get("data.clean_up_scoring") == "true"
    channel = int(text) if (text := run.settings.get("data.val.channel", "")).isdecimal() else None
    for example in run.record.examples:
        clip, fault = None, ""
        try:
            clip = load_clip(example.audio, example, channel, audio) if example.audio else None
        except (AudioError, OSError) as error:
            fault = str(error)
        yield ShownExample(
            example.source, differences(example.reference, example.output, clean_up), clip, fault
        )


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    style, script = (
        (files(__package__) / "templates" / name).read_text("utf-8") for name in ("report.css", "report.js")
    )
    # The page's policy lets no other script run.
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.filters.update(figures=summary.figures, facts=summary.facts, phases=summary.phases)
    environment.globals.update(numbers=numbers, summary=summary, counted=counted, SIZE=SIZE)
    return environment.get_template(
        "report.html", globals=dict(style=style, script=script, script_hash=script_hash)
    )
