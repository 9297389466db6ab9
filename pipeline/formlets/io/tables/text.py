"""Open text files, recognise and format numbers, and escape spreadsheet formulas."""

import gzip
import re
from pathlib import Path
from typing import IO

import numpy as np

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions

MAX_LINE_LENGTH = 1 << 26
_NUMBER = re.compile(r"[-+−]?(\d+([.,' \u00a0\u202f]\d{3})*[.,]?\d*|[.,]\d+)([eE][-+]?\d+)?")
_FORMULA = re.compile(r"'*[=+\-@\t\r]")


def open_text(path: Path, options: ReadOptions) -> IO[str]:
    """Open a plain or gzip-compressed text file in `options.encoding`, which defaults to UTF-8."""
    opener = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding=options.encoding or "utf-8-sig")


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number, with any decimal mark and thousands separator."""
    return len(cell) < 64 and _NUMBER.fullmatch(cell.strip()) is not None


def escape_formula(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return "'" + text if _FORMULA.match(text) and not is_number(text) else text


def strip_formula_escape(text: str) -> str:
    """Undo `escape_formula`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def read_line(text: IO[str]) -> str:
    """Read one line. Raise `FormatError` if it reaches `MAX_LINE_LENGTH` characters."""
    line = text.readline(MAX_LINE_LENGTH)
    if len(line) == MAX_LINE_LENGTH:
        raise FormatError(f"has a line of over {MAX_LINE_LENGTH:,} characters, which is the limit.")
    return line


def format_points(xy: np.ndarray, separator: str) -> str:
    """Format one point per line with the shortest digits that round-trip. This is faster than `repr`."""
    import pyarrow as pa
    import pyarrow.csv

    # Unlike `pa.array`, this does not load pandas.
    columns = [pa.Array.from_buffers(pa.float64(), len(xy), [None, pa.py_buffer(v)]) for v in xy.T.copy()]
    csv_options = pyarrow.csv.WriteOptions(include_header=False, delimiter=separator, quoting_style="none")
    sink = pa.BufferOutputStream()
    pyarrow.csv.write_csv(pa.RecordBatch.from_arrays(columns, ["x", "y"]), sink, csv_options)
    return str(sink.getvalue(), "ascii")
