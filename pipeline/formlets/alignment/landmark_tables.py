"""Read geomorph-style tables of landmark numbers: sliding semilandmarks and mirror pairs."""

import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from formlets.core.errors import FormatError, convert_to_format_errors, prefix_format_errors
from formlets.core.options import ReadOptions
from formlets.io.tables.columns import normalise_column_name
from formlets.io.tables.text import is_number
from formlets.storage.path import StorePath

_SLIDER_COLUMNS = ("before", "slide", "after")


def read_sliders(table: Any, options: ReadOptions) -> list[list[int]]:
    """Return the rows of a file, a data frame or an array, with landmarks numbered from 1."""
    with _open_rows(table, "sliders", options) as rows:
        numbers = _parse_sliders(rows)
        _require_landmark_numbers(numbers)
        sliders = numbers.astype(int).tolist()
        if invalid_row := next((row for row in sliders if len(set(row)) < 3), None):
            raise FormatError(f"has the row {invalid_row}, which needs three different landmarks.")
        sliding, counts = np.unique(numbers[:, 1], return_counts=True)
        if counts.max() > 1:
            raise FormatError(f"lists landmark {sliding[counts.argmax()]:.0f} as the slider in two rows.")
        return sliders


def read_pairs(table: Any, options: ReadOptions) -> np.ndarray:
    """Return the pairs of mirrored landmarks as zero-based indices of shape (n_pairs, 2)."""
    with _open_rows(table, "pairs", options) as rows:
        # Skip header rows. R writes row names in the first column.
        rows = [*itertools.dropwhile(lambda row: not any(map(is_number, row[-2:])), rows)]
        if not rows or any(len(row) not in (2, 3) or not all(map(is_number, row[-2:])) for row in rows):
            raise FormatError("needs two columns of landmark numbers.")
        numbers = np.array([[float(cell.replace(",", ".")) for cell in row[-2:]] for row in rows])
        _require_landmark_numbers(numbers)
        if len(np.unique(numbers)) < numbers.size:
            raise FormatError("lists a landmark twice.")
        return numbers.astype(int) - 1


@contextlib.contextmanager
def _open_rows(table: Any, option: str, options: ReadOptions) -> Iterator[list[list[str]]]:
    """Yield the non-empty rows. Errors raised in the context are prefixed with the file or option name."""
    is_file = isinstance(table, str | os.PathLike)
    with prefix_format_errors(table if is_file else f"`{option}`"), convert_to_format_errors():
        rows = _read_file_rows(table, options) if is_file else _convert_to_rows(table)
        yield [row for row in rows if row]


def _read_file_rows(location: Any, options: ReadOptions) -> list[list[str]]:
    from formlets.io.reading.label_table import read_rows

    path = StorePath.from_location(location).local
    if path is None or not path.is_file():
        raise FormatError("does not exist.")
    return [[cell.strip() for cell in row if cell.strip()] for row in read_rows(path, options)]


def _convert_to_rows(table: Any) -> list[list[str]]:
    rows = np.atleast_2d(table).astype(str).tolist()
    header = [*map(str, getattr(table, "columns", ()))]
    return [header, *rows] if {*_SLIDER_COLUMNS} <= {*header} else rows


def _parse_sliders(rows: list[list[str]]) -> np.ndarray:
    """Return the columns before, slide and after, located by the header. R's row names have no header."""
    first = next((i for i, row in enumerate(rows) if sum(map(is_number, row[-3:])) >= 2), None)
    if first is None or len(rows[first]) < 3:
        raise FormatError("needs three columns of landmark numbers: before, slide and after.")
    header = [normalise_column_name(cell) for cell in rows[first - 1]] if first else []
    columns = [-3, -2, -1]
    if {*_SLIDER_COLUMNS} <= {*header}:
        columns = [header.index(name) - len(header) for name in _SLIDER_COLUMNS]
    width = len(rows[first])
    for row in rows[first:]:
        has_valid_width = len(row) == width <= max(len(header), 3) + 1
        if not has_valid_width or not all(is_number(row[i]) for i in columns):
            raise FormatError(f"has the row {' '.join(row)[:60]!r}, where three landmark numbers should be.")
    return np.array([[float(row[column].replace(",", ".")) for column in columns] for row in rows[first:]])


def _require_landmark_numbers(numbers: np.ndarray) -> None:
    if not ((numbers >= 1) & (numbers < 1e9) & (numbers % 1 == 0)).all():
        raise FormatError("must number the landmarks 1, 2, 3 and so on, as geomorph does.")
