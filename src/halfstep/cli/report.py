"""The command `report`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option


def report(
    runs: Annotated[list[Path], Argument(metavar="RUN", help="Run folders. Several are overlaid.")],
    audio: Annotated[
        bool, Option("--audio", help="Put the sound of the worst validation examples into the page.")
    ] = False,
    out: Annotated[
        Path | None,
        Option(metavar="FILE", help="Default: RUN/report.html for one run, and ./report.html for several."),
    ] = None,
) -> None:
    """Write a run's curves, speed and worst examples as one HTML file."""
    from halfstep.observe.report import FILE, write_report

    runs = [run.expanduser() for run in runs]
    dest = out.expanduser() if out else runs[0] / FILE if len(runs) == 1 else Path(FILE)
    write_report(runs, dest, audio)
    print(dest)
