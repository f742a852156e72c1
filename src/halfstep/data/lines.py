"""Reading a text file line by line, however it was saved."""

import codecs
import io
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from halfstep.errors import UserError

STANDARD_INPUT = "-"
UNREADABLE = re.compile("[\0\udc80-\udcff]")


def read_lines(path: str) -> Iterator[str]:
    """Without their ends. They come as they arrive, so a pipe is served at once."""
    name = "standard input" if path == STANDARD_INPUT else path
    try:
        source = sys.stdin.fileno() if path == STANDARD_INPUT else Path(path).expanduser()
        with open(source, "rb", closefd=path != STANDARD_INPUT) as file:
            text = io.TextIOWrapper(file, encoding_of(file.peek(4)), errors="surrogateescape")
            for number, line in enumerate(text, 1):
                if UNREADABLE.search(line):
                    raise UserError(f"{name}, line {number}: this is not UTF-8 text. Save it as that.")
                yield line.lstrip("\ufeff").rstrip("\n\x1a")
    except UnicodeError:
        raise UserError(f"{name} is damaged UTF-16 or UTF-32 text. Save it again as UTF-8.") from None
    except OSError as error:
        raise UserError(f"{name} cannot be read: {error.strerror}. Give the path of a text file.") from None


def encoding_of(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    return "utf-16" if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8"
