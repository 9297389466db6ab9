"""A table of labels, joined to shapes on name, on source, or on source and id."""

import posixpath
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from formlets.core.errors import (
    FormatError,
    FormletsError,
    convert_to_format_errors,
    format_list,
    prefix_format_errors,
)
from formlets.core.labels import as_label_column, as_text, as_untyped, is_missing, select_values
from formlets.core.options import ReadOptions
from formlets.core.paths import get_suffix, strip_suffix
from formlets.core.shapes import Shapes, add_flags
from formlets.io.tables.columns import (
    deduplicate_column_names,
    move_named_index_to_columns,
    normalise_column_name,
)
from formlets.io.tables.csv_splitting import make_csv_reader, split_head
from formlets.io.tables.text import open_text, strip_formula_escape

_NAME_COLUMNS = ("name", "id", "specimen")
_SOURCE_COLUMNS = ("file", "filename", "image", "source")
_KEY_COLUMNS = (*_NAME_COLUMNS, "shape", *_SOURCE_COLUMNS)
_ID_COLUMNS = ("id", "labelid", "objectid", "objectnumber")
_MAX_LISTED = 20
_HEADER_SEARCH_ROWS = 10

Key = tuple[str, ...]
"""A row's name or source, or its source and id."""


class LabelTable:
    """A label table, joined to an input block by block.

    A key matches a file by any trailing part of its path, with or without extension. The longest match wins.
    """

    def __init__(self, options: ReadOptions, sources: Iterable[str]) -> None:
        self._display_name = options.labels if isinstance(options.labels, str) else "The table of labels"
        self._is_shared = options.share_labels
        self._file_aliases = {name for source in sources for name in _list_file_aliases(source)}
        with prefix_format_errors(self._display_name), convert_to_format_errors():
            self._build_index(*_read_columns(options))
        self._source_by_key: dict[Key, str] = {}
        self._unlabelled: list[str] = []
        self._unlabelled_count = 0

    def _build_index(self, column_names: list[str], columns: list[np.ndarray]) -> None:
        texts = [[_normalise_unicode(text) for text in as_text(values)] for values in columns]
        rows = list(zip(*texts, strict=True))
        if not rows:
            raise FormatError("has no rows under its header.")
        headers = [*map(normalise_column_name, column_names)]
        key_columns = self._find_source_and_id_columns(headers, texts) or [_find_key_column(headers, rows)]
        self._has_ids = len(key_columns) == 2
        # A table exported by formlets has the columns name, source, id and flags.
        skipped = {"", "name", "flags"} if self._has_ids else {""}
        label_indices = [
            i for i, name in enumerate(column_names) if i not in key_columns and name not in skipped
        ]
        if not label_indices:
            raise FormatError("needs a column of names and at least one of labels.")
        indices_by_label = deduplicate_column_names(column_names, label_indices)
        self._labels = {label: columns[i] for label, i in indices_by_label.items()}
        self._rows: dict[Key, int] = {}
        for row_index, row in enumerate(rows):
            key = (self._normalise_key(row[key_columns[0]]), *(row[i] for i in key_columns[1:]))
            if key[0] and rows[self._rows.setdefault(key, row_index)] != row:
                raise FormatError(f"has two different rows for {_format_key(key)!r}.")

    def _normalise_key(self, text: str) -> str:
        """Normalise the path of an input file as `_list_file_aliases` does. Return other keys unchanged."""
        path = posixpath.normpath(text.replace("\\", "/")).rpartition("../")[2].lstrip("/")
        return path if path in self._file_aliases else text

    def _find_source_and_id_columns(self, headers: list[str], texts: list[list[str]]) -> list[int]:
        """Return the indices of the source and id columns, or an empty list unless both exist.

        A column such as "source" qualifies only if at least one of its values matches an input file.
        """
        ids = [headers.index(name) for name in _ID_COLUMNS if name in headers]
        sources = [
            index
            for index, header in enumerate(headers)
            if header in _SOURCE_COLUMNS
            and any(self._normalise_key(text) in self._file_aliases for text in set(texts[index]))
        ]
        return [sources[0], ids[0]] if sources and ids else []

    def join(self, shapes: Shapes) -> Shapes:
        """Add the labels to a block. A shape with no matching row keeps its labels, and is flagged."""
        aliases = {source: _list_file_aliases(source) for source in set(shapes.columns["source"])}
        names, ids = (map(_normalise_unicode, shapes.columns[column]) for column in ("name", "id"))
        keys = zip(names, shapes.columns["source"], ids, strict=True)
        rows = np.array([self._find_row(name, path, id_, aliases[path]) for name, path, id_ in keys], int)
        has_row = rows >= 0
        self._unlabelled = (self._unlabelled + shapes.columns["name"][~has_row].tolist())[:_MAX_LISTED]
        self._unlabelled_count += int((~has_row).sum())
        labels = {
            label: select_values(has_row, values[rows], shapes.label(label))
            for label, values in self._labels.items()
        }
        # A shape with an existing value for one of these labels counts as labelled.
        is_labelled = has_row | ~np.all([is_missing(values) for values in labels.values()], axis=0)
        flags = [
            ",".join(flag for flag in old_flags.split(",") if flag != "unlabelled")
            if has_label
            else add_flags(old_flags, "unlabelled")
            for old_flags, has_label in zip(shapes.columns["flags"], is_labelled, strict=True)
        ]
        return shapes.with_columns(flags=flags).with_labels(labels)

    def _find_row(self, name: str, source: str, identifier: str, file_names: list[str]) -> int:
        if self._has_ids:
            keys: list[Key] = [(file_name, identifier) for file_name in file_names]
        else:
            # If 2.png exists, the key "2" refers to that file and not to object 2 of other files.
            short_names = (name.rpartition("/")[2], identifier)
            object_names = [text for text in short_names if text not in self._file_aliases]
            keys = [(text,) for text in (name, *object_names, *file_names)]
        key = next((key for key in keys if key in self._rows), None)
        if key is None:
            return -1
        first_source = self._source_by_key.setdefault(key, source)
        is_other_directory = first_source != source and Path(first_source).parent != Path(source).parent
        if is_other_directory and not self._is_shared:
            raise FormletsError(
                f"{self._display_name} has a row for {_format_key(key)!r}, which matches files in different "
                f"directories: {first_source} and {source}. Give more of each file's path in the table, or "
                "pass `share_labels=True` if the row is meant for both."
            )
        return self._rows[key]

    def finish(self) -> dict[str, Any]:
        """Return a summary of the unmatched table rows and shapes. Call after the last block."""
        rows = [_format_key(key) for key in self._rows if key not in self._source_by_key]
        if not self._source_by_key:
            raise FormletsError(
                f"{self._display_name} matches no shape. It has {format_list(rows)}; "
                f"the shapes are {format_list(self._unlabelled, self._unlabelled_count)}."
            )
        return {
            "rows": len(rows),
            "first_rows": rows[:_MAX_LISTED],
            "shapes": self._unlabelled_count,
            "first_shapes": self._unlabelled,
        }


def _format_key(key: Key) -> str:
    return " id ".join(key)


def _normalise_unicode(text: str) -> str:
    """Normalise to NFC: macOS stores "ü" in file names as two code points, and typed text has one."""
    return unicodedata.normalize("NFC", text)


def _list_file_aliases(source: str) -> list[str]:
    """Return each trailing part of a path, with and without its extension, longest first."""
    parts = _normalise_unicode(source).replace("\\", "/").lstrip("/").split("/")
    ends = ["/".join(parts[start:]) for start in range(len(parts))] if source else []
    return [name for end in ends for name in (end, strip_suffix(end))]


def _find_key_column(headers: list[str], rows: list[tuple[str, ...]]) -> int:
    """Return the index of the column that identifies the shapes.

    A column such as "shape" or "source" is treated as a label if it has duplicate values.
    """
    candidates = [*(headers.index(name) for name in _KEY_COLUMNS if name in headers), 0]
    if headers[candidates[0]] in _NAME_COLUMNS:
        return candidates[0]
    for index in candidates:
        values = [row[index] for row in set(rows) if row[index]]
        if 0 < len(set(values)) == len(values):
            return index
    return candidates[0]


def _read_columns(options: ReadOptions) -> tuple[list[str], list[np.ndarray]]:
    """Return the column names and the columns. Columns read from text are untyped."""
    if not isinstance(options.labels, str):
        return _extract_frame_columns(options.labels)
    path = Path(options.labels).expanduser()
    if not path.is_file():
        raise FormatError("does not exist.")
    if get_suffix(path) == ".parquet":
        import pandas

        return _extract_frame_columns(pandas.read_parquet(path))
    rows = read_rows(path, options)
    rows = [[_normalise_unicode(strip_formula_escape(cell.strip())) for cell in row] for row in rows]
    column_names, *rows = rows[_find_header(rows) :]
    rows = [row + [""] * (len(column_names) - len(row)) for row in rows if any(row)]
    return column_names, [as_untyped([row[index] for row in rows]) for index in range(len(column_names))]


def _extract_frame_columns(frame: Any) -> tuple[list[str], list[np.ndarray]]:
    """Return a data frame's column names and columns.

    The index is included as a column if it is named or contains strings.
    """
    if frame.index.names != [None]:
        frame = move_named_index_to_columns(frame)
    elif frame.index.inferred_type == "string" and "name" not in frame.columns:
        frame = frame.reset_index(names="name")
    return [*map(str, frame.columns)], [as_label_column(values.tolist()) for _, values in frame.items()]


def _find_header(rows: list[list[str]]) -> int:
    """Return the index of the first row with two filled cells, or of a wider row below with a key column."""
    cell_counts = [sum(map(bool, row)) for row in rows]
    for first, row in enumerate(rows):
        # R and pandas leave the header of the row-name column empty.
        if cell_counts[first] >= 2 or (len(row) > 1 and row[1] and _is_header_of_row_names(rows, first)):
            break
    else:
        raise FormatError("needs a column of names and at least one of labels.")
    for i in range(first, min(first + _HEADER_SEARCH_ROWS, len(rows))):
        if (i == first or cell_counts[i] > cell_counts[first]) and _has_key_column(rows[i]):
            return i
    return first


def _has_key_column(row: list[str]) -> bool:
    return any(normalise_column_name(cell) in _KEY_COLUMNS for cell in row)


def _is_header_of_row_names(rows: list[list[str]], index: int) -> bool:
    """Return whether the next non-empty row has a first cell and contains no key column name."""
    next_row = next((row for row in rows[index + 1 :] if any(row)), [""])
    return bool(next_row[0]) and not _has_key_column(next_row)


def read_rows(path: Path, options: ReadOptions) -> list[list[str]]:
    """Return the cells of a small text table, or of a workbook's first sheet."""
    if get_suffix(path) == ".xlsx":
        from formlets.io.formats.xlsx import read_first_sheet

        return read_first_sheet(path)
    with open_text(path, options) as text:
        lines = text.readlines()
    # Space is the delimiter of last resort, since names may contain spaces.
    counts = {sep: sum(len(row) > 1 for row in make_csv_reader(lines[:100], sep)) for sep in "\t;,|"}
    separator = max(counts, key=counts.__getitem__) if any(counts.values()) else " "
    return split_head(lines, separator)[0]
