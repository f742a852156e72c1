"""Small speech corpora to try things on."""

from pathlib import Path

from halfstep.data import an4
from halfstep.data.demo_corpus import write_demo_corpus
from halfstep.data.sources import Source


def prepare_an4(source: Source, dest: Source) -> tuple[Path, Path]:
    """The train and test manifests of AN4, written to `dest` from its archive or folder."""
    manifests = an4.prepare_an4(Path(source), Path(dest))
    return manifests["train"], manifests["test"]


def prepare_digits(dest: Source) -> tuple[Path, Path]:
    """The train and test manifests of the demo's synthetic spoken digits, written to `dest`."""
    return write_demo_corpus(Path(dest).expanduser())
