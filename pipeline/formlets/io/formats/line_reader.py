"""Read line-based formats, with line numbers in error messages."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions
from formlets.io.reading.cleaning import MAX_POINTS
from formlets.io.tables.text import open_text, read_line

_NUMBER = r"(?:\d+(?:[.,]\d*)?|[.,]\d+)(?:[eE][-+]?\d+)?"
# In fixed-width files, a minus sign may be the only separator between two numbers.
_NUMBER_SEQUENCE = re.compile(rf"[-+]?{_NUMBER}(?:-{_NUMBER})*")
_PLAIN_PAIR = re.compile(r"(-?[0-9]+(?:\.[0-9]*)?)\s+(-?[0-9]+(?:\.[0-9]*)?)")
_SIGNED = re.compile(rf"[-+]?{_NUMBER}")


class LineReader:
    """An iterator over the non-blank lines of a file, stripped and without comments."""

    def __init__(self, path: Path, options: ReadOptions, comment: re.Pattern[str] | None = None) -> None:
        self.line_number = 0
        self._lines = self._read(path, options, comment)

    def _read(self, path: Path, options: ReadOptions, comment: re.Pattern[str] | None) -> Iterator[str]:
        with open_text(path, options) as text:
            while line := read_line(text):
                self.line_number += 1
                if line := (comment.sub("", line) if comment else line).strip().strip("\x1a"):
                    yield line

    def __iter__(self) -> Iterator[str]:
        return self._lines

    def read_line(self, expected: str) -> str:
        """Return the next line. At the end of the file, raise a `FormatError` that names `expected`."""
        line = next(self._lines, None)
        if line is None:
            raise self.make_error(f"is truncated: it ends without {expected}")
        return line

    def make_error(self, message: str) -> FormatError:
        """Return a `FormatError` with `message` and the current line number."""
        return FormatError(f"{message} (line {self.line_number}).")

    def parse_count(self, text: str, description: str) -> int:
        """Parse `text` as a count up to `MAX_POINTS`. `description` names the count in errors."""
        if not (text.isascii() and text.isdecimal() and len(text) < 10):
            raise self.make_error(f"has {text[:40]!r} for {description}, which is not a count")
        if int(text) > MAX_POINTS:
            raise self.make_error(f"gives {int(text):,} for {description}; the limit is {MAX_POINTS:,}")
        return int(text)

    def read_points(self, count: int, width: int = 2) -> np.ndarray:
        """Read `count` lines as an array of (count, width). If `width` > 2, extra numbers are ignored."""
        rows: list[Any] = []
        for i in range(count):
            line = next(self._lines, None) or self.read_line(f"point {i + 1} of {count}")
            row = pair_match.groups() if (pair_match := _PLAIN_PAIR.fullmatch(line)) else parse_numbers(line)
            if row is None or (len(row) != 2 if width == 2 else len(row) < width):
                raise self.make_error(f"has {line[:40]!r} where point {i + 1} of {count} should be")
            rows += row[:width]
        return np.array([*map(float, rows)]).reshape(count, width)


def parse_numbers(text: str) -> list[float] | None:
    """Return the numbers in `text`, or None if it has other tokens. Decimal commas and NA are allowed."""
    if "." in text or ", " in text:
        text = text.replace(",", " ")
    numbers: list[float] = []
    for token in text.replace(";", " ").split():
        if token.lower() in ("na", "nan"):
            numbers.append(np.nan)
        elif _NUMBER_SEQUENCE.fullmatch(token):
            numbers += (float(number.replace(",", ".")) for number in _SIGNED.findall(token))
        else:
            return None
    return numbers
