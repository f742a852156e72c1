"""The command `prepare`."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument


def prepare(
    corpus: Annotated[Literal["an4", "librispeech"], Argument(help="Which corpus SOURCE holds.")],
    source: Annotated[Path, Argument(help="Its folder or archive, as downloaded.")],
    dest: Annotated[Path, Argument(help="The folder for the manifests.")],
) -> None:
    """Write manifests for a corpus."""
    from halfstep.data.an4 import prepare_an4
    from halfstep.data.librispeech import prepare_librispeech

    for path in {"an4": prepare_an4, "librispeech": prepare_librispeech}[corpus](source, dest).values():
        print(path)
