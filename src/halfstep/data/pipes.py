"""Inputs that come through a pipe, and so can be read only once."""

import shutil
import stat
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from halfstep.data.lines import STANDARD_INPUT

_DESCRIPTORS = ("/dev/stdin", "/dev/fd/", "/proc/self/fd/")
_copies: dict[str, Path] = {}


def is_descriptor(path: str) -> bool:
    """Whether the path stands for an open file, and says nothing of that file's folder."""
    return path == STANDARD_INPUT or path.startswith(_DESCRIPTORS)


def is_pipe(path: str) -> bool:
    try:
        return path == STANDARD_INPUT or stat.S_ISFIFO(Path(path).stat().st_mode)
    except (OSError, ValueError):
        return False


@contextmanager
def rereadable(paths: Iterable[str]) -> Iterator[None]:
    """Meanwhile, `stored` leads from each pipe among them to a copy of all that came through it."""
    with ExitStack() as stack:
        for path in paths:
            if path not in _copies and is_pipe(path):
                copy = Path(stack.enter_context(tempfile.TemporaryDirectory()), "piped")
                source = sys.stdin.fileno() if path == STANDARD_INPUT else path
                with open(source, "rb", closefd=path != STANDARD_INPUT) as pipe, copy.open("wb") as file:
                    shutil.copyfileobj(pipe, file)
                _copies[path] = copy
                stack.callback(_copies.pop, path)
        yield


def stored(path: str) -> Path:
    return _copies.get(path) or Path(path)
