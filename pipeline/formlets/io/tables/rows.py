"""Parse the data rows of a table, dropping empty rows, comments, repeated headers and summary rows.

Rows are Arrow record batches with the columns `line`, `xy` (all coordinates of the row), `fault` (its first
non-numeric coordinate cell), and one string column per other input column, named by its index.
Coordinates may have any decimal mark and thousands separator.
"""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from formlets.core.errors import AmbiguousFormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import make_column
from formlets.io.tables.columns import ColumnMapping, normalise_column_name
from formlets.io.tables.text import is_number, strip_formula_escape

Batch = tuple[np.ndarray, list[pa.Array]]
"""Each row's line number, and an array for each column. Cells are text; coordinates may be numbers."""

_MAX_FOOTER_ROWS = 20
_SUMMARY = (
    "(grand)?totals?|sum|summe|gesamt|mean|average|avg|mittelwert|moyenne|median|count|variance|std?dev"
)
# These may also be names or initials, so they count only next to an unambiguous summary row.
_AMBIGUOUS_SUMMARY = "min|max|minimum|maximum|sd|sem|std|standard(deviation|error)"
MISSING_VALUE_STRINGS = ("", "na", "nan", "n/a", "#n/a", "null", "none", "-", "?")
_FLOAT_PATTERN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"


def parse_rows(
    columns: ColumnMapping, batches: Iterable[Batch], options: ReadOptions
) -> Iterator[pa.RecordBatch]:
    """Yield non-empty record batches with the coordinates parsed as numbers."""
    mark = ""
    axes = list(itertools.chain(*zip(columns.x, columns.y, strict=True)))
    for lines, cells in batches:
        mark = mark or _detect_decimal_mark([cells[i] for i in axes], options)
        xy = np.empty((len(lines), len(axes)))
        invalid_cells = pa.nulls(len(lines), pa.string())
        is_dropped = np.zeros(len(lines), bool)
        for position, index in enumerate(axes):
            xy[:, position], is_invalid = to_numbers(cells[index], mark)
            if is_invalid.any():
                invalid_cells = pc.coalesce(invalid_cells, pc.if_else(is_invalid, cells[index], None))
                # Concatenated files repeat the header.
                trimmed = pc.utf8_trim_whitespace(cells[index])
                is_dropped |= np.asarray(pc.equal(trimmed, columns.names[index]))
        if np.isnan(xy[:, 0]).any():
            empty = np.flatnonzero(np.isnan(xy).all(axis=1))
            texts = [_as_text(values.take(empty)) for values in cells]
            line = pc.utf8_trim_whitespace(pc.binary_join_element_wise(*texts, " "))
            # A row with a missing point is not a comment, even if its shape name starts with "#".
            is_missing = pc.match_substring_regex(texts[axes[0]], r"(?i)^\s*nan?\s*$")
            is_comment = pc.and_not(pc.match_substring_regex(line, "^(#|\x1a?$)"), is_missing)
            is_dropped[empty] |= np.asarray(is_comment)
        points = pa.FixedSizeListArray.from_arrays(xy.ravel(), len(axes))
        others = {str(i): _as_text(cells[i]) for i in (*columns.unassigned, *columns.roles.values())}
        rows = pa.record_batch({"line": lines, "xy": points, "fault": invalid_cells} | others)
        if not is_dropped.all():
            yield rows.filter(~is_dropped) if is_dropped.any() else rows


def _as_text(cells: pa.Array) -> pa.Array:
    return pc.cast(cells, pa.string()).fill_null("")


def get_points(rows: pa.RecordBatch) -> np.ndarray:
    """Return the coordinates as (rows, points, 2)."""
    return rows["xy"].flatten().to_numpy().reshape(len(rows), -1, 2)


def get_text_cells(rows: pa.RecordBatch, index: int, row_indices: np.ndarray) -> np.ndarray:
    """Return the cells of column `index` at `row_indices`, stripped and unescaped."""
    cells = rows[str(index)].take(row_indices).to_pylist()
    return make_column([strip_formula_escape(cell.strip()) for cell in cells], len(cells))


def find_run_starts(rows: pa.RecordBatch, indices: Iterable[int], ignore_case: bool = False) -> np.ndarray:
    """Return the rows at which any column in `indices` changes. An empty cell repeats the previous value."""
    start_arrays = [np.zeros(1, int)]
    for cells in (rows[str(index)] for index in indices):
        starts = np.append(0, np.flatnonzero(pc.not_equal(cells[1:], cells[:-1])) + 1)
        values = pc.utf8_trim_whitespace(pc.utf8_normalize(cells.take(starts), "NFKC"))
        is_filled = pc.not_equal(values, "")
        starts = starts[np.asarray(is_filled)]
        values = (pc.utf8_lower(values) if ignore_case else values).filter(is_filled)
        start_arrays += [starts[:1], starts[1:][np.asarray(pc.not_equal(values[1:], values[:-1]), bool)]]
    return np.unique(np.concatenate(start_arrays))


def build_error_messages(rows: pa.RecordBatch, starts: np.ndarray) -> np.ndarray:
    """Return an error message for the first invalid cell in each run of rows, or "" if there is none."""
    messages = make_column("", len(starts))
    if rows["fault"].null_count == len(rows):
        return messages
    for row in np.flatnonzero(rows["fault"].is_valid())[::-1]:
        cell = f"{rows['fault'][row].as_py()[:40]!r} on line {rows['line'][row]}"
        messages[np.searchsorted(starts, row, "right") - 1] = f"has {cell}, which is not a number."
    return messages


def drop_summary_rows(parts: Iterator[pa.RecordBatch], left_out: Counter[str]) -> Iterator[pa.RecordBatch]:
    """Drop trailing rows such as "Total" and "Mean", if the table has at least two other rows."""
    if (buffered_rows := next(parts, None)) is None:
        return
    for rows in parts:
        if len(rows) <= _MAX_FOOTER_ROWS:
            buffered_rows = pa.concat_batches([buffered_rows, rows])
        else:
            yield buffered_rows
            buffered_rows = rows
    footer = (_get_summary_word(buffered_rows, row) for row in reversed(range(len(buffered_rows))))
    words = list(itertools.takewhile(bool, footer))
    if len(buffered_rows) - len(words) >= 2 and any(re.fullmatch(_SUMMARY, word) for word in words):
        left_out["summary rows"] += len(words)
        buffered_rows = buffered_rows[: -len(words)]
    yield buffered_rows


def _get_summary_word(rows: pa.RecordBatch, row: int) -> str:
    """Return the normalised text of a row's only text cell if it is a summary word, or else "".

    Text that also occurs in other rows is a name or a label.
    """
    cells = ((values, values[row].as_py()) for values in rows.columns[3:])
    texts = [(values, text) for values, text in cells if text.strip() and not is_number(text)]
    word = normalise_column_name(texts[0][1]) if len(texts) == 1 else ""
    is_summary = re.fullmatch(f"{_SUMMARY}|{_AMBIGUOUS_SUMMARY}", word)
    return word if is_summary and pc.equal(*texts[0]).true_count == 1 else ""


def _filter_by_pattern(cells: pa.Array, pattern: str) -> pa.Array:
    return cells.filter(pc.match_substring_regex(cells, pattern))


def _detect_decimal_mark(columns: Sequence[pa.Array], options: ReadOptions) -> str:
    """Return the decimal mark of the coordinate `columns`: ".", ",", or ".," if both are used."""
    if options.decimal:
        return "," if options.decimal == "comma" else "."
    texts = [cells[:20_000] for cells in columns if pa.types.is_string(cells.type)]
    cells = pc.utf8_trim_whitespace(pa.concat_arrays(texts or [pa.array([], pa.string())]))
    commas = _filter_by_pattern(cells, r"\d,\d")
    if not len(commas) or len(_filter_by_pattern(commas, r",\d{3}\.")):
        return "."
    could_group = len(_filter_by_pattern(commas, r"^[-+]?[1-9]\d{0,2}(,\d{3})+$")) == len(commas)
    # If every number has such a comma, the two interpretations differ only by a scale of 1,000.
    if could_group and len(commas) < len(_filter_by_pattern(cells, r"\d")):
        raise AmbiguousFormatError(
            f"has {commas[0].as_py()!r}, whose comma may mark decimals or thousands. "
            'Pass `decimal="comma"` or `decimal="point"`.'
        )
    points = _filter_by_pattern(cells, r"\.")
    mixed = len(_filter_by_pattern(points, r"^[-+]?[1-9]\d{0,2}(\.\d{3})+(,\d*)?$")) < len(points)
    return ".," if mixed and not len(_filter_by_pattern(points, ",")) else ","


def to_numbers(cells: pa.Array, mark: str) -> tuple[np.ndarray, np.ndarray]:
    """Return `cells` as float64, with NaN for missing values, and a mask of the unparsable cells."""
    no_errors = np.zeros(len(cells), bool)
    if not pa.types.is_string(cells.type):
        return pc.cast(cells, pa.float64(), safe=False).to_numpy(zero_copy_only=False), no_errors
    if mark == ".":
        try:
            return pc.cast(cells, pa.float64()).to_numpy(zero_copy_only=False), no_errors
        except pa.ArrowInvalid:
            pass
    cells = pc.replace_substring(pc.utf8_lower(pc.utf8_trim_whitespace(cells)), "−", "-")
    group = "[" + "".join(sign for sign in ".," if sign not in mark) + " '\u00a0\u202f]"
    grouped = pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d{{0,2}}({group}\d{{3}})+([{mark}]\d*)?$")
    if pc.any(grouped).as_py():
        cells = pc.if_else(grouped, pc.replace_substring_regex(cells, group, ""), cells)
    cells = pc.replace_substring(cells, mark[-1], ".")
    is_valid = pc.match_substring_regex(cells, _FLOAT_PATTERN)
    is_invalid = pc.invert(pc.or_(is_valid, pc.is_in(cells, pa.array(MISSING_VALUE_STRINGS))))
    numbers = pc.cast(pc.if_else(is_valid, cells, "nan"), pa.float64())
    return numbers.to_numpy(zero_copy_only=False), np.asarray(is_invalid)
