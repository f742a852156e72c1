"""Finding the tar archive that holds the recording of a manifest's line."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from halfstep.data.paths import PathResolver
from halfstep.data.patterns import expand, split_at_commas
from halfstep.data.tars import NameTable, archive_fault, members_of
from halfstep.errors import UserError
from halfstep.messages import counted, listed, note

ShardFinder = Callable[[dict[str, Any], str], str | None]
"""From a line's record and its audio's name to the archive, if one has it."""

_QUICK_TO_SEARCH = 8
_SHARDED_FOLDER = "sharded_manifests"


class Shards:
    """The tars of some manifests. Without any, a tarred manifest's are those that lie beside it."""

    def __init__(self, patterns: Sequence[str], manifests: int) -> None:
        groups = [_paths(pattern) for pattern in patterns]
        self._tars = tuple(dict.fromkeys(tar for group in groups for tar in group))
        self._own = [set(group) for group in groups] if len(groups) == manifests else None
        self._numbered: defaultdict[int | None, list[str]] = defaultdict(list)
        for tar in self._tars:
            self._numbered[_number_in(tar)].append(tar)
        self._tables: dict[tuple[str, ...], NameTable] = {}
        refuse_faulty([tar for tar in self._tars if not Path(tar).is_file()])

    def finder(
        self, resolver: PathResolver, entry: int, first: dict[str, Any], first_audio: str
    ) -> ShardFinder | None:
        """None if the resolver's manifest is not tarred, to judge by its first line."""
        has_id, manifest = _shard_id(first) is not None, resolver.manifest
        if not (self._tars or has_id):
            return None
        # A manifest of loose files may be named beside tarred ones, or have come from a tarred one.
        if not (self._tars and has_id) and os.path.isfile(resolver.resolve(first_audio)):  # noqa: PTH113
            return None
        folder = Path(manifest).absolute().parent
        is_sharded = folder.name == _SHARDED_FOLDER
        home = folder.parent if is_sharded else folder
        if not self._tars:
            is_tarred = is_sharded or "tarred" in Path(manifest).name or any(home.glob("audio_*.tar*"))
            beside = cache(lambda number: None if number is None else str(home / f"audio_{number}.tar"))
            return (lambda record, _: beside(_shard_id(record))) if is_tarred else None
        searcher = cache(partial(self._searcher, entry, str(home)))
        default = _number_in(manifest) if is_sharded else None
        return lambda record, name: searcher(_shard_id(record, default))(name)

    def _searcher(self, entry: int, home: str, number: int | None) -> Callable[[str], str | None]:
        tars: Sequence[str] = self._tars
        if number is not None and number in self._numbered:
            tars = self._numbered[number]
            tars = [tar for tar in tars if self._own and tar in self._own[entry]] or tars
            tars = [tar for tar in tars if str(Path(tar).parent) == home] or tars
            if len(tars) == 1:
                return lambda _: tars[0]
        elif number is not None and None not in self._numbered and len(tars) > _QUICK_TO_SEARCH:
            return lambda _: None
        tars = tuple(tars)
        if tars not in self._tables:
            if len(tars) > _QUICK_TO_SEARCH:
                note(f'indexing all {len(tars):,} tars, as no "shard_id" says which of them holds a clip')
            refuse_faulty(tars)
            self._tables[tars] = members_of(tars)
        table = self._tables[tars]
        return lambda name: None if (found := table.find(name)) is None else tars[int(found)]


def refuse_faulty(tars: Sequence[str]) -> None:
    if faults := [fault for fault in map(archive_fault, tars) if fault]:
        raise UserError(f"{counted(len(faults), 'shard')} cannot be used:{listed(faults)}")


def _paths(pattern: str) -> list[str]:
    if re.match(r"pipe:|\w{2,}://", pattern):
        raise UserError(f"the tars {pattern} are not local files. Download them and give their paths.")
    patterns = [pattern] if os.path.exists(pattern) else split_at_commas(pattern)  # noqa: PTH110
    return [str(Path(path).absolute()) for each in patterns for path in expand(each)]


def _number_in(path: str) -> int | None:
    number = re.fullmatch(r"(?:audio|manifest).*_(\d{1,9})\D*", Path(path).name)
    return int(number[1]) if number else None


def _shard_id(record: dict[str, Any], default: int | None = None) -> int | None:
    number = record.get("shard_id")
    if isinstance(number, float) and number.is_integer():  # as pandas writes a column with gaps
        number = int(number)
    if isinstance(number, str) and re.fullmatch(r"\d{1,9}", number):
        return int(number)
    return number if isinstance(number, int) and number >= 0 else default
