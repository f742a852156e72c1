"""Finding the files that a manifest names, also when it was written on another machine."""

# This runs for every line of a manifest, and pathlib is several times slower than os.path.
# ruff: noqa: PTH109, PTH111, PTH112, PTH113, PTH117, PTH118, PTH120

import os
import unicodedata
from pathlib import Path

from halfstep.data.pipes import is_descriptor
from halfstep.messages import note

_ESCAPES = str.maketrans({"\b": "/b", "\f": "/f", "\n": "/n", "\r": "/r", "\t": "/t", "\\": "/"})


class PathResolver:
    """Looks beside the manifest, then in the working directory, then for a folder that has been moved."""

    def __init__(self, manifest: str) -> None:
        self.manifest = manifest
        self._is_piped = is_descriptor(manifest)
        self._folder = os.getcwd() if self._is_piped else str(Path(manifest).absolute().parent)
        self._roots = (self._folder, os.getcwd(), os.path.dirname(os.path.realpath(manifest)))
        self._old_folders: dict[str, str] = {}

    def resolve(self, written: str) -> str:
        """The file's absolute path or, if it is nowhere, the first place tried."""
        if os.path.isfile(path := os.path.join(self._folder, written)):
            return path
        # JSON reads the `\t` of `clips\ten.wav` as a tab.
        portable = os.path.expanduser(written.translate(_ESCAPES).strip())
        # macOS decomposes the accents in file names.
        spellings = [portable, *(unicodedata.normalize(form, portable) for form in ("NFC", "NFD"))]
        for path in dict.fromkeys(os.path.join(root, name) for root in self._roots for name in spellings):
            if os.path.isfile(path):
                return path
        expected = portable if portable[1:3] == ":/" else os.path.join(self._folder, portable)
        if self._is_piped and not os.path.isabs(portable):
            self._is_piped = False  # once is enough
            note(f"{self.manifest} has no folder, so its relative paths start from the working directory")
        if os.path.isdir(os.path.dirname(expected)):
            return expected
        return self._find_moved(portable) or expected

    def _find_moved(self, path: str) -> str | None:
        """The longest tail of the path that exists in the manifest's folder or the one above it."""
        parts = [part for part in path.split("/") if part]
        old_folder = os.path.dirname(path)
        for start in range(len(parts)):
            for root in (self._folder, os.path.dirname(self._folder)):
                candidate = os.path.join(root, *parts[start:])
                if not os.path.isfile(candidate):
                    continue
                if not self._old_folders:
                    note(
                        f"{self.manifest} names files that have moved, such as {path}; "
                        f"using those near the manifest, such as {candidate}"
                    )
                # Two folders cannot both have moved here: the second file only shares a name.
                if self._old_folders.setdefault(os.path.dirname(candidate), old_folder) == old_folder:
                    return candidate
        return None
