"""The large arrays of an index, from which a query reads a few scattered rows.

They are stored uncompressed in a separate group, so that a local chunk can be memory-mapped.
Each row has a checksum, which is verified whenever the row is read.
"""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import xarray
import zarr
from zarr.codecs import BytesCodec

from formlets.core.errors import FormletsError
from formlets.storage.lazy import Key, index_within_rows, make_lazy_variable
from formlets.storage.path import StorePath
from formlets.storage.store import REPAIR_ADVICE, translate_read_errors

RECORD_DIMS = {"signature": ("shape", "feature"), "descriptors": ("shape", "term", "place")}
_GROUP = "records"
_CHUNK_ROWS = 2048
_DTYPE = np.dtype("<i2")
_UNWRITTEN = -32768
"""The fill value. No record contains it, so Zarr never omits a chunk as empty."""


def write_records(
    path: StorePath, batches: Iterable[Mapping[str, np.ndarray]], count: int
) -> dict[str, xarray.Variable]:
    """Write the records of consecutive rows into a store, and return the variables of their checksums."""
    (path / _GROUP).set_attributes({})
    arrays: dict[str, Any] = {}
    checksums = {name: np.empty(count, np.uint64) for name in RECORD_DIMS}
    start = 0
    for batch in batches:
        rows = slice(start, start + len(batch["signature"]))
        for name, dims in RECORD_DIMS.items():
            if name not in arrays:
                arrays[name] = zarr.create_array(
                    (path / _GROUP / name).zarr,
                    shape=(count, *batch[name].shape[1:]),
                    chunks=(min(_CHUNK_ROWS, count), *batch[name].shape[1:]),
                    dtype=_DTYPE,
                    fill_value=_UNWRITTEN,
                    serializer=BytesCodec(endian="little"),
                    compressors=None,
                    dimension_names=dims,
                    overwrite=True,
                )
            arrays[name][rows] = batch[name]
            checksums[name][rows] = _compute_checksums(batch[name])
        start = rows.stop
    return {f"{name}_checksum": xarray.Variable("shape", values) for name, values in checksums.items()}


def with_records(index: xarray.Dataset, path: StorePath) -> xarray.Dataset:
    """Replace the checksum variables of a stored index with its lazily loaded records."""
    variables = {}
    for name, dims in RECORD_DIMS.items():
        array = zarr.open_array((path / _GROUP / name).zarr, zarr_format=3, mode="r")
        read = functools.partial(_read_verified_records, array, path, name, index[f"{name}_checksum"].values)
        sizes = dict(zip(dims, array.shape, strict=True))
        variables[name] = make_lazy_variable(read, sizes, _DTYPE, {}, _CHUNK_ROWS)
    return index.drop_vars([f"{name}_checksum" for name in RECORD_DIMS]).assign(variables)


def _compute_checksums(records: np.ndarray) -> np.ndarray:
    words = np.ascontiguousarray(records, _DTYPE).reshape(len(records), math.prod(records.shape[1:]))
    return words.view("<u8").sum(axis=1, dtype=np.uint64)


def _read_verified_records(
    array: zarr.Array, path: StorePath, name: str, checksums: np.ndarray, key: Key
) -> np.ndarray:
    rows = np.arange(*key[0].indices(len(checksums))) if isinstance(key[0], slice) else np.atleast_1d(key[0])
    with translate_read_errors(path):
        records = _read_local_rows(array, path / _GROUP / name, rows) if path.local else array.oindex[rows]
    records = np.asarray(records)
    if not np.array_equal(_compute_checksums(records), checksums[rows]):
        raise FormletsError(f"{path} is damaged, or has changed since it was opened. {REPAIR_ADVICE}")
    records = index_within_rows(records, key)
    return records[0] if isinstance(key[0], int | np.integer) else records


def _read_local_rows(array: zarr.Array, path: StorePath, rows: np.ndarray) -> np.ndarray:
    """Read `rows`, which must be sorted, from memory-mapped chunks."""
    records = np.empty((len(rows), *array.shape[1:]), _DTYPE)
    chunks, starts, counts = np.unique(rows // array.chunks[0], return_index=True, return_counts=True)
    for chunk, start, count in zip(chunks.tolist(), starts, counts, strict=True):
        file = (path / array.metadata.encode_chunk_key((chunk, *[0] * (array.ndim - 1)))).local
        mapped = np.memmap(str(file), _DTYPE, "r", shape=array.chunks)
        part = slice(start, start + count)
        mapped.take(rows[part] - chunk * array.chunks[0], axis=0, out=records[part], mode="clip")
    return records
