"""The option `--version`."""

import platform
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

_KERNELS = Path(__file__).parents[1] / "kernels"  # not imported, as that would load PyTorch
_NONE_BUILT = "none were built, so training on a CPU is slower (`pip install --verbose` shows why)"


def _print_versions(is_asked: bool) -> None:
    if is_asked:
        built = sorted(path.name[1:].partition(".")[0] for path in _KERNELS.glob("_*.so"))
        print(f"halfstep {version('halfstep')}")
        print(f"Python {platform.python_version()}, PyTorch {version('torch')}, {platform.platform()}")
        print(f"CPU kernels: {', '.join(built) or _NONE_BUILT}")
        raise typer.Exit


def version_option(
    _: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_versions, is_eager=True, help="Show the versions and the kernels."
        ),
    ] = False,
) -> None:
    pass
