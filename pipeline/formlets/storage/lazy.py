"""xarray variables that are read lazily from a store."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import xarray
from xarray.backends import BackendArray
from xarray.core import indexing

Key = tuple[Any, ...]
"""An integer, a slice or a sorted array of integers for each dimension."""


def index_within_rows(rows: np.ndarray, key: Key) -> np.ndarray:
    """Apply ``key[1:]`` to the trailing axes of `rows`, by outer indexing."""
    for axis in range(len(key) - 1, 0, -1):
        rows = rows[*[slice(None)] * axis, key[axis]]
    return rows


class _LazyArray(BackendArray):
    """The array type that xarray's guide to writing a back end describes."""

    def __init__(self, read: Callable[[Key], np.ndarray], shape: tuple[int, ...], dtype: np.dtype) -> None:
        self._read = read
        self.shape = shape
        self.dtype = dtype

    def __getitem__(self, key: Any) -> Any:
        support = indexing.IndexingSupport.OUTER
        return indexing.explicit_indexing_adapter(key, self.shape, support, self._read_values)

    def _read_values(self, key: Key) -> np.ndarray:
        return np.asarray(self._read(key)).astype(self.dtype, copy=False)


class _OpenedDataset(xarray.backends.BackendEntrypoint):
    """Passes a dataset through `xarray.open_dataset`, which adds caching, copy-on-write and Dask chunks."""

    def open_dataset(self, filename_or_obj: Any, *, drop_variables: Any = None) -> xarray.Dataset:
        return filename_or_obj


def make_lazy_variable(
    read: Callable[[Key], np.ndarray],
    sizes: Mapping[Any, int],
    dtype: np.dtype,
    attributes: Mapping[str, Any],
    block: int | None,
) -> xarray.Variable:
    """Return a variable that calls `read` for its values. `block` is the stored chunk size in rows."""
    array = _LazyArray(read, tuple(sizes.values()), dtype)
    encoding = {"preferred_chunks": {next(iter(sizes)): block}} if block and sizes else {}
    return xarray.Variable(tuple(sizes), indexing.LazilyIndexedArray(array), attributes, encoding)


def as_opened(dataset: xarray.Dataset, chunks: Any) -> xarray.Dataset:
    """Wrap a dataset of lazy variables as if `xarray.open_dataset` had opened it with `chunks`."""
    return xarray.open_dataset(dataset, engine=_OpenedDataset, chunks=chunks)  # type: ignore[arg-type]
