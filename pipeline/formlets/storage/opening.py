"""Open a store of any released format as a dataset in the current format."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray
import zarr

from formlets.core import kinds, schema
from formlets.core.attributes import encode_attributes
from formlets.core.dataset_builder import index_by_name
from formlets.core.errors import FormletsError, ignore_warnings
from formlets.core.options import MIN_OVERLAP
from formlets.core.shapes import set_flag
from formlets.storage import migration
from formlets.storage.array_group import compute_checksum, read_array
from formlets.storage.journal import Journal, read_with_parts
from formlets.storage.lazy import Key, as_opened, make_lazy_variable
from formlets.storage.path import StorePath
from formlets.storage.records import with_records
from formlets.storage.store import REPAIR_ADVICE, Store, translate_read_errors

CHECKSUM = "checksum"
"""Name of the attribute that holds the checksum of all variables of a result."""


def open_dataset(store: Store, chunks: Any = None) -> xarray.Dataset:
    """Open a store. Results, such as models, are loaded and verified eagerly; other values load lazily."""
    with translate_read_errors(store.path):
        if store.require_rows().result_kind.storage == "whole":
            dataset = _load_result(store)
            dataset = dataset if chunks is None else dataset.chunk(chunks)
        else:
            dataset = as_opened(_open_table(store), chunks)
        dataset.attrs = encode_attributes(dataset.attrs)
        return index_by_name(dataset) if dataset["name"].ndim == 1 else dataset


def compute_result_checksum(result: xarray.Dataset) -> str:
    """Return the checksum of all variables of a model or of statistics."""
    names = sorted(map(str, result.variables))
    return f"{compute_checksum(' '.join(names), (result.variables[name].values for name in names)):016x}"


def _load_result(store: Store) -> xarray.Dataset:
    result = _open_group(store, is_lazy=False)
    # A missing chunk would silently read as fill values. The oldest stores have no checksum.
    if (checksum := result.attrs.pop(CHECKSUM, None)) and checksum != compute_result_checksum(result):
        raise FormletsError(f"{store.path} is damaged. {REPAIR_ADVICE}")
    if store.result_kind is kinds.INDEX and not store.is_copy:
        return with_records(result, store.path)
    if "other_name" in result.coords:
        return result.set_xindex("other_name")
    return migration.upgrade_result(result) if store.is_outdated else result


def _open_table(store: Store) -> xarray.Dataset:
    dataset = _open_group(store)
    if store.is_outdated:
        return migration.upgrade_table(dataset, _open_group(store.input_of_format_1))
    is_stored_run = store.result_kind is kinds.RUN and not store.is_copy
    if is_stored_run and schema.CODING_METHOD not in dataset:
        # Older stores record their method only in their settings.
        constants = migration.build_constant_variables(store.attributes["settings"], dataset.sizes["outline"])
        dataset[schema.CODING_METHOD] = constants[schema.CODING_METHOD]
    if store.is_cell:
        dataset = _with_sweep_inputs(dataset, store)
    dataset = migration.rename_conflicting_labels(dataset)
    if is_stored_run and "overlap" in dataset:
        flags = dataset.variables["flags"]
        overlap = dataset.variables["overlap"]
        read = functools.partial(_read_flags, flags, overlap, store.attributes["settings"])
        block = flags.encoding.get("preferred_chunks", {}).get("outline")
        dataset["flags"] = make_lazy_variable(read, flags.sizes, schema.TEXT, flags.attrs, block)
    return dataset


def mark_unfaithful(flags: np.ndarray, overlap: np.ndarray, settings: Mapping[str, Any]) -> np.ndarray:
    """Set the flag `unfaithful` where `overlap` is too low, if the run chose code lengths adaptively."""
    is_adaptive = settings["k"] is None or settings["max_error"] is not None
    return set_flag(flags, "unfaithful", is_adaptive & (overlap < MIN_OVERLAP))


def _read_flags(
    flags: xarray.Variable, overlap: xarray.Variable, settings: Mapping[str, Any], key: Key
) -> np.ndarray:
    stored = flags[key].values
    return mark_unfaithful(stored.ravel(), overlap[key].values.ravel(), settings).reshape(stored.shape)


def _with_sweep_inputs(dataset: xarray.Dataset, store: Store) -> xarray.Dataset:
    table = _open_group(store.sweep)
    names = [name for group in store.list_input_array_groups() for name in group.variables]
    dataset = dataset.assign({name: table.variables[name] for name in names})
    attribute_names = ("labels", "left_out", "unmatched", "inputs")
    return dataset.assign_attrs({name: table.attrs[name] for name in attribute_names if name in table.attrs})


class _StoredArray(NamedTuple):
    read: Callable[[Key], np.ndarray]
    sizes: dict[Any, int]
    dtype: np.dtype
    attributes: dict[str, Any]
    block: int | None


def _open_group(store: Store, is_lazy: bool = True) -> xarray.Dataset:
    """Open a group's variables, with their text as Python strings."""
    with ignore_warnings(message="Object at .* is not recognized as a component"):
        arrays, coordinates = _open_copy_arrays(store) if store.is_copy else _open_store_arrays(store)
    # Labels can be revised without a change to the store's identity.
    labels = store.attributes.get("sections", {}).get("labels", {}).get("variables", ())
    variables = {}
    for name, array in arrays.items():
        dtype = schema.TEXT if array.dtype.kind in "TU" else array.dtype
        if is_lazy:
            keys = ("identity", "stage", "label_revision") if name in labels else ("identity", "stage")
            expected = {key: store.attributes.get(key) for key in keys}
            read = functools.partial(_read_if_unchanged, array.read, store.path, expected)
            variables[name] = make_lazy_variable(read, array.sizes, dtype, array.attributes, array.block)
        else:
            values = array.read((slice(None),) * len(array.sizes)).astype(dtype, copy=False)
            variables[name] = xarray.Variable(tuple(array.sizes), values, array.attributes, fastpath=True)
    coordinates |= {name for name, array in arrays.items() if name in array.sizes}
    coordinate_variables = {name: variables.pop(name) for name in arrays if name in coordinates}
    attributes = {name: value for name, value in store.attributes.items() if name != "coordinates"}
    indexes: dict[Any, Any] | None = {} if is_lazy else None
    return xarray.Dataset(variables, xarray.Coordinates(coordinate_variables, indexes), attributes)


def _open_store_arrays(store: Store) -> tuple[dict[str, _StoredArray], set[str]]:
    """Return the arrays, and the names of those that are coordinates."""
    arrays = {}
    coordinates = set(store.attributes.get("coordinates", "").split())
    group = zarr.open_group(store.path.zarr, mode="r", zarr_format=3, use_consolidated=False)
    for name, array in sorted(group.arrays()):
        attributes: dict[str, Any] = dict(array.attrs)
        coordinates.update(attributes.pop("coordinates", "").split())
        sizes = dict(zip(getattr(array.metadata, "dimension_names", None) or (), array.shape, strict=True))
        read = functools.partial(read_array, array, store.path / name)
        arrays[name] = _StoredArray(read, sizes, array.dtype, attributes, array.chunks[0] if sizes else None)
    codes = store.array_groups.get("codes")
    if codes and (parts := [*Journal(codes).iter_parts()]):
        for name in codes.variables:
            columns = [(rows, values[name]) for rows, values in parts]
            read = functools.partial(read_with_parts, arrays[name].read, columns, codes.length)
            arrays[name] = arrays[name]._replace(read=read)
    return arrays, coordinates


def _open_copy_arrays(store: Store) -> tuple[dict[str, _StoredArray], set[str]]:
    """Open a store that xarray saved. xarray encoded its variables, so it must also decode them."""
    saved = xarray.open_zarr(
        store.path.zarr, consolidated=False, chunks=None, zarr_format=3, decode_timedelta=False
    )
    arrays = {}
    for name, variable in saved.variables.items():
        read = functools.partial(_read_variable, variable)
        arrays[str(name)] = _StoredArray(read, dict(variable.sizes), variable.dtype, variable.attrs, None)
    return arrays, set(map(str, saved.coords))


def _read_variable(variable: xarray.Variable, key: Key) -> np.ndarray:
    return variable[key].values


def _read_if_unchanged(
    read: Callable[[Key], np.ndarray], path: StorePath, expected: dict[str, Any], key: Key
) -> np.ndarray:
    attributes = path.read_attributes() or {}
    if any(attributes.get(name) != value for name, value in expected.items()):
        raise FormletsError(f"{path} has changed since this dataset was opened from it. Open it again.")
    with translate_read_errors(path):
        return read(key)
