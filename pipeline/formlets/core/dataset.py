"""Conversion between `Shapes` and xarray datasets.

All per-shape data are variables along the row dimension, so they stay consistent when rows are selected,
sorted or concatenated. Reading uses only those variables, and rejects a dataset whose rows were restructured.
"""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import xarray

from formlets.core import kinds, schema
from formlets.core.attributes import get_dict_attribute
from formlets.core.dataset_builder import build_dataset
from formlets.core.errors import FormletsError, OptionError, format_list
from formlets.core.labels import as_label_column, as_text
from formlets.core.packing import decode_geometry, encode_geometry
from formlets.core.shapes import BLOCK_POINTS, Shape, Shapes

MASKED_ROW_MESSAGE = "was masked out of its table. To drop such rows, pass drop=True to where."
_MAX_BLOCK_ROWS = 1 << 13
_CHARACTERS_PER_POINT = 16 * 4 / 3


def to_dataset(
    shapes: Shapes, attributes: Mapping[str, Any], dimension: str = "outline", geometry: bool = True
) -> xarray.Dataset:
    """Return `shapes` as a dataset along `dimension`, with or without the variable `geometry`."""
    return build_dataset(shapes.columns, shapes.labels, shapes if geometry else None, attributes, dimension)


def get_row_dimension(dataset: xarray.Dataset | xarray.DataArray) -> str:
    """Return the dimension that has one row for each shape."""
    return "shape" if "shape" in dataset.dims else "outline"


def as_table(dataset: xarray.Dataset, dimension: str = "outline") -> xarray.Dataset:
    """Validate and return a dataset with one row per shape. A scalar row is expanded along `dimension`."""
    if "name" not in dataset.variables:
        raise FormletsError("The dataset has no variable 'name', so it is not a table of shapes.")
    if dataset["name"].dims not in ((), ("outline",), ("shape",)):
        raise FormletsError(
            f"The dataset's 'name' has the dimensions {format_list([*map(str, dataset['name'].dims)])}. "
            "A table of shapes has one row for each, along 'outline' or 'shape'."
        )
    if get_row_dimension(dataset) not in dataset.dims:
        dataset = dataset.expand_dims(dimension)
    if not dataset.sizes[get_row_dimension(dataset)]:
        raise FormletsError("The dataset has no shapes.")
    return dataset


def require_variable(dataset: xarray.Dataset, name: str, dims: tuple[str, ...]) -> xarray.Variable:
    """Return the variable `name` transposed to `dims`. Raise if it is missing or has other dimensions."""
    if name not in dataset.variables:
        raise FormletsError(f"The dataset lacks the variable {name!r}. Keep it when you select variables.")
    variable = dataset.variables[name]
    if not variable.dims and len(dims) == 1:
        # When concatenating, xarray keeps a coordinate scalar if it is equal in all rows.
        return variable.set_dims({dims[0]: dataset.sizes[dims[0]]})
    if set(variable.dims) != set(dims):
        raise FormletsError(
            f"The dataset's {name!r} has the dimensions {variable.dims}, and must have {dims}. "
            f"Select, mask and join along {dims[0]!r} alone."
        )
    return variable if variable.dims == dims else variable.transpose(*dims)


def read_row_values(dataset: xarray.Dataset, name: str) -> np.ndarray:
    """Load a variable that has one value for each shape."""
    return require_variable(dataset, name, (get_row_dimension(dataset),)).values


def find_label_variables(dataset: xarray.Dataset) -> dict[str, str]:
    """Return a mapping from label names to variable names.

    Every non-reserved variable with one value per shape is a label.
    """
    dimension = get_row_dimension(dataset)
    attributes = {"kind": dataset.attrs.get("kind"), "vary": get_dict_attribute(dataset, "vary")}
    reserved = schema.get_reserved_names(attributes, dimension)
    candidates = [
        str(name)
        for name, variable in dataset.variables.items()
        if name not in reserved and variable.dims in ((), (dimension,))
    ]
    labels = get_dict_attribute(dataset, "labels")
    declared = {label: name for label, name in labels.items() if name in candidates}
    return declared | {name: name for name in candidates if name not in declared.values()}


def read_label_values(dataset: xarray.Dataset, label: str) -> np.ndarray:
    """Load the values of `label`. If there is no exact match, its name is matched case-insensitively."""
    labels = find_label_variables(dataset)
    similar = [known for known in labels if known.casefold() == label.casefold()]
    if label in labels or len(similar) == 1:
        return as_label_column(read_row_values(dataset, labels[label if label in labels else similar[0]]))
    if label in (*labels.values(), *schema.IDENTIFIERS):
        return as_label_column(read_row_values(dataset, label))
    known = f"Its labels are {format_list(list(labels), max_count=20)}"
    advice = known if labels else "It has none: add some with `formlets label`"
    raise OptionError(f"The {dataset.attrs.get('kind', 'dataset')} has no label {label!r}. {advice}.")


def read_columns(dataset: xarray.Dataset) -> Shapes:
    """Load the columns and labels of a table, without its rings. Missing columns get their fill value."""
    is_coded = "status" in dataset.variables or schema.INPUT_MESSAGE in dataset.variables
    columns = {}
    for column, name in schema.get_column_variables((kinds.RUN if is_coded else kinds.SHAPES).name).items():
        if name in dataset.variables:
            values = read_row_values(dataset, name)
            columns[column] = values == 1 if column == "y_down" else as_text(values)
    if "source" in columns:
        # Interning lets all shapes from one file share one path string.
        columns["source"] = as_text(map(sys.intern, columns["source"]))
    labels = {
        label: as_label_column(read_row_values(dataset, name))
        for label, name in find_label_variables(dataset).items()
    }
    return Shapes.without_rings(dataset.sizes[get_row_dimension(dataset)], labels, **columns)


def require_geometry(dataset: xarray.Dataset) -> xarray.Variable:
    """Return the variable `geometry`. Raise if it, or the `y_down` needed to interpret it, is missing."""
    if "geometry" not in dataset.variables:
        raise FormletsError(
            "The dataset lacks the variable 'geometry', which holds the shapes' outlines. "
            "Pass the shapes or their run, with all its variables."
        )
    require_variable(dataset, "y_down", (get_row_dimension(dataset),))
    return require_variable(dataset, "geometry", (get_row_dimension(dataset),))


def with_geometry(table: Shapes, geometry: np.ndarray) -> Shapes:
    """Return `table` with the rings decoded from `geometry`. Rows that xarray masked are marked failed."""
    texts = geometry.tolist()
    is_masked = np.array([not isinstance(text, str) for text in texts], bool)
    if is_masked.any():
        [empty] = encode_geometry(Shapes.of([Shape("", [])]))
        texts = [text if isinstance(text, str) else empty for text in texts]
        table = table.with_columns(message=np.where(is_masked, MASKED_ROW_MESSAGE, table.columns["message"]))
    try:
        return replace(table, **vars(decode_geometry(texts)))
    except (ValueError, IndexError) as error:
        rows = format_list(table.names, max_count=2)
        raise FormletsError(f"The 'geometry' of the rows {rows} is damaged or was edited: {error}.") from None


def from_dataset(dataset: xarray.Dataset) -> Shapes:
    """Load all rows of a table with their input rings."""
    return with_geometry(read_columns(dataset), require_geometry(dataset).values)


def estimate_rows_per_block(geometry: xarray.Variable) -> int:
    """Estimate from a sample how many rows hold about `BLOCK_POINTS` points."""
    if stored_chunks := geometry.encoding.get("preferred_chunks"):
        # A stored block is decoded as a whole, so sampling all of its rows is cheap.
        block = next(iter(stored_chunks.values()))
        mean_points = _estimate_mean_point_count(geometry[:block])
        rows = block * int(np.clip(2 * BLOCK_POINTS / mean_points / block, 1, 8))
    elif geometry.chunks:
        rows = max(geometry.chunks[0])
    else:
        rows = int(BLOCK_POINTS / _estimate_mean_point_count(geometry[:: len(geometry) // 256 + 1]))
    return min(max(rows, 1), _MAX_BLOCK_ROWS)


def _estimate_mean_point_count(geometry: xarray.Variable) -> float:
    characters = np.mean([len(str(text)) for text in geometry.values.tolist()])
    return max(float(characters) / _CHARACTERS_PER_POINT, 1)


def iter_row_blocks(dataset: xarray.Dataset, rows: int = _MAX_BLOCK_ROWS) -> Iterator[xarray.Dataset]:
    """Yield consecutive blocks of at most `rows` rows."""
    dimension = get_row_dimension(dataset)
    for start in range(0, dataset.sizes[dimension], rows):
        yield dataset.isel({dimension: slice(start, start + rows)})


def iter_shape_blocks(dataset: xarray.Dataset) -> Iterator[Shapes]:
    """Load a dataset's shapes lazily, in blocks of about `BLOCK_POINTS` points."""
    return map(from_dataset, iter_row_blocks(dataset, estimate_rows_per_block(require_geometry(dataset))))
