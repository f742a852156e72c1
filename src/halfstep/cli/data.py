"""The command `prepare`, which has a subcommand for each kind of corpus."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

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


@prepare.command()
def punctuation(
    source: Annotated[Path, Argument(metavar="SOURCE", help="Punctuated text, or a folder of .txt files.")],
    dest: Annotated[Path, Argument(metavar="DEST", help="The folder for text_NAME.txt and labels_NAME.txt.")],
    marks: Annotated[
        str | None,
        Option(
            help="The marks to label, such as ',.?!'. Default: the text's commas, periods and question marks."
        ),
    ] = None,
) -> None:
    """Write lower-case words and their labels, from text in any script."""
    from halfstep.data.punctuation_files import prepare_punctuation

    print(*prepare_punctuation(source, dest, marks), sep="\n")
