"""Save a complete in-memory result, such as a model or statistics, as a store."""

import contextlib
from collections.abc import Iterator
from typing import Any

import xarray

from formlets.core import kinds
from formlets.core.attributes import decode_attributes
from formlets.core.options import ModelOptions
from formlets.storage.array_group import write_array
from formlets.storage.opening import CHECKSUM, compute_result_checksum, open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import STORED, Store
from formlets.storage.writer import (
    Draft,
    StoreWriter,
    describe_difference,
    find_existing_store,
    make_overwrite_error,
    open_writer,
)


def check_replaceable(path: StorePath, header: dict[str, Any], overwrite: bool) -> None:
    """Raise unless `path` is unused, holds this result, or holds a formlets store and `overwrite` is set."""
    old = find_existing_store(path)
    if old is None or overwrite or (old.kind == header["kind"] and not old.has_rows):
        return
    if difference := describe_difference(_read_upgraded_attributes(old), header):
        raise make_overwrite_error(path, difference)


def _read_upgraded_attributes(store: Store) -> dict[str, Any]:
    if store.result_kind is kinds.MODEL:
        settings = store.attributes["settings"]
        return store.attributes | {"settings": settings | ModelOptions.from_settings(settings).settings}
    is_migrated = store.is_outdated and store.result_kind is kinds.STATS and store.has_rows
    return decode_attributes(open_dataset(store).attrs) if is_migrated else store.attributes


def save_result(result: xarray.Dataset, path: StorePath, overwrite: bool) -> None:
    """Save a result. A store of other input or settings is replaced only with `overwrite`."""
    with open_draft(path, _extract_header(result), overwrite) as draft:
        finish_draft(draft, result)


def write_result(writer: StoreWriter, result: xarray.Dataset) -> None:
    """Replace the store of a writer that already holds the lease with `result`."""
    with writer.transact():
        finish_draft(writer.start_replacement(_extract_header(result), resume=False), result)


@contextlib.contextmanager
def open_draft(path: StorePath, header: dict[str, Any], overwrite: bool) -> Iterator[Draft]:
    """Yield a draft, and commit it on exit unless the `with` block raises."""
    with open_writer(path) as writer:
        check_replaceable(path, header, overwrite)
        with writer.transact():
            if writer.old:
                yield writer.start_replacement(header, resume=False)
            else:
                yield writer.start_in_place(header)


def finish_draft(draft: Draft, result: xarray.Dataset) -> None:
    """Write a result's variables, and their checksum."""
    for name, variable in result.variables.items():
        attributes = {"long_name": variable.attrs.get("long_name", name)}
        coordinates = [
            str(other)
            for other in result.coords
            if other not in result.dims and {*result.variables[other].dims} <= {*variable.dims}
        ]
        if coordinates and name in result.data_vars:
            attributes["coordinates"] = " ".join(coordinates)
        write_array(draft.path, str(name), variable.values, variable.dims, attributes)
    draft.path.set_attributes(draft.header | {"stage": STORED, CHECKSUM: compute_result_checksum(result)})


def _extract_header(result: xarray.Dataset) -> dict[str, Any]:
    return {name: value for name, value in decode_attributes(result.attrs).items() if name != "identity"}
