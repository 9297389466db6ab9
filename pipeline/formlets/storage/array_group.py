"""Arrays of a store that are written together, a block of rows at a time, each block with a checksum.

A block is one chunk of each array, so no two writers share a chunk and writes are idempotent.
"""

import functools
import hashlib
import json
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import zarr
from zarr.codecs import ZstdCodec

from formlets.core.errors import FormletsError
from formlets.core.schema import CHECKSUM_GROUP, TEXT, Variable
from formlets.kernels.geometry.rings import pad_with_nan
from formlets.storage.path import METADATA, StorePath

INTACT = "intact"
UNWRITTEN = "unwritten"
DAMAGED = "damaged"
_CHUNK_VALUES = 1 << 20
_RAGGED_CHUNK = 64
_CHECKSUM_DESCRIPTION = "SHA-256 of a block of rows, cut to 64 bits; 0 if it has not been written"
# Zarr's codecs have no common error for a chunk that they cannot decode.
DECODE_ERRORS = (ValueError, RuntimeError, FileNotFoundError, KeyError, TypeError, IndexError, OverflowError)


def create_array(
    path: StorePath,
    variable: Variable,
    shape: list[int],
    chunks: tuple[int, ...],
    attributes: Mapping[str, Any] = {},
) -> None:
    """Write an array's metadata. `chunks` has the chunk sizes of the leading axes; others are unchunked.

    Existing chunks are kept.
    """
    chunks = tuple(max(size, 1) for size in (*chunks, *shape[len(chunks) :]))[: len(shape)]
    (path / METADATA).write(_build_metadata(variable, tuple(shape), chunks, tuple(attributes.items())))


@functools.lru_cache(maxsize=256)
def _build_metadata(
    variable: Variable, shape: tuple[int, ...], chunks: tuple[int, ...], attributes: tuple[Any, ...]
) -> bytes:
    """Return an array's metadata. It is cached because the cells of a sweep share most of theirs."""
    memory_store: dict[str, Any] = {}
    zarr.create_array(
        memory_store,
        shape=shape,
        chunks=chunks,
        dtype=str if variable.dtype == TEXT else variable.dtype,
        fill_value=variable.fill,
        compressors=ZstdCodec(level=1, checksum=True),
        dimension_names=variable.dims,
        attributes={"long_name": variable.description, **dict(attributes)},
    )
    return bytes(memory_store["zarr.json"].to_bytes())


def write_array(
    path: StorePath, name: str, values: np.ndarray, dims: tuple[Any, ...], attributes: Mapping[str, Any] = {}
) -> None:
    """Write a whole array, which belongs to no `ArrayGroup`."""
    block = max(_CHUNK_VALUES // max(math.prod(values.shape[1:]), 1), 1)
    variable = Variable.from_dtype(values.dtype, name, dims)
    block = min(block, len(np.atleast_1d(values)))
    create_array(path / name, variable, list(values.shape), (block,), attributes)
    # Zarr would not store a chunk of nothing but the fill value either.
    if np.any(values != variable.fill):
        zarr.open_array((path / name).zarr, zarr_format=3, mode="r+")[...] = values


def read_array(array: zarr.Array, path: StorePath, key: tuple[Any, ...]) -> np.ndarray:
    """Read a store array by outer indexing. `key` has an integer, slice or index array per dimension."""
    # About a third of a store's arrays have no chunks, and Zarr is slow to return their fill value.
    if path.local and not (path.local / "c").exists():
        shapes = [np.broadcast_to(False, size)[i].shape for size, i in zip(array.shape, key, strict=False)]
        return np.full(sum(shapes, ()) + array.shape[len(key) :], array.fill_value, array.dtype)
    return np.asarray(array.oindex[key])


@functools.lru_cache(maxsize=512)
def _open_array(path: StorePath, identity: str, mode: Any) -> zarr.Array:
    """Open an array. `identity` is a cache key that distinguishes it from an earlier array at `path`."""
    return zarr.open_array(path.zarr, zarr_format=3, mode=mode)


def clear_array_cache() -> None:
    """Clear the cache of open arrays, so that their metadata is read again."""
    _open_array.cache_clear()


@dataclass(frozen=True)
class ArrayGroup:
    """Some arrays of the Zarr group at `path`, with `length` rows each.

    `identity` is a hash of the input and settings. It salts each checksum, so a block that a stale task of
    another run wrote fails verification.

    The rows of the `ragged` arrays are padded with NaN along their second axis. That axis is also chunked,
    so the padding takes no space, and it can be truncated without changing the checksums.
    """

    path: StorePath
    name: str
    variables: tuple[str, ...]
    length: int
    block: int
    identity: str
    ragged: tuple[str, ...] = ()

    @classmethod
    def from_attributes(cls, path: StorePath, attributes: Mapping[str, Any]) -> dict[str, ArrayGroup]:
        """Return the array groups that a store's attribute `sections` lists."""
        groups = {}
        for name, entry in attributes.get("sections", {}).items():
            layout = tuple(entry["variables"]), entry["length"], entry["block"]
            groups[name] = cls(path, name, *layout, attributes["identity"], tuple(entry.get("ragged", ())))
        return groups

    @property
    def listing(self) -> dict[str, Any]:
        """This group's entry in the store attribute `sections`."""
        section = {"variables": list(self.variables), "length": self.length, "block": self.block}
        return {self.name: section | ({"ragged": list(self.ragged)} if self.ragged else {})}

    def __len__(self) -> int:
        return -(-self.length // self.block)

    def get_block_rows(self, block_index: int) -> slice:
        """Return the rows of a block."""
        return slice(block_index * self.block, min((block_index + 1) * self.block, self.length))

    def create(self, variables: Mapping[str, Variable], sizes: Mapping[str, int], **attributes: Any) -> None:
        """Write the metadata of the arrays and their checksums. Existing blocks are kept."""
        for name in self.variables:
            shape = [self.length, *(sizes[dim] for dim in variables[name].dims[1:])]
            chunks = (min(self.block, self.length), *[_RAGGED_CHUNK] * (name in self.ragged))
            create_array(self.path / name, variables[name], shape, chunks, attributes)
        (self.path / CHECKSUM_GROUP).set_attributes({})
        checksum_spec = Variable(_CHECKSUM_DESCRIPTION, np.uint64, 0, (f"{self.name}_block",))
        create_array(self.path / CHECKSUM_GROUP / self.name, checksum_spec, [len(self)], (1,))

    def read(self, variable: str, rows: slice) -> np.ndarray:
        """Read `rows` of the array `variable`, without verifying their checksums."""
        path = self.path / variable
        values = read_array(_open_array(path, self.identity, "r"), path, (rows,))
        return values.astype(TEXT) if values.dtype.kind == "T" else values

    def write_all(self, parts: Iterable[Mapping[str, np.ndarray]]) -> None:
        """Write every block, from consecutive rows that come in parts of any length."""
        block_index = 0
        pending: list[Mapping[str, np.ndarray]] = []
        available_count = 0
        for part in parts:
            pending.append(part)
            available_count += len(part[self.variables[0]])
            while block_index < len(self):
                rows = self.get_block_rows(block_index)
                if (count := rows.stop - rows.start) > available_count:
                    break
                values = {name: np.concatenate([p[name] for p in pending]) for name in self.variables}
                self.write(block_index, {name: column[:count] for name, column in values.items()})
                pending = [{name: column[count:] for name, column in values.items()}]
                available_count -= count
                block_index += 1

    def write(self, block_index: int, values: Mapping[str, np.ndarray]) -> None:
        """Write a block, then its checksum, and last of all its `status` if it has one."""
        arrays = {name: _open_array(self.path / name, self.identity, "r+") for name in self.variables}
        values = {
            name: np.asarray(values[name], TEXT if array.dtype.kind == "T" else array.dtype)
            for name, array in arrays.items()
        }
        rows = self.get_block_rows(block_index)
        for name, array in arrays.items():
            if name == "status" or not values[name].size:
                continue
            if name in self.ragged:
                _write_ragged_rows(array, rows, values[name])
            else:
                array[rows] = values[name]
        checksums = _open_array(self.path / CHECKSUM_GROUP / self.name, self.identity, "r+")
        checksum = self._compute_block_checksum(block_index, values)
        checksums[block_index : block_index + 1] = np.array([checksum], np.uint64)
        if "status" in arrays:
            arrays["status"][rows] = values["status"]

    def check_block(self, block_index: int) -> str:
        """Reread a block, verify its checksum, and return `INTACT`, `UNWRITTEN` or `DAMAGED`."""
        rows = self.get_block_rows(block_index)
        try:
            if "status" in self.variables and not self.read("status", rows).any():
                return UNWRITTEN
            values = {name: self.read(name, rows) for name in self.variables}
            checksum = self.read(f"{CHECKSUM_GROUP}/{self.name}", slice(block_index, block_index + 1))[0]
        except DECODE_ERRORS:
            return DAMAGED
        return INTACT if int(checksum) == self._compute_block_checksum(block_index, values) else DAMAGED

    def _compute_block_checksum(self, block_index: int, values: Mapping[str, np.ndarray]) -> int:
        # `seconds` is excluded: a task may run twice concurrently, with different timings.
        arrays = [
            _trim_nan_padding(values[name]) if name in self.ragged else values[name]
            for name in self.variables
            if name != "seconds"
        ]
        if self.variables == ("geometry",):
            # These bytes equal the JSON encoding, but are much faster to build: Base64 needs no escaping.
            arrays = [np.frombuffer('", "'.join(arrays[0]).join(('["', '"]')).encode(), np.uint8)]
        return compute_checksum(f"{self.identity} {block_index}", arrays)


def _write_ragged_rows(array: zarr.Array, rows: slice, values: np.ndarray) -> None:
    # Only whole chunks are written, so that Zarr never reads a damaged one.
    used = min(-(-values.shape[1] // _RAGGED_CHUNK) * _RAGGED_CHUNK, array.shape[1])
    array[rows, :used] = pad_with_nan(values, used)[:, :used]
    if used < array.shape[1]:
        array[rows, used:] = np.nan


def _trim_nan_padding(values: np.ndarray) -> np.ndarray:
    is_used = ~np.isnan(values).all(axis=(0, *range(2, values.ndim)))
    return values[:, : len(np.trim_zeros(is_used, "b"))]


def compute_checksum(salt: str, arrays: Iterable[np.ndarray]) -> int:
    """Return a non-zero 64-bit checksum of `arrays` that is unchanged by a round trip through Zarr."""
    digest = hashlib.sha256(salt.encode())
    for array in arrays:
        if array.dtype.kind in "OTU":
            digest.update(json.dumps(array.tolist()).encode())
            continue
        # An all-NaN chunk is not stored, and reads back as the canonical NaN.
        if array.dtype.kind == "f" and np.isnan(array).any():
            array = np.where(np.isnan(array), np.nan, array)
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).ravel().view(np.uint8).data)
    return int.from_bytes(digest.digest()[:8], "little") or 1


def require_identity(group: StorePath, identity: str) -> None:
    """Raise if the store was replaced. A task that outlives its command must not write to the new store."""
    if (group.read_attributes() or {}).get("identity") != identity:
        raise FormletsError(f"{group} is inaccessible from this worker, or was replaced by another command.")
