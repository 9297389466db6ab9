"""Group the rows of a long table into shapes by column names and runs of equal values, not by geometry."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formlets.core.errors import AmbiguousFormatError
from formlets.io.tables.columns import NAME_WORDS, OBJECT_WORDS, ColumnMapping, format_column_names
from formlets.io.tables.rows import find_run_starts, get_text_cells

_IMAGE_WORDS = "t|time|timepoint|frame|z|slice|page|channel|image|file|filename|fov|field|well|plate"
_KEY_WORDS = f"({_IMAGE_WORDS}|{'|'.join(NAME_WORDS + OBJECT_WORDS)})(id|name|number|no)?"
"""A column whose name matches must be constant within a shape."""


@dataclass(frozen=True)
class RowGrouping:
    """The indices of the columns that name shapes, distinguish them (`keys`), and label them.

    `is_scattered` means that the rows of a shape are not contiguous.
    """

    names: list[int]
    keys: list[int]
    labels: list[int]
    is_scattered: bool


def infer_row_grouping(columns: ColumnMapping, rows: pa.RecordBatch) -> RowGrouping:
    """Infer the grouping from the first batch of rows. `check_labels` validates later rows against it."""
    names = columns.explicit.get("name") or _find_name_column(columns, rows)
    image_columns = [
        i for i in columns.find_matching(_IMAGE_WORDS) if i not in names and _has_repeats(rows, [i])
    ]
    is_scattered = bool(names) and not _has_long_runs(rows, names) and _has_repeats(rows, names)
    if is_scattered:
        rows = gather_rows(rows, names + image_columns)
    candidates = [i for i in columns.find_matching(_KEY_WORDS) if i not in names]
    keys = names + [
        i for i in candidates if _has_long_runs(rows, [*names, i]) or _is_constant_within_runs(rows, i, names)
    ]
    starts = find_run_starts(rows, keys)
    labels = []
    for index in (i for i in columns.unassigned if i not in names):
        changes = np.setdiff1d(find_run_starts(rows, [index], ignore_case=True), starts)
        varying = len(np.unique(np.searchsorted(starts, changes)))
        # A column that varies within most shapes, in runs too short to be shapes, is per-point data.
        if 2 * varying < len(starts) or _has_long_runs(rows, [*keys, index]):
            labels.append(index)
    numbering = [columns.roles[role] for role in ("ring", "order") if role in columns.roles]
    if names and numbering and _count_values(rows, keys + labels, starts) < len(starts):
        # A name that recurs with new ring or point numbers continues the same shape.
        is_scattered |= _count_values(rows, keys + labels + numbering, starts) == len(starts)
    return RowGrouping(names, keys, labels, is_scattered)


def _find_name_column(columns: ColumnMapping, rows: pa.RecordBatch) -> list[int]:
    nonempty = [i for i in columns.unassigned if pc.not_equal(rows[str(i)], "").true_count]
    starts = {i: find_run_starts(rows, [i]) for i in nonempty}
    in_runs = [i for i in nonempty if 2 * len(starts[i]) <= len(rows)]
    changing = sorted((i for i in in_runs if len(starts[i]) > 1), key=lambda i: -len(starts[i]))
    named = [i for i in columns.name_candidates if i in changing]
    named += [
        i for i in columns.name_candidates if i in in_runs or (i in nonempty and _has_repeats(rows, [i]))
    ]
    if named:
        candidates = named[:1]
        if named[0] not in in_runs:
            # An id that changes in every row identifies either points, or shapes in a table sorted by point.
            id_count = _count_values(rows, candidates)
            candidates += [i for i in changing if _count_values(rows, [named[0], i]) > id_count]
    else:
        candidates = [i for i in changing if _has_long_runs(rows, [i])]
        if candidates:
            # A column whose values never recur in a later run is sufficient to name the shapes.
            first_starts = starts[candidates[0]]
            if _count_values(rows, candidates[:1], first_starts) == len(first_starts):
                candidates = candidates[:1]
    if len(candidates) > 1:
        first, second = map(columns.format_reference, candidates[:2])
        listed = format_column_names([columns.names[i] for i in candidates])
        raise AmbiguousFormatError(
            f"may name its shapes by any of {listed}. Pass "
            f'`columns="name=..."` with one column, such as {first}, or several, such as {second}+{first}.'
        )
    return candidates


def _has_long_runs(rows: pa.RecordBatch, indices: list[int]) -> bool:
    """Return whether at least 80% of the runs of equal values have 3 or more rows, enough for a shape.

    The last run may be truncated by the batch boundary.
    """
    lengths = np.diff(find_run_starts(rows, indices), append=len(rows))
    return bool((lengths[: -1 if len(lengths) > 4 else None] >= 3).mean() >= 0.8)


def _is_constant_within_runs(rows: pa.RecordBatch, index: int, keys: list[int]) -> bool:
    return bool(np.isin(find_run_starts(rows, [index]), find_run_starts(rows, keys)).all())


def _join_cells(rows: pa.RecordBatch, indices: list[int]) -> pa.Array:
    return pc.binary_join_element_wise(*(pc.utf8_trim_whitespace(rows[str(i)]) for i in indices), "\0")


def _count_values(rows: pa.RecordBatch, indices: list[int], row_indices: np.ndarray | None = None) -> int:
    return len(_join_cells(rows if row_indices is None else rows.take(row_indices), indices).unique())


def _has_repeats(rows: pa.RecordBatch, indices: list[int]) -> bool:
    return 3 * _count_values(rows, indices) <= len(rows)


def gather_rows(rows: pa.RecordBatch, keys: list[int]) -> pa.RecordBatch:
    """Group the rows with equal values in the columns `keys`, in order of first appearance."""
    return rows.take(np.argsort(_join_cells(rows, keys).dictionary_encode().indices, kind="stable"))


def check_labels(
    columns: ColumnMapping, grouping: RowGrouping, rows: pa.RecordBatch, starts: np.ndarray
) -> None:
    """Raise `AmbiguousFormatError` if a label changes within a shape: a new shape, a segment or a typo."""
    for index in grouping.labels:
        changes = np.setdiff1d(find_run_starts(rows, [index], ignore_case=True), starts)
        if not len(changes):
            continue
        start = starts[np.searchsorted(starts, changes[:1]) - 1]
        name = "".join(f" {get_text_cells(rows, i, start)[0]!r}" for i in grouping.names[:1])
        keys = "+".join(map(columns.format_reference, [*grouping.names, index]))
        ignored = "+".join(map(columns.format_reference, [*columns.explicit.get("ignore", ()), index]))
        split_hint = f'If a new value starts a new shape, pass `columns="name={keys}"`. '
        raise AmbiguousFormatError(
            f"has a new value of {columns.names[index]!r} within the shape{name}, on line "
            f"{rows['line'][changes[0]]}. {split_hint * _has_long_runs(rows, [*grouping.keys, index])}"
            f'If it is the same shape, correct the cells or pass `columns="ignore={ignored}"`.'
        )
