"""Patterns that name many files at once, such as `audio_{0..127}.tar`."""

import itertools
import math
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import PurePath

from halfstep.errors import UserError

_MOST_FILES = 1_000_000
# Shells and job schedulers eat braces, so a range may also stand in _OP_ _CL_, ( ), [ ] or < >.
_GROUP = re.compile(
    r"(?:_OP_|[{(\[<])(?P<first>\d{1,18})\.\.(?P<last>\d{1,18})(?:\.\.(?P<step>\d{1,18}))?(?:_CL_|[})\]>])"
    r"|(?:_OP_|\{)(?P<choices>(?:(?!_OP_|_CL_)[^{},])*+(?:,(?:(?!_OP_|_CL_)[^{},])*+)+)(?:_CL_|\})"
)


def expand(pattern: str) -> list[str]:
    """The paths that it stands for. The name of a file that exists is never taken for a pattern."""
    pattern = os.path.expanduser(pattern)  # noqa: PTH111 (pathlib raises for a name such as ~old.json)
    if os.path.exists(pattern):  # noqa: PTH110 (and for one that is too long)
        return [pattern]
    pieces: list[Sequence[str]] = []
    position = 0
    for group in _GROUP.finditer(pattern):
        pieces += [[pattern[position : group.start()]], _alternatives(group)]
        position = group.end()
    if math.prod(map(len, pieces)) > _MOST_FILES:
        raise UserError(f"{pattern} names more than {_MOST_FILES:,} files. Check its ranges.")
    return ["".join(parts) for parts in itertools.product(*pieces, [pattern[position:]])]


def split_at_commas(paths: str) -> list[str]:
    """Commas inside a pattern stay."""
    hidden = _GROUP.sub(lambda group: group[0].replace(",", "\0"), paths)
    return [path.strip().replace("\0", ",") for path in hidden.split(",") if path.strip()]


def short_names(paths: Sequence[str]) -> list[str]:
    """A different name for each: `dev-other.json` is `dev_other`. Folders tell like names apart."""
    plain = [PurePath(_GROUP.sub("", path)) for path in paths]
    names = [as_name(path.stem) for path in plain]
    uses = Counter(names)
    unique: list[str] = []
    for name, path in zip(names, plain, strict=True):
        if not name or uses[name] > 1:
            name = as_name(f"{path.parent.name}_{name}") or "set"
        spellings = (name if number == 1 else f"{name}_{number}" for number in itertools.count(1))
        unique.append(next(spelling for spelling in spellings if spelling not in unique))
    return unique


def as_name(text: str) -> str:
    return re.sub(r"[\W_]+", "_", re.sub("manifests?|datasets?", "", text)).strip("_")


def _alternatives(group: re.Match[str]) -> list[str]:
    if group["choices"] is not None:
        return group["choices"].split(",")
    ends = group["first"], group["last"]
    width = max(map(len, ends)) if any(end.startswith("0") and end != "0" for end in ends) else 0
    first, last, step = int(ends[0]), int(ends[1]), int(group["step"] or 1) or 1
    numbers = range(first, last + 1, step) if first <= last else range(first, last - 1, -step)
    return [f"{number:0{width}}" for number in numbers[: _MOST_FILES + 1]]
