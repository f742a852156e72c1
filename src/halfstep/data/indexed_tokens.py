"""Reading the pairs of .bin and .idx files that Megatron's preprocessing writes."""

import struct
from pathlib import Path
from typing import Any

import numpy as np

from halfstep.data.token_store import Mapped, TokenStore
from halfstep.errors import UserError
from halfstep.messages import counted, note

_MAPPED, _LAZY = b"MMIDIDX\0\0", b"TNTIDX\0\0"
_TYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_WIDE = np.dtype("<i8")
_AGAIN = "Copy the .bin and the .idx again, or make them anew."


def indexed_prefix(path: Path) -> Path | None:
    """If the path is the pair's common name, or one of the two."""
    prefixes = [path.with_suffix("")] if path.suffix in (".bin", ".idx") else []
    prefixes += [] if path.exists() else [path]
    return next((each for each in prefixes if any(file.is_file() for file in _pair(each))), None)


def _pair(prefix: Path) -> tuple[Path, Path]:
    return Path(f"{prefix}.idx"), Path(f"{prefix}.bin")


def open_indexed(prefix: Path) -> TokenStore:
    index, data = _pair(prefix)
    if missing := [file for file in (index, data) if not file.is_file()]:
        raise UserError(f"{missing[0]} is missing: Megatron's tokens are a .bin and an .idx. {_AGAIN}")
    try:
        dtype, starts, unit, firsts, total, empty = _read_index(index)
    except (ValueError, IndexError, KeyError, struct.error):
        raise UserError(f"{index} is damaged, or is no index of Megatron's tokens. {_AGAIN}") from None
    if (size := data.stat().st_size) != total * dtype.itemsize:
        raise UserError(
            f"{data} has {size:,} bytes, and its index tells of {total * dtype.itemsize:,}. {_AGAIN}"
        )
    if empty:
        note(f"{prefix}: skipped {counted(empty, 'empty document')}")

    def start_of(document: int) -> int:
        first = firsts[document] if len(firsts) > 1 else document
        return int(starts[first]) // unit if first < len(starts) else total

    documents = len(firsts) - 1 if len(firsts) > 1 else len(starts)
    return TokenStore(str(prefix), Mapped(data, dtype, total), documents, start_of, None)


def _read_index(path: Path) -> tuple[np.dtype[Any], Mapped, int, Mapped, int, int]:
    """The tokens' type; each sequence's start, and the unit of that; each document's first sequence; and the
    counts of tokens and of empty sequences."""
    with path.open("rb") as file:
        header = file.read(56)
    if header.startswith(_MAPPED):
        version, code, count, documents = struct.unpack_from("<QBQQ", header, len(_MAPPED))
        dtype, sizes = np.dtype(_TYPES[code]), Mapped(path, np.dtype("<i4"), count, 34)
        starts, unit = Mapped(path, _WIDE, count, 34 + 4 * count), dtype.itemsize
        firsts = Mapped(path, _WIDE, documents, 34 + 12 * count)
    elif header.startswith(_LAZY):
        version, code, _, count, dimensions, documents = struct.unpack_from("<6Q", header, len(_LAZY))
        dtype, sizes = np.dtype(_TYPES[code]), Mapped(path, _WIDE, dimensions, 56 + 16 * (count + 1))
        starts, unit = Mapped(path, _WIDE, count, 56 + 8 * (count + 1)), 1
        firsts = Mapped(path, _WIDE, documents, sizes.offset + 8 * dimensions)
    else:
        raise ValueError
    if version != 1 or path.stat().st_size < firsts.offset + 8 * documents:
        raise ValueError
    total = int(starts[-1]) // unit + int(sizes[-1]) if count else 0
    return dtype, starts, unit, firsts, total, len(sizes) - int(np.count_nonzero(sizes[:]))
