"""Read and write CSV and other delimited text, and detect the formats that share its suffixes.

The CSV file of a napari shapes layer has one row per vertex, with y and x as the last two axes.
"""

import contextlib
import csv
import gzip
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions
from formlets.core.paths import get_suffix
from formlets.core.shapes import CURVE, Shape, Shapes
from formlets.core.spool import Spool
from formlets.io.formats import landmark_files, yolo
from formlets.io.formats.annotation_selection import select_shapes
from formlets.io.formats.export_signature import ExportSettings, Signature, format_signed_header
from formlets.io.tables import csv_splitting, header
from formlets.io.tables.arrow_tables import build_result_table, iter_long_tables
from formlets.io.tables.assembly import read_table
from formlets.io.tables.columns import ColumnMapping, normalise_column_name, parse_column_names
from formlets.io.tables.text import escape_formula, is_number, open_text, read_line
from formlets.kernels.geometry.rings import make_ellipse

_NAPARI_COLUMNS = ["index", "shapetype", "vertexindex", "axis0", "axis1"]
escape_text = escape_formula


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    with open_text(path, options) as text:
        head: list[str] = []
        while len(head) < header.HEAD_ROWS and sum(map(len, head)) < 1 << 22 and (line := read_line(text)):
            head.append(line)
        _reject_unsupported_text(head)
        if landmark_files.is_stereomorph(head):
            yield Shapes.of([landmark_files.read_stereomorph(path, options)]).with_stated_roles()
            return
        if yolo.is_yolo(path, head, options):
            yield yolo.read_shapes(path, options).with_stated_roles()
            return
        separators = [mark for mark in csv_splitting.SEPARATORS if any(mark in line for line in head)]
        separator = max(separators, key=lambda mark: _score_separator(head, mark, options), default=",")
        rows, lines_before = csv_splitting.split_head(head, separator)
        napari_columns = _find_napari_columns(rows)
        columns = napari_columns or header.find_columns(rows, options)
        numeric = {*columns.x, *columns.y} if options.decimal != "comma" else set()
        types = [pa.float64() if i in numeric else pa.string() for i in range(len(columns.names))]
        skip = lines_before[columns.skip_rows]
        batches = csv_splitting.split_body("".join(head[skip:]), text, skip + 1, separator, types)
        blocks = read_table(columns, batches, options)
        if napari_columns:
            table = Shapes.concat(blocks)
            yield select_shapes(map(_apply_napari_type, table), options, table.left_out).with_stated_roles()
        else:
            yield from blocks


def _find_napari_columns(rows: list[list[str]]) -> ColumnMapping | None:
    """Return the column mapping if a row is napari's header. Leading axes, such as time, become labels."""
    for skip, row in enumerate(rows, 1):
        if [*map(normalise_column_name, row[: len(_NAPARI_COLUMNS)])] == _NAPARI_COLUMNS:
            names = parse_column_names(row)
            names[1] = "shape_type"
            last = max(i for i, name in enumerate(names) if normalise_column_name(name).startswith("axis"))
            return ColumnMapping(names, [last], [last - 1], {"name": [0], "order": [2]}, skip)
    return None


def _apply_napari_type(shape: Shape) -> Shape:
    """Convert a vertex list to an outline or a curve according to its `shape_type`."""
    shape_type = shape.labels["shape_type"].lower()
    shape = replace(shape, y_down=True)
    if shape_type in ("line", "path", "polyline"):
        return replace(shape, roles=[CURVE])
    corners = shape.rings[0]
    if shape_type != "ellipse" or shape.message:
        return shape
    if len(corners) != 4:
        return replace(shape, message=f"is an ellipse whose box has {len(corners)} corners; expected 4.")
    half_sides = np.diff(corners[:3], axis=0) / 2
    return replace(shape, rings=[corners.mean(axis=0) + make_ellipse(np.zeros(2), 1) @ half_sides])


def _reject_unsupported_text(head: Sequence[str]) -> None:
    if any("\0" in line for line in head):
        raise FormatError('is not UTF-8 text. If it is UTF-16, pass `encoding="utf-16-le"`.')
    if any(line.upper().startswith("#HARMO") for line in head):
        raise FormatError(
            "holds SHAPE's Fourier coefficients, which are not points. Read the images instead."
        )


def _score_separator(head: Sequence[str], separator: str, options: ReadOptions) -> tuple:
    """Return a sort key that is largest for the most likely separator.

    A recognised header ranks first, then the number of rows with points and the fraction of numeric cells.
    """
    rows = []
    with contextlib.suppress(csv.Error):
        rows = [row[:200] for row in csv_splitting.make_csv_reader(head, separator)]
    number_counts = [sum(map(is_number, row)) for row in rows]
    try:
        text_rows = (row for row, count in zip(rows, number_counts, strict=True) if count < 2)
        has_header = any(header.is_header(row, options) for row in text_rows)
    except FormatError:
        # The header error is raised again later if this separator is selected.
        has_header = True
    cell_count = sum(bool(cell) for row in rows for cell in row)
    point_row_count = sum(count >= 2 for count in number_counts)
    numeric_fraction = sum(number_counts) / max(cell_count, 1)
    return has_header, point_row_count, has_header and separator != " ", numeric_fraction


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    write_tables(iter_long_tables(spool, escape_text), path, export.signature)


def write_tables(tables: Iterable[pa.Table], path: Path, signature: Signature) -> None:
    """Write tables with the same columns as one file. Numbers round-trip exactly."""
    suffix = get_suffix(path)
    separator = "\t" if suffix.startswith(".tsv") else ","
    with gzip.open(path, "wb", compresslevel=3) if suffix.endswith(".gz") else path.open("wb") as file:
        _write_rows(tables, file, separator, signature)


def serialize_csv(columns: Mapping[str, np.ndarray]) -> bytes:
    """Return a table of results as the contents of a CSV file."""
    table = build_result_table({}, {}, columns, escape_formula)
    _write_rows([table], file := io.BytesIO(), ",", Signature.DERIVED)
    return file.getvalue()


def _write_rows(tables: Iterable[pa.Table], file: Any, separator: str, signature: Signature) -> None:
    for number, table in enumerate(tables):
        if not number:
            names = [*map(escape_formula, table.column_names)]
            file.write(format_signed_header(names, separator, signature).encode())
        try:
            file.write(_format_rows(table, separator, "none"))
        except pa.ArrowInvalid:
            file.write(_format_rows(table, separator, "needed"))


def _format_rows(table: pa.Table, separator: str, quoting: str) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    csv_options = pyarrow.csv.WriteOptions(
        include_header=False, delimiter=separator, quoting_style=quoting, batch_size=1 << 14
    )
    pyarrow.csv.write_csv(table, sink, csv_options)
    return sink.getvalue()
