"""The command `prepare`, which has a subcommand for each kind of corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Typer

prepare = Typer(help="Turn a corpus into files to train on.", no_args_is_help=True)

Download = Annotated[Path, Argument(metavar="SOURCE", help="Its folder or archive, as downloaded.")]
Manifests = Annotated[Path, Argument(metavar="DEST", help="The folder for the manifests.")]


@prepare.command()
def an4(source: Download, dest: Manifests) -> None:
    """Write manifests for AN4."""
    from halfstep.data.an4 import prepare_an4

    print(*prepare_an4(source, dest).values(), sep="\n")


@prepare.command()
def librispeech(source: Download, dest: Manifests) -> None:
    """Write manifests for LibriSpeech."""
    from halfstep.data.librispeech import prepare_librispeech

    print(*prepare_librispeech(source, dest).values(), sep="\n")
