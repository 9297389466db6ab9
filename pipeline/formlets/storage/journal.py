"""Checkpoints of partially encoded blocks.

A block has thousands of rows, so that a store has few files, and may take an hour to encode. Each finished
part is saved as one file. When all parts exist, they are merged into the block and removed.
"""

import io
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from formlets.core.schema import TEXT, WORK_GROUP
from formlets.kernels.geometry.rings import pad_with_nan
from formlets.storage.array_group import ArrayGroup
from formlets.storage.lazy import Key, index_within_rows
from formlets.storage.path import StorePath

Values = Mapping[str, np.ndarray]
_SUFFIX = ".npz"


@dataclass(frozen=True)
class Journal:
    """The saved parts of an array group: one directory per block, and one file per row range."""

    group: ArrayGroup

    @property
    def directory(self) -> StorePath:
        return self.group.path / WORK_GROUP / f"parts-{self.group.identity}"

    def list_blocks(self) -> list[int]:
        """Return the indices of the blocks that have saved parts."""
        return sorted(int(name) for name in self.directory.list() if name.isdigit())

    def list_parts(self, block_index: int) -> list[slice]:
        """Return the rows of each part of a block that has been saved."""
        names = (self.directory / str(block_index)).list()
        bounds = (name.removesuffix(_SUFFIX).split("-") for name in names if name.endswith(_SUFFIX))
        return sorted((slice(*map(int, pair)) for pair in bounds), key=lambda rows: rows.start)

    def save(self, rows: slice, values: Values) -> None:
        """Save the values of some rows of one block."""
        arrays = {name: _to_storable(values[name]) for name in self.group.variables}
        np.savez(data := io.BytesIO(), allow_pickle=False, **arrays)
        self._get_part_path(rows).write(data.getvalue())

    def load(self, rows: slice) -> dict[str, np.ndarray] | None:
        """Return a part, or None if it is missing or fails its archive's checksums."""
        try:
            with np.load(io.BytesIO(self._get_part_path(rows).read())) as archive:
                return {name: _from_storable(archive[name]) for name in self.group.variables}
        except FileNotFoundError, ValueError, KeyError, EOFError, zipfile.BadZipFile:
            return None

    def complete(self, block_index: int, parts: list[slice]) -> bool:
        """Merge `parts` into their block and remove them. Return False if any is missing or damaged."""
        if not set(parts) <= set(self.list_parts(block_index)):
            return False
        loaded = [values for rows in parts if (values := self.load(rows)) is not None]
        if len(loaded) < len(parts):
            return False
        self.group.write(block_index, concatenate_values(loaded))
        (self.directory / str(block_index)).remove()
        return True

    def iter_parts(self) -> Iterator[tuple[slice, dict[str, np.ndarray]]]:
        """Yield the rows and values of every part that can be read."""
        for block_index in self.list_blocks():
            for rows in self.list_parts(block_index):
                if (values := self.load(rows)) is not None:
                    yield rows, values

    def _get_part_path(self, rows: slice) -> StorePath:
        return self.directory / str(rows.start // self.group.block) / f"{rows.start}-{rows.stop}{_SUFFIX}"


def read_with_parts(
    read: Callable[[Key], np.ndarray], parts: list[tuple[slice, np.ndarray]], length: int, key: Key
) -> np.ndarray:
    """Read `key` from an array of `length` rows, with the rows in `parts` overriding the stored values."""
    rows = np.arange(length)[key[0]]
    values = np.array(read((np.atleast_1d(rows), *[slice(None)] * (len(key) - 1))))
    for span, part in parts:
        is_inside = np.atleast_1d((span.start <= rows) & (rows < span.stop))
        part_values = part[np.atleast_1d(rows)[is_inside] - span.start]
        values[is_inside] = pad_with_nan(part_values, values.shape[1]) if values.ndim > 1 else part_values
    values = index_within_rows(values, key)
    return values if np.ndim(rows) else np.asarray(values[0])


def _to_storable(values: np.ndarray) -> np.ndarray:
    """Encode a text array as one JSON string, since an object array would need pickling."""
    return np.array(json.dumps(values.tolist()), bytes) if values.dtype.kind in "OTU" else values


def _from_storable(values: np.ndarray) -> np.ndarray:
    return np.array(json.loads(values.item()), TEXT) if values.dtype.kind == "S" else values


def concatenate_values(parts: Sequence[Values]) -> dict[str, np.ndarray]:
    """Concatenate the rows of each variable, padding its second axis with NaN to the longest."""
    values = {}
    for name in parts[0]:
        arrays = [part[name] for part in parts]
        if arrays[0].ndim > 1:
            length = max(array.shape[1] for array in arrays)
            arrays = [pad_with_nan(array, length) for array in arrays]
        values[name] = np.concatenate(arrays)
    return values
