"""Deduplicate shape names and output file names."""

import re
from collections import Counter
from typing import Any

from formlets.core.shapes import Shapes, add_flags

_RESERVED_ON_WINDOWS = re.compile(r"(?i)(con|prn|aux|nul|com\d|lpt\d)(\.|$)")


def make_natural_sort_key(text: str) -> list[Any]:
    """Return a key that sorts leaf2 before leaf10."""
    return [(len(part), part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", text))]


class NameRegistry:
    """Appends #2, #3 and so on to duplicate shape names."""

    def __init__(self) -> None:
        self._used_names: set[str] = set()
        self._duplicate_counts: Counter[str] = Counter()

    def make_unique(self, shapes: Shapes) -> Shapes:
        """Rename the shapes whose names occurred before, in this block or an earlier one."""
        names = shapes.names
        if len(set(names)) == len(names) and self._used_names.isdisjoint(names):
            self._used_names.update(names)
            return shapes
        flags = shapes.columns["flags"].copy()
        for row, name in enumerate(names):
            while names[row] in self._used_names:
                self._duplicate_counts[name] += 1
                names[row] = f"{name}#{self._duplicate_counts[name] + 1}"
                flags[row] = add_flags(flags[row], "renamed")
            self._used_names.add(names[row])
        return shapes.with_columns(name=names, flags=flags)


class FileNameAllocator:
    """Converts names to file stems that are valid on every platform and unique case-insensitively."""

    def __init__(self) -> None:
        self._used_stems: set[str] = set()

    def __call__(self, name: str) -> str:
        stem = re.sub(r"^[.~-]|[^\w .#+()-]|[. ]$", "_", name).encode()[:120].decode(errors="ignore") or "_"
        stem = f"_{stem}" if _RESERVED_ON_WINDOWS.match(stem) else stem
        while stem.casefold() in self._used_stems:
            stem += f"_{len(self._used_stems)}"
        self._used_stems.add(stem.casefold())
        return stem
