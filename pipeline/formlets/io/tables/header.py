"""Find the header among the first rows of a table, or infer the columns of a table without one."""

import itertools
import math
import re
from collections import Counter
from collections.abc import Sequence

from formlets.core.errors import AmbiguousFormatError, FormatError
from formlets.core.options import ReadOptions
from formlets.io.tables.columns import (
    ColumnMapping,
    find_coordinate_columns,
    format_column_names,
    normalise_column_name,
    parse_column_names,
    parse_columns_option,
    resolve_columns_option,
)
from formlets.io.tables.rows import MISSING_VALUE_STRINGS
from formlets.io.tables.text import is_number

HEAD_ROWS = 100
"""Number of leading rows that are searched for the header."""
# Default names of unnamed columns in R, pandas and MATLAB, and MorphoJ's coordinate names.
_NUMBERED = re.compile(r"(|v|x|var|col|column|coords?|coordinates?|(?P<morphoj>proccoord|rawcoord))\d+")
Row = Sequence[str]


def find_columns(head: Sequence[Row], options: ReadOptions) -> ColumnMapping:
    """Return the column mapping of a table whose first rows are `head`."""
    for skip, row in enumerate(head, 1):
        if is_header(row, options):
            columns = build_column_mapping(parse_column_names(row), options)
            columns.skip_rows = skip + any(_is_units_row(below, columns) for below in head[skip : skip + 1])
            return columns

    widths = {i: _get_row_width(row) for i, row in enumerate(head) if sum(map(_is_coordinate, row)) >= 2}
    if not widths:
        raise FormatError("has no coordinates. A table needs columns x and y, or x1, y1, x2, y2 and so on.")
    modal_width = Counter(widths.values()).most_common(1)[0][0]
    first = next(i for i, width in widths.items() if width == modal_width or min(width, modal_width) >= 6)
    rows = [head[i] for i in widths if i >= first]
    width = max(map(_get_row_width, rows))
    if len(rows) > 1 and _is_from_pandas(rows[0]) and not _is_first_row_a_point(rows, options):
        first += 1
        rows = rows[1:]
    above = next((row for row in reversed(head[:first]) if _get_row_width(row)), [])
    has_header = _get_row_width(above) == width and all(cell.strip() for cell in above[1:width])
    names = parse_column_names(above[:width]) if has_header else [f"column{i + 1}" for i in range(width)]
    columns = build_column_mapping(names, options, rows)
    columns.skip_rows = first
    columns.has_header = has_header
    return columns


def is_header(row: Row, options: ReadOptions) -> bool:
    """Return whether `row` names the x and y columns. Indices in the option `columns` are not names."""
    text_by_role = parse_columns_option(options)
    if "x" not in text_by_role:
        return find_coordinate_columns(parse_column_names(row)) is not None
    expected = {name.strip().casefold() for axis in "xy" for name in text_by_role[axis].split("+")}
    is_numbered = any(map(str.isdecimal, expected)) and not _is_from_pandas(row)
    return not is_numbered and expected <= {name.casefold() for name in parse_column_names(row)}


def build_column_mapping(names: list[str], options: ReadOptions, rows: Sequence[Row] = ()) -> ColumnMapping:
    """Return the mapping for the column `names`. Sample `rows` identify coordinates among unnamed columns."""
    explicit = resolve_columns_option(names, options)
    if axes := (explicit["x"], explicit["y"]) if "x" in explicit else find_coordinate_columns(names):
        return ColumnMapping(names, *axes, explicit)
    keys = map(normalise_column_name, names)
    numbered = {i: match for i, key in enumerate(keys) if (match := _NUMBERED.fullmatch(key))}
    excluded = {i for indices in explicit.values() for i in indices}
    for row in rows:
        excluded |= {i for i, cell in enumerate(row) if not _is_coordinate(cell, MISSING_VALUE_STRINGS)}
    # An explicit `layout` applies to any column names, but is suggested only for numbered columns.
    candidates = numbered if len(numbered) >= 6 or not options.layout else range(len(names))
    end = max(candidates, default=-1)
    block = [*itertools.takewhile(lambda i: i in candidates and i not in excluded, range(end, -1, -1))][::-1]
    if len(block) % 2 and rows and all(row[block[0]].strip().isdecimal() for row in rows):
        block = block[1:]
    layout = (options.layout or "").removesuffix("-rows")
    if len(block) == 2 or (len(block) >= 6 and end in numbered and numbered[end]["morphoj"]):
        layout = layout or "xyxy"
    if len(block) in (0, 4) or len(block) % 2:
        raise AmbiguousFormatError(
            f"has no columns x and y among {format_column_names(names)}. "
            'Specify them by column name or number: `columns="name=...,x=...,y=..."`.'
        )
    if layout not in ("xyxy", "xxyy"):
        raise AmbiguousFormatError(
            f"has {len(block)} unnamed numbers in a row. If they are the coordinates x1 y1 x2 y2 ... or "
            'x1 x2 ... y1 y2 ..., pass `layout="xyxy"` or `layout="xxyy"`.'
        )
    half = len(block) // 2
    x, y = (block[::2], block[1::2]) if layout == "xyxy" else (block[:half], block[half:])
    columns = ColumnMapping(names, x, y, explicit)
    columns.name_candidates = columns.name_candidates or [i for i in columns.unassigned[:1] if i in numbered]
    return columns


def _is_coordinate(cell: str, missing: Sequence[str] = ("na", "nan")) -> bool:
    return is_number(cell) or cell.strip().lower() in missing


def _get_row_width(row: Row) -> int:
    return max((i + 1 for i, cell in enumerate(row) if cell.strip()), default=0)


def _is_from_pandas(row: Row) -> bool:
    """Return whether `row` is pandas' default header: 0, 1, 2 and so on."""
    cells = [cell for cell in row if cell]
    return cells == [str(i) for i in range(len(cells))]


def _is_first_row_a_point(rows: Sequence[Row], options: ReadOptions) -> bool:
    """Return whether a first row "0 1" is a point, which is possible if nearby integer points follow."""
    if not all(len(row) == 2 and all(re.fullmatch(r"-?\d+", cell) for cell in row) for row in rows):
        return False
    first, *steps = itertools.starmap(math.dist, itertools.pairwise([*map(int, row)] for row in rows))
    if (is_near := first <= 3 * max(steps, default=0)) and "x" not in parse_columns_option(options):
        raise AmbiguousFormatError(
            'starts with 0 1. If that is a point, pass `columns="x=1,y=2"`; '
            'if it is a header, `columns="x=0,y=1"`.'
        )
    return is_near


def _is_units_row(row: Row, columns: ColumnMapping) -> bool:
    """Return whether the row below the header has no coordinates and is not a missing point."""
    cells = dict(enumerate(cell.strip().lower() for cell in row))
    below = [cells.get(i, "") for i in columns.x + columns.y]
    is_unnamed = any(cells.get(i, "") in ("", "-") for i in columns.name_candidates[:1])
    has_text = any(cell not in MISSING_VALUE_STRINGS for cell in below)
    return not any(map(is_number, below)) and (is_unnamed or has_text)
