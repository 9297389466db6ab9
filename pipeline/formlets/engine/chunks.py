"""Apply NumPy functions to the rows of a table, in Dask chunks if the table is large or lazy."""

import functools
import itertools
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import xarray

from formlets.core.calibration import PIXEL_SIZE_LABEL
from formlets.core.dataset import (
    estimate_rows_per_block,
    find_label_variables,
    iter_row_blocks,
    read_columns,
    require_geometry,
    require_variable,
    with_geometry,
)
from formlets.core.shapes import Shapes
from formlets.engine.executor import Executor

MAX_CHUNK_ROWS = 2048
_MAX_SLAB_CHUNKS = 64

ChunkRows = int | tuple[int, ...]
"""The maximum number of rows in a chunk, or the row count of each chunk."""
OutputSpecs = Mapping[str, tuple[Mapping[str, int], Any]]
"""For each output of a function, the sizes of its dimensions after `shape`, and its dtype."""
_RowFunction = Callable[..., Mapping[str, np.ndarray]]


def rechunk_rows(
    variables: Sequence[xarray.Variable], rows: ChunkRows, force: bool = False
) -> list[xarray.Variable]:
    """Chunk `variables` identically by `rows`. Without `force`, skip in-memory ones that fit one chunk."""
    max_rows = rows if isinstance(rows, int) else rows[0]
    if not force and variables[0].sizes["shape"] <= max_rows and not any(v.chunks for v in variables):
        return list(variables)
    table = xarray.Dataset({str(i): variable.to_base_variable() for i, variable in enumerate(variables)})
    chunks = rows
    if isinstance(rows, int) and variables[0].chunks and rows // 8 <= max(variables[0].chunks[0]) <= rows:
        chunks = variables[0].chunks[0]
    # With a token, Dask need not hash the values to name the chunks.
    table = table.chunk(dict.fromkeys(table.dims, -1) | {"shape": chunks}, token=uuid.uuid4().hex)
    return [table.variables[str(index)] for index in range(len(variables))]


def map_rows(
    function: _RowFunction,
    variables: Sequence[xarray.Variable],
    outputs: OutputSpecs,
    rows: ChunkRows = MAX_CHUNK_ROWS,
) -> dict[str, xarray.Variable]:
    """Apply `function` to each chunk of `variables`, whose first dimension is `shape`."""
    output_sizes = {dim: size for sizes, _ in outputs.values() for dim, size in sizes.items()}
    results = xarray.apply_ufunc(
        _call_function,
        *rechunk_rows(variables, rows),
        kwargs={"function": function, "names": tuple(outputs)},
        input_core_dims=[variable.dims[1:] for variable in variables],
        output_core_dims=[tuple(sizes) for sizes, _ in outputs.values()],
        dask="parallelized",
        output_dtypes=[dtype for _, dtype in outputs.values()],
        dask_gufunc_kwargs={"output_sizes": output_sizes},
        keep_attrs=False,
    )
    return dict(zip(outputs, results if len(outputs) > 1 else [results], strict=True))


def _call_function(*arrays: np.ndarray, function: _RowFunction, names: tuple[str, ...]) -> Any:
    results = function(*arrays)
    return tuple(results[name] for name in names) if len(names) > 1 else results[names[0]]


def map_shapes(
    function: _RowFunction,
    table: xarray.Dataset,
    outputs: OutputSpecs,
    others: Sequence[xarray.Variable] = (),
    rows: ChunkRows = MAX_CHUNK_ROWS,
) -> dict[str, xarray.Variable]:
    """Apply `function` to each chunk of `table` as `Shapes`, and to the same rows of `others`.

    The shapes have no labels except `pixel_size`.
    """
    geometry = require_geometry(table)
    labels = [name for label, name in find_label_variables(table).items() if label == PIXEL_SIZE_LABEL]
    columns = (require_variable(table, name, ("shape",)) for name in ("name", "y_down", "message", *labels))
    variables = [geometry, *columns, *others]
    rows = min(rows, estimate_rows_per_block(geometry)) if isinstance(rows, int) else rows
    return map_rows(functools.partial(_call_with_shapes, function, bool(labels)), variables, outputs, rows)


def _call_with_shapes(function: _RowFunction, has_pixel_size: bool, *arrays: np.ndarray) -> Any:
    geometry, name, y_down, message, *others = arrays
    labels = {PIXEL_SIZE_LABEL: others.pop(0)} if has_pixel_size else {}
    table = Shapes.without_rings(len(name), labels, name=name, y_down=y_down, message=message)
    return function(with_geometry(table, geometry), *others)


def compute_in_slabs(
    executor: Executor,
    table: xarray.Dataset,
    function: Callable[[xarray.Dataset], Mapping[str, xarray.Variable]],
    description: str,
    seconds_per_row: float,
) -> Iterator[tuple[Shapes, dict[str, np.ndarray]]]:
    """Yield each slab of `table` as `Shapes` without rings, with the computed variables of `function`.

    A slab is a run of consecutive rows with two chunks per worker, which bounds the memory use.
    """
    count = table.sizes["shape"]
    executor.progress.start_stage(description, "shapes", count)
    for slab in iter_row_blocks(table, min(2 * executor.workers, _MAX_SLAB_CHUNKS) * MAX_CHUNK_ROWS):
        [results] = executor.compute(None, seconds_per_row * count, xarray.Dataset(function(slab)))
        values = {str(name): variable.values for name, variable in results.variables.items()}
        rows = read_columns(slab)
        executor.progress.advance(len(rows))
        yield rows.with_columns(message=values.pop("message", rows.columns["message"])), values


def reduce_rows(
    function: Callable[..., Any],
    combine: Callable[..., Any],
    variables: Sequence[xarray.Variable],
    rows: int,
    fan_in: int = 8,
) -> Any:
    """Apply `function` to each chunk, and `combine` the results in a fixed tree. May return a `Delayed`."""
    variables = rechunk_rows(variables, rows)
    if not variables[0].chunks:
        return function(*(variable.values for variable in variables))
    from dask import delayed

    chunks = [variable.data.to_delayed(optimize_graph=False).ravel() for variable in variables]
    parts = [*map(delayed(function), *chunks, strict=True)]
    while len(parts) > 1:
        parts = [delayed(combine)(*batch) for batch in itertools.batched(parts, fan_in, strict=False)]
    return parts[0]
