"""Read Excel workbooks, one table per sheet, and write a table of results as one."""

import itertools
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import openpyxl
import pyarrow as pa
from openpyxl.cell import WriteOnlyCell

from formlets.core.errors import AmbiguousFormatError, FormatError, format_list, ignore_warnings
from formlets.core.labels import format_label_value
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shapes, make_column
from formlets.io.formats.export_signature import Signature
from formlets.io.formats.limits import check_unpacked_size
from formlets.io.tables.assembly import read_table
from formlets.io.tables.columns import ColumnMapping
from formlets.io.tables.header import HEAD_ROWS, find_columns
from formlets.io.tables.rows import Batch

MAX_ROWS = (1 << 20) - 1
"""Maximum number of rows in a sheet, excluding the header."""
_MAX_COLUMNS = 1 << 14
_MAX_CELL_LENGTH = 32_767
_BATCH_CELLS = 1 << 20
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")

escape_text = str
"""String cells are explicitly typed as text, so formulas need no escaping."""


def _iter_sheets(path: Path) -> Iterator[tuple[str, bool, Iterator[Sequence[Any]]]]:
    """Yield (name, is_hidden, rows) for each sheet. Formula cells give their cached values."""
    with zipfile.ZipFile(path) as archive:
        check_unpacked_size(sum(member.file_size for member in archive.infolist()))
    with path.open("rb") as file:
        with ignore_warnings("openpyxl"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True, keep_links=False)
        for sheet in book.worksheets:
            # Some programs store incorrect dimensions, which would truncate the rows.
            sheet.reset_dimensions()
            yield sheet.title, sheet.sheet_state != "visible", sheet.values


def _format_cells(row: Sequence[Any]) -> list[str]:
    return [str(cell) if isinstance(cell, bool) else format_label_value(cell) for cell in row]


def read_first_sheet(path: Path) -> list[list[str]]:
    """Return the rows of the first visible sheet as text."""
    return next([*map(_format_cells, rows)] for _, is_hidden, rows in _iter_sheets(path) if not is_hidden)


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    shapes_by_sheet = {}
    errors = []
    sheet_names = []
    hidden_count = 0
    for sheet_name, is_hidden, rows in _iter_sheets(path):
        sheet_names.append(sheet_name)
        if is_hidden and options.select is None:
            hidden_count += 1
            continue
        head = list(itertools.islice(rows, HEAD_ROWS))
        if options.select not in (None, sheet_name) or not any(any(_format_cells(row)) for row in head):
            continue
        try:
            columns = find_columns([*map(_format_cells, head)], options)
        except FormatError as error:
            errors.append(type(error)(f"(sheet {sheet_name!r}) {error.message}"))
            continue
        batches = _iter_batches(itertools.chain(head[columns.skip_rows :], rows), columns)
        shapes_by_sheet[sheet_name] = Shapes.concat(read_table(columns, batches, options))
    if not shapes_by_sheet:
        if options.select not in (None, *sheet_names):
            raise FormatError(f"has no sheet {options.select!r}, only {format_list(sheet_names)}.")
        errors = errors or [FormatError("is empty.")]
        raise max(errors, key=lambda error: isinstance(error, AmbiguousFormatError))
    for sheet_name, shapes in shapes_by_sheet.items():
        if len(shapes_by_sheet) > 1:
            names = [f"{sheet_name}/{name}" if name else sheet_name for name in shapes.columns["name"]]
            labels = {"sheet": make_column(sheet_name, len(shapes))}
            shapes = shapes.with_columns(name=names).with_labels(labels)
        yield shapes
    yield Shapes.of([], {"sheets without columns x and y": len(errors), "hidden sheets": hidden_count})


def _iter_batches(rows: Iterator[Sequence[Any]], columns: ColumnMapping) -> Iterator[Batch]:
    width = len(columns.names)
    axes = {*columns.x, *columns.y}

    def format_row(number: int, row: Sequence[Any]) -> list[str]:
        # With a header, extra cells may be notes. Without one, extra numbers would be lost points.
        if not columns.has_header and any(isinstance(cell, int | float) for cell in row[width:]):
            raise FormatError(f"has {len(row)} cells in row {number}, but {width} columns.")
        cells = _format_cells(row[:width]) + [""] * (width - len(row))
        # Exponent notation prevents the point in 1.125 from being parsed as a thousands separator.
        return [
            f"{row[i]:.17e}" if i in axes and c and type(row[i]) is float else c for i, c in enumerate(cells)
        ]

    first = columns.skip_rows + 1
    table = itertools.starmap(format_row, enumerate(rows, first))
    for batch in itertools.batched(table, _BATCH_CELLS // width + 1, strict=False):
        cells = [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]
        yield np.arange(first, first + len(batch)), cells
        first += len(batch)


def write_tables(tables: Iterable[pa.Table], path: Path, signature: Signature) -> None:
    """Write tables with the same columns as one sheet."""
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("shapes")
    sheet.freeze_panes = "B2"
    row_count = 0
    try:
        for table in tables:
            if not row_count:
                sheet.append([_make_cell(sheet, column_name) for column_name in table.column_names])
            row_count += len(table)
            if row_count > MAX_ROWS or table.num_columns > _MAX_COLUMNS:
                limits = f"{MAX_ROWS:,} rows or {_MAX_COLUMNS:,} columns"
                raise FormatError(f"cannot hold over {limits}. Use .parquet.")
            for batch in table.to_batches(256):
                for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
                    sheet.append([_make_cell(sheet, value) for value in row])
    finally:
        # Only saving removes the sheet's temporary file.
        book.save(path)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = signature.encode()


def _make_cell(sheet: Any, value: Any) -> Any:
    if isinstance(value, float) and math.isinf(value):
        value = str(value)
    if not isinstance(value, str):
        return value
    if len(value) > _MAX_CELL_LENGTH:
        raise FormatError(
            f"cannot hold the text {value[:40]!r}...: the limit is {_MAX_CELL_LENGTH:,} characters per cell."
        )
    # XLSX escapes characters that XML forbids as _x001B_, so text of that form needs its "_" escaped too.
    cell = WriteOnlyCell(sheet, _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", value))
    cell.data_type = "s"
    return cell if value else None
