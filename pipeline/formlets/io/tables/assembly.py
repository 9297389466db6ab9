"""Convert batches of table rows to shapes, from long (row per point) or wide (row per shape) tables."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import OUTLINE, ROLES, Shapes, make_column
from formlets.io.reading.cleaning import MAX_POINTS, MAX_RINGS
from formlets.io.tables.columns import ColumnMapping, deduplicate_column_names
from formlets.io.tables.row_grouping import RowGrouping, check_labels, gather_rows, infer_row_grouping
from formlets.io.tables.rows import (
    Batch,
    build_error_messages,
    drop_summary_rows,
    find_run_starts,
    get_points,
    get_text_cells,
    parse_rows,
    to_numbers,
)
from formlets.kernels.geometry.curve_heuristics import are_separate_outlines
from formlets.kernels.geometry.repair import infer_holes
from formlets.kernels.geometry.rings import Rings, strip_nan_padding

_TRUE = ("1", "true", "t", "yes", "y", "1.0", "wahr", "vrai")
_BOOLEAN = (*_TRUE, "0", "false", "f", "no", "n", "0.0", "falsch", "faux", "")


def read_table(columns: ColumnMapping, batches: Iterable[Batch], options: ReadOptions) -> Iterator[Shapes]:
    """Yield the shapes of a table."""
    left_out = Counter[str]()
    parts = drop_summary_rows(parse_rows(columns, batches, options), left_out)
    if (first := next(parts, None)) is None:
        return
    if len(columns.x) > 1:
        yield from _read_wide(columns, first, parts)
    else:
        _drop_invalid_roles(columns, first)
        grouping = infer_row_grouping(columns, first)
        z_columns = {*columns.find_matching("z")} - {*grouping.keys, *grouping.labels}
        left_out["column of z coordinates"] = len(z_columns)
        yield from _read_long(columns, grouping, first, parts, options)
    if +left_out:
        yield Shapes.of([], left_out)


def _build_shape_columns(
    columns: ColumnMapping, names: list[int], labels: list[int], rows: pa.RecordBatch, starts: np.ndarray
) -> dict:
    """Return keyword arguments for `Shapes.build`. The columns of a composite name also become labels."""
    indices = sorted(labels + names * (len(names) > 1))
    indices = [i for i in indices if columns.names[i] or any(get_text_cells(rows, i, starts))]
    index_by_label = deduplicate_column_names(columns.names, indices)
    parts = [get_text_cells(rows, index, starts) for index in names] or [make_column("", len(starts))]
    unit_index = columns.roles.get("unit")
    return {
        "name": make_column(["/".join(words) for words in zip(*parts, strict=True)], len(starts)),
        "labels": {label: get_text_cells(rows, i, starts) for label, i in index_by_label.items()},
        "unit": columns.unit if unit_index is None else get_text_cells(rows, unit_index, starts),
        "message": build_error_messages(rows, starts),
    }


def _read_wide(
    columns: ColumnMapping, first: pa.RecordBatch, parts: Iterator[pa.RecordBatch]
) -> Iterator[Shapes]:
    cells = {i: first[str(i)] for i in columns.unassigned}
    distinct = [i for i in cells if len(cells[i].unique()) == len(first) and cells[i][0].as_py()]
    # Exclude columns of decimal measurements, whose values are also unique.
    fallbacks = [i for i in distinct if not pc.match_substring_regex(cells[i], r"^-?\d*[.,]\d+$").true_count]
    candidates = [i for i in columns.name_candidates if i in distinct] + columns.name_candidates + fallbacks
    names = columns.explicit.get("name") or candidates[:1]
    labels = [i for i in columns.unassigned if i not in names]
    row_offset = 0
    for rows in itertools.chain([first], parts):
        row_indices = np.arange(len(rows))
        shape_columns = _build_shape_columns(columns, names, labels, rows, row_indices)
        default_names = (row_offset + row_indices).astype(str)
        shape_columns["name"] = np.where(shape_columns["name"] == "", default_names, shape_columns["name"])
        yield Shapes.build(strip_nan_padding(get_points(rows)), **shape_columns)
        row_offset += len(rows)


def _drop_invalid_roles(columns: ColumnMapping, rows: pa.RecordBatch) -> None:
    """Treat a role column as a label if its values do not fit the role, such as a bird's "ring" id."""
    for role, index in list(columns.roles.items()):
        values = {cell.strip().lower() for cell in rows[str(index)][:100_000].unique().to_pylist()}
        is_valid = {
            "hole": values <= {*_BOOLEAN},
            "y_down": values <= {*_BOOLEAN},
            "role": values <= {*ROLES.values()},
            "ring": bool(values & {"0", "1", "0.0", "1.0"}),
            "order": role == "order" and _is_point_number(columns, rows, index),
        }
        if role not in columns.explicit and not is_valid.get(role, True):
            del columns.roles[role]


def _is_point_number(columns: ColumnMapping, rows: pa.RecordBatch, index: int) -> bool:
    indices = [index, *columns.name_candidates[:1]]
    # In a table sorted by point, the name changes in most rows instead of the point number.
    return any(2 * len(find_run_starts(rows, [i])) > len(rows) for i in indices)


def _read_long(
    columns: ColumnMapping,
    grouping: RowGrouping,
    rows: pa.RecordBatch,
    parts: Iterator[pa.RecordBatch],
    options: ReadOptions,
) -> Iterator[Shapes]:
    if grouping.is_scattered:
        rows = gather_rows(pa.concat_batches([rows, *parts]), grouping.keys)
    for next_rows in parts:
        starts = find_run_starts(rows, grouping.keys)
        if starts[-1]:
            yield _assemble_shapes(columns, grouping, rows[: starts[-1]], starts[:-1])
        elif len(rows) > MAX_POINTS:
            line = rows["line"][0]
            raise FormatError(f"has a shape of over {MAX_POINTS:,} points from line {line}, the limit.")
        rows = pa.concat_batches([rows[starts[-1] :], next_rows])
    starts = find_run_starts(rows, grouping.keys)
    if not grouping.names and len(starts) == 1 and "ring" not in columns.roles:
        rows, starts = _split_at_empty_rows(rows, "order" in columns.roles, options)
    shapes = _assemble_shapes(columns, grouping, rows, starts)
    is_named = grouping.names or len(shapes) == 1
    yield shapes if is_named else shapes.with_columns(name=[*map(str, range(len(shapes)))])


def _split_at_empty_rows(
    rows: pa.RecordBatch, is_numbered: bool, options: ReadOptions
) -> tuple[pa.RecordBatch, np.ndarray]:
    """Return the rows and the start index of each outline, for a table without a name column.

    Empty lines and NaN rows are separators if they delimit complete outlines; otherwise NaN is missing data.
    """
    is_nan = np.isnan(get_points(rows)).all(axis=(1, 2)) & np.asarray(rows["fault"].is_null())
    may_split = is_nan.any() and not (is_nan.all() or is_numbered or options.kind == "landmarks")
    for candidate_rows in [rows.filter(~is_nan), rows] if may_split else [rows]:
        starts = np.append(0, np.flatnonzero(np.diff(candidate_rows["line"]) > 1) + 1)
        may_be_occluded = len(starts) == 1 and options.keeps_gaps
        if not may_be_occluded and are_separate_outlines(get_points(candidate_rows)[:, 0], starts):
            return candidate_rows, starts
    return rows, np.zeros(1, int)


def _assemble_shapes(
    columns: ColumnMapping, grouping: RowGrouping, rows: pa.RecordBatch, starts: np.ndarray
) -> Shapes:
    check_labels(columns, grouping, rows, starts)
    shape_columns = _build_shape_columns(columns, grouping.names, grouping.labels, rows, starts)
    roles = columns.roles
    if "order" in roles:
        rows = _sort_points(rows, starts, roles)
    ring_keys = [roles[role] for role in ("ring", "hole", "role") if role in roles]
    ring_starts = np.union1d(starts, find_run_starts(rows, ring_keys))
    ring_bounds = np.append(np.searchsorted(ring_starts, starts), len(ring_starts))
    rings = Rings.from_counts(get_points(rows)[:, 0], np.diff(ring_starts, append=len(rows)))

    def get_lowercase_cells(role: str, row_indices: np.ndarray) -> np.ndarray:
        return np.char.lower(get_text_cells(rows, roles[role], row_indices).astype(str))

    if "hole" in roles:
        holes = np.isin(get_lowercase_cells("hole", ring_starts), _TRUE)
    else:
        holes = np.zeros(len(rings), bool)
        for start, stop in itertools.pairwise(ring_bounds.tolist()):
            if 1 < stop - start <= MAX_RINGS:
                holes[start:stop] = infer_holes(list(rings.slice_rings(start, stop)))
    return Shapes.build(
        rings,
        np.diff(ring_bounds),
        holes=holes,
        roles=get_lowercase_cells("role", ring_starts) if "role" in roles else OUTLINE,
        y_down="y_down" in roles and np.isin(get_lowercase_cells("y_down", starts), _TRUE),
        **shape_columns,
    )


def _sort_points(rows: pa.RecordBatch, starts: np.ndarray, roles: dict[str, int]) -> pa.RecordBatch:
    """Sort each ring by its `order` column, except in shapes with non-numeric or duplicate values."""
    shape = np.repeat(np.arange(len(starts)), np.diff(starts, append=len(rows)))
    keys = [to_numbers(rows[str(roles[role])], ".")[0] for role in ("order", "ring") if role in roles]
    order = np.lexsort((*keys, shape))
    repeats = np.all([np.diff(key[order]) == 0 for key in (*keys, shape)], axis=0)
    is_unsorted = np.isin(shape, np.append(shape[1:][repeats], shape[np.isnan(keys).any(axis=0)]))
    return rows.take(np.where(is_unsorted, np.arange(len(rows)), order))
