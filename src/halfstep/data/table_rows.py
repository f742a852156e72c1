"""Cutting a table's lines into cells, whether a spreadsheet quoted them or nobody did."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from halfstep.data.manifest import MAX_LINE_CHARACTERS

SPACE = " "
SEPARATORS = ("\t", "|", ";", ",", SPACE)
"""A space parts only a recording's name from its words, as in Kaldi's `text`."""
MAX_LINES_IN_A_ROW = 1000
_NOT_A_ROW = re.compile(r"""[\s,;|"]*|```\w*\s*|"?sep=.*""", re.I)


class Row(NamedTuple):
    number: int
    """Of its first line."""
    cells: list[str]
    line: str

    def cell(self, column: int | None) -> str:
        return self.cells[column].strip() if column is not None and column < len(self.cells) else ""


def split_rows(lines: Sequence[str], separator: str, names_recording: Callable[[str], bool]) -> Iterator[Row]:
    """The rows that are not empty."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARACTERS))
    index = 0
    while index < len(lines):
        line, count = lines[index], 1
        if not _NOT_A_ROW.fullmatch(line):
            cells = line.split(None, 1) if separator == SPACE else line.split(separator)
            if separator != SPACE and any(cell.lstrip().startswith('"') for cell in cells):
                cells, count = _quoted(lines, index, separator, names_recording) or (cells, 1)
            yield Row(index + 1, cells, line)
        index += count


def _quoted(
    lines: Sequence[str], start: int, separator: str, names_recording: Callable[[str], bool]
) -> tuple[list[str], int] | None:
    """The cells and the number of lines that they take. None if the quotes are part of the text."""
    below = range(start, min(start + MAX_LINES_IN_A_ROW, len(lines)))
    ended = (lines[index].rstrip(" ") + "\n" for index in below)
    reader = csv.reader(ended, delimiter=separator, skipinitialspace=True, strict=True)
    try:
        cells = next(reader)
    except csv.Error:
        return None
    # A sentence that only opens a quote must not swallow the rows down to one that only closes it.
    inner = (line for cell in cells if "\n" in cell for line in cell.split("\n") if separator in line)
    if any(names_recording(part) for line in inner for part in line.split(separator)):
        return None
    return cells, reader.line_num
