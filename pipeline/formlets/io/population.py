"""Convert an input to the table that analyses use: one row per shape, along the dimension `shape`."""

import tempfile
from collections import Counter
from contextlib import AbstractContextManager
from pathlib import Path, PurePath
from typing import Any

import numpy as np
import xarray

from formlets.core import kinds
from formlets.core.attributes import encode_attributes, get_dict_attribute
from formlets.core.dataset import (
    as_table,
    estimate_rows_per_block,
    get_row_dimension,
    read_columns,
    read_row_values,
    require_geometry,
    to_dataset,
)
from formlets.core.errors import FormletsError
from formlets.core.labels import as_text
from formlets.core.paths import Location
from formlets.core.shapes import LANDMARKS, Shapes
from formlets.core.summary import warn_of_unmatched
from formlets.engine.chunks import MAX_CHUNK_ROWS, rechunk_rows
from formlets.engine.executor import Executor
from formlets.io.formats.registry import find_format
from formlets.io.formats.role_inference import may_be_landmarks
from formlets.io.reading.input import Input
from formlets.io.reading.staging import stream_input
from formlets.storage.atomic import create_scratch_directory
from formlets.storage.opening import open_dataset
from formlets.storage.path import StorePath
from formlets.storage.store import Store
from formlets.storage.verification import require_intact

_MAX_IN_MEMORY_BYTES = 1 << 26
_MAX_IN_MEMORY_FILES = 10_000
_CUT = "shapes that an image's border cuts"


def read_population(executor: Executor, data: Input, output: Location | None = None) -> xarray.Dataset:
    """Read an input as a table, and warn of unmatched label rows and shapes.

    A large input uses a temporary store next to `output`, where workers can access it. The store is deleted
    when the executor closes.
    """
    table = _read_table(executor, data, None if output is None else StorePath.from_location(output).local)
    warn_of_unmatched(data.unmatched.get("unmatched"))
    return table


def _read_table(executor: Executor, data: Input, local_output: Path | None) -> xarray.Dataset:
    # Stored outlines can be used as landmarks without conversion.
    is_unchanged = data.options.specified in ({}, {"kind": "landmarks"})
    if data.dataset is not None and is_unchanged:
        return as_population(executor, data.dataset)
    if len(data.sources) == 1 and data.sources[0].is_store and is_unchanged:
        store = data.sources[0].open_store().require_shapes()
        executor.check_workers(data.sample_paths())
        require_intact(executor, store, store.list_input_array_groups())
        return as_population(executor, as_table(open_dataset(store)))

    is_small = (
        len(data.sources) < _MAX_IN_MEMORY_FILES
        and sum(source.size for source in data.sources) < _MAX_IN_MEMORY_BYTES
    )
    is_small &= not any(source.is_store or source.is_ome_zarr for source in data.sources)
    if is_small or (local_output is None and (executor.uses_dask_scheduler or not executor.is_local)):
        shapes = Shapes.concat(stream_input(executor, data))
        table = to_dataset(shapes, {"kind": kinds.SHAPES.name, "left_out": dict(shapes.left_out)}, "shape")
        return _apply_scheduler_chunks(executor, table)
    from formlets.io.store_builder import build_store

    scratch: AbstractContextManager[Any] = (
        create_scratch_directory(local_output.parent, local_output.name)
        if local_output
        else tempfile.TemporaryDirectory()
    )
    path = StorePath.from_location(Path(executor.enter_context(scratch)) / "shapes.zarr")
    build_store(executor, data, path, None, overwrite=False)
    return as_population(executor, open_dataset(Store.from_path(path)), keep_left_out=True)


def as_population(
    executor: Executor, table: xarray.Dataset, keep_left_out: bool = False, kind: str = kinds.SHAPES.name
) -> xarray.Dataset:
    """Load a table's columns, and its labels as coordinates. Lazy geometry stays lazy."""
    geometry = require_geometry(table)
    population = to_dataset(read_columns(table), {"kind": kind}, "shape", geometry=False)
    if keep_left_out and "left_out" in table.attrs:
        population.attrs["left_out"] = table.attrs["left_out"]
    # Renaming a dimension keeps a variable lazy.
    if "shape" not in geometry.dims:
        geometry = xarray.Dataset({"geometry": geometry}).rename_dims(outline="shape").variables["geometry"]
    return _apply_scheduler_chunks(executor, population.assign(geometry=geometry))


def _apply_scheduler_chunks(executor: Executor, table: xarray.Dataset) -> xarray.Dataset:
    """Chunk the geometry if the user chose a scheduler, so that even a small table runs on it."""
    if executor.is_local and not executor.uses_dask_scheduler:
        return table
    geometry = table.variables["geometry"]
    [chunked] = rechunk_rows([geometry], min(estimate_rows_per_block(geometry), MAX_CHUNK_ROWS), force=True)
    return table.assign(geometry=chunked)


def drop_cut_shapes(table: xarray.Dataset) -> tuple[xarray.Dataset, Counter[str]]:
    """Return `table` without uncompleted shapes that an image border cuts, and their count."""
    flags = as_text(read_row_values(table, "flags")) if "flags" in table.variables else np.empty(0, object)
    cut_flags = [text for text in set(flags) if {*text.split(",")} & {"cut", "completed"} == {"cut"}]
    if not cut_flags:
        return table, Counter()
    is_cut = np.isin(flags, cut_flags)
    if is_cut.all():
        raise FormletsError("An image's border cuts every shape. To include them, pass `keep_cut=True`.")
    return table.isel({get_row_dimension(table): np.flatnonzero(~is_cut)}), Counter({_CUT: int(is_cut.sum())})


def select_model_population(table: xarray.Dataset, keep_cut: bool) -> xarray.Dataset:
    """Return the rows for a model or an alignment. Excluded rows are counted in `left_out`."""
    selected, left_out = (table, Counter[str]()) if keep_cut else drop_cut_shapes(table)
    if not left_out:
        return table
    left_out = Counter(get_dict_attribute(table, "left_out")) + left_out
    return selected.assign_attrs(encode_attributes({"left_out": dict(left_out)}))


def reject_possible_landmarks(shapes: Shapes) -> None:
    """Raise if point lists without a stated role may be landmarks, which resampling would destroy."""
    entries = (find_format(PurePath(source)) for source in set(shapes.columns["source"]))
    is_bare = LANDMARKS not in shapes.roles and all(entry.has_ambiguous_roles for entry in entries if entry)
    if is_bare and len(shapes) > 1 and may_be_landmarks(shapes) and _has_corresponding_points(shapes):
        raise FormletsError(
            f"Each shape has just {shapes.rings.counts[0]} points, which may be landmarks or the corners of "
            'an outline. Pass `landmarks=True` to keep them, or `kind="outlines"` to resample the outlines.'
        )


def _has_corresponding_points(shapes: Shapes) -> bool:
    """Return whether most point lists correlate with the previous one point by point, as landmarks do."""
    z = np.array(shapes) @ [1, 1j]
    z = z - z.mean(axis=1, keepdims=True)
    z = z / np.linalg.norm(z, axis=1, keepdims=True)
    direct = np.abs((z[1:] * z[:-1].conj()).sum(axis=1))
    mirrored = np.abs((z[1:] * z[:-1]).sum(axis=1))
    return bool(np.median(np.maximum(direct, mirrored)) > 0.9)


def require_same_landmarks(shapes: Shapes) -> None:
    """Raise if the shapes' landmark names differ in content or in order."""
    names = dict(zip(as_text(shapes.label("landmark_names")), shapes.names, strict=True))
    if len(distinct := [text for text in names if text]) > 1:
        first, second = (f"{names[text]!r} has {text[:200]}" for text in distinct[:2])
        raise FormletsError(
            f"The shapes must have the same landmarks in the same order, but {first}; {second}."
        )
