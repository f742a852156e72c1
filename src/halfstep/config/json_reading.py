"""Reading JSON within limits on its size. Faults are ValueErrors, to which the caller adds the place."""

import json
from pathlib import Path
from typing import Any

from pydantic_core import from_json

MAX_BYTES = 256 << 20
MAX_DEPTH = 200
"""That of pydantic's parser."""


class TooDeepError(ValueError):
    def __init__(self) -> None:
        super().__init__(f"nested too deeply: the limit is {MAX_DEPTH} levels")


def read_json(path: Path) -> Any:
    if path.stat().st_size > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MB, the limit")
    return parse_json(path.read_bytes())


def parse_json(text: str | bytes) -> Any:
    try:
        return from_json(text, cache_strings="keys")
    except (ValueError, TypeError) as error:
        if "recursion limit" in str(error):
            raise TooDeepError from None
    # Python's parser is several times slower, but takes UTF-16 and a raw tab, and explains a fault.
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise TooDeepError from None
