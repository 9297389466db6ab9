"""Convert shapes and results to Arrow tables for the writers."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa

from formlets.core.shapes import OUTLINE
from formlets.core.spool import Spool

Escape = Callable[[str], str]
"""A function that escapes user-supplied text for the output format."""

RESULT_COUNT = b"results"
"""Schema metadata key for the number of trailing columns that are results."""
_POINT_COLUMNS = ("name", "ring", "hole", "x", "y", "role", "y_down", "xy_unit")


def assign_label_column_names(labels: Iterable[str], reserved_names: Iterable[str]) -> dict[str, str]:
    """Map each label to a unique column name that is not in `reserved_names`, ignoring case."""
    column_names = {}
    used_names = {column_name.casefold() for column_name in reserved_names}
    for label in labels:
        column_name = label
        while column_name.casefold() in used_names:
            column_name = f"label_{column_name}"
        column_names[label] = column_name
        used_names.add(column_name.casefold())
    return column_names


def to_arrow_column(values: np.ndarray, escape: Escape) -> pa.Array:
    """Convert `values` to an Arrow array. NaN and masked values become empty cells."""
    if values.dtype == object:
        return pa.array([escape(value) for value in np.ma.filled(values, "")], pa.string())
    return pa.array(values, from_pandas=True)


def build_result_table(
    columns: Mapping[str, np.ndarray],
    labels: Mapping[str, np.ndarray],
    results: Mapping[str, np.ndarray],
    escape: Escape,
) -> pa.Table:
    """Return a table of the identifying `columns`, followed by `labels` and `results`."""
    names = assign_label_column_names(labels, [*columns, *results])
    table = {**columns, **{name: labels[label] for label, name in names.items()}, **results}
    arrays = {name: to_arrow_column(values, escape) for name, values in table.items()}
    return pa.table(arrays, metadata={RESULT_COUNT: str(len(results))})


def iter_long_tables(spool: Spool, escape: Escape = str) -> Iterator[pa.Table]:
    """Yield a long table for each block: name, ring, hole, x, y and the labels.

    The columns `role`, `y_down` and `xy_unit` are added only if the shapes need them to round-trip.
    """
    column_names = assign_label_column_names(spool.label_types.dtypes, _POINT_COLUMNS)
    for shapes in spool:
        ring_of_point = np.repeat(np.arange(len(shapes.rings)), shapes.rings.counts)
        shape_of_point = np.repeat(np.arange(len(shapes)), shapes.point_counts)
        table = {
            "name": to_arrow_column(shapes.columns["name"], escape).take(shape_of_point),
            "ring": shapes.ring_indices.astype(np.int32)[ring_of_point],
            "hole": shapes.holes.astype(np.int8)[ring_of_point],
            "x": shapes.rings.xy[:, 0],
            "y": shapes.rings.xy[:, 1],
        }
        if spool.roles != {OUTLINE}:
            table["role"] = to_arrow_column(shapes.roles, escape).take(ring_of_point)
        if any(spool.units):
            table["xy_unit"] = to_arrow_column(shapes.columns["unit"], escape).take(shape_of_point)
        if any(spool.y_down):
            table["y_down"] = shapes.columns["y_down"].astype(np.int8)[shape_of_point]
        for label, column_name in column_names.items():
            table[column_name] = to_arrow_column(shapes.labels[label], escape).take(shape_of_point)
        yield pa.table(table)
