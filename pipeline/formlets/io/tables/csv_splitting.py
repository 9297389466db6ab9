"""Split delimited text into rows and cells, using the csv module and Arrow."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from formlets.core.errors import FormatError
from formlets.io.tables.rows import Batch
from formlets.io.tables.text import is_number, read_line

BLOCK_CHARACTERS = 1 << 22
SEPARATORS = "\t;,| "


def make_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Any:
    if separator == " ":
        lines = (line.replace("\t", " ").strip(" \n") + "\n" for line in lines)
    return csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)


def split_head(lines: Sequence[str], separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the rows in `lines`, and the number of lines before each row and after the last."""
    reader = make_csv_reader(lines, separator)
    numbered = [(row, reader.line_num) for row in reader]
    rows = [row for row, _ in numbered]
    # R's write.table starts each row with its quoted name, and omits that column from the header.
    is_shifted = len(rows) > 1 and all(len(row) == len(rows[0]) + 1 and row[-1] for row in rows[1:])
    if is_shifted and all(line.startswith('"') for line in lines) and len({r[0] for r in rows}) == len(rows):
        rows[0].insert(0, "")
    return rows, [0, *(line for _, line in numbered)]


def split_body(
    start: str, text: IO[str], line: int, separator: str, types: list[pa.DataType]
) -> Iterator[Batch]:
    """Yield batches of cells from `start` and `text`, numbered from `line`. Arrow parses regular blocks."""
    as_text = [pa.string()] * len(types)
    while block := start + text.read(BLOCK_CHARACTERS) + read_line(text):
        start = ""
        cells = _split_regular(block, separator, types)
        if not cells and types != as_text and (cells := _split_regular(block, separator, as_text)):
            # Arrow cannot parse this number format, so read later blocks as strings too.
            types = as_text
        count = len(cells[0]) if cells and '"' not in block else block.count("\n") + (block[-1] != "\n")
        if cells and len(cells[0]) == count and not str(cells[-1][-1]).endswith("\n"):
            yield np.arange(line, line + count), cells
            line += count
            continue
        # A quoted cell may extend beyond the block, so the reader can consume further lines.
        lines = itertools.chain(io.StringIO(block), iter(lambda: read_line(text), ""))
        reader = make_csv_reader(lines, separator, strict=True)
        yield _split_irregular(reader, count, line, len(types))
        line += reader.line_num


def _split_regular(block: str, separator: str, types: list[pa.DataType]) -> list[pa.Array] | None:
    has_padding = separator == " " and any(padding in block for padding in ("\t", "  ", "\n ", " \n"))
    if has_padding or ('"' in block and f'{separator} "' in block):
        return None
    named = {str(index): value for index, value in enumerate(types)}
    # In a two-coordinate table, a line of NA must remain distinguishable from an empty line.
    null_values = [""] if types.count(pa.float64()) == 2 else None
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(block.encode()),
            pyarrow.csv.ReadOptions(column_names=list(named), use_threads=False, block_size=1 << 30),
            pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(column_types=named, null_values=null_values, check_utf8=False),
        )
    except pa.ArrowInvalid:
        return None
    return [cells.chunk(0) if cells.num_chunks == 1 else cells.combine_chunks() for cells in table.columns]


def _split_irregular(reader: Any, line_count: int, first_line: int, width: int) -> Batch:
    rows = {}
    while reader.line_num < line_count:
        line = first_line + reader.line_num
        try:
            row = next(reader) or [""]
        except csv.Error:
            raise FormatError(f"has a stray quotation mark on line {line}.") from None
        if "".join(row[width:]).strip() and not row[0].startswith("#"):
            raise FormatError(f"has {len(row)} cells on line {line}, but {width} columns.")
        if not (row[0].startswith("#") and sum(map(is_number, row)) < 2):
            rows[line] = (row + [""] * width)[:width]
    cells = [pa.array([row[i] for row in rows.values()], pa.string()) for i in range(width)]
    return np.array([*rows], int), cells
