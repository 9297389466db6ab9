"""Read NTSYS matrices: one row per specimen (x1 y1 x2 y2 ...), or one row per point of one specimen."""

import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from formlets.core.options import ReadOptions
from formlets.core.shapes import LANDMARKS, OUTLINE, Shape, Shapes
from formlets.io.formats.line_reader import LineReader, parse_numbers
from formlets.kernels.geometry.curve_heuristics import is_ordered_contour

_HEADER = re.compile(
    r"(?i)1\s+(\d+)([LBE]?)\s+(\d+)([LBE]?)\s+(?:0|1\s+(\S+))(?:\s+(?!DIM)\S+)?(?:\s+DIM\s*=\s*(\d+))?"
)
_COMMENT = re.compile(r"""["].*|^\s*'.*""")
_MIN_OUTLINE_POINTS = 40


class _TokenReader:
    """A reader of whitespace-separated tokens that ignores line breaks."""

    def __init__(self, lines: LineReader) -> None:
        self._lines = lines
        self._pending_tokens = deque[str | float]()

    def has_more(self) -> bool:
        self._pending_tokens.extend(() if self._pending_tokens else next(iter(self._lines), "").split())
        return bool(self._pending_tokens)

    def read_label(self) -> str:
        return str(self._pending_tokens.popleft()) if self.has_more() else ""

    def read_numbers(self, count: int) -> list[float]:
        """Read `count` numbers, or fewer at the end of the file."""
        numbers: list[float] = []
        while len(numbers) < count and self.has_more():
            token = self._pending_tokens.popleft()
            parsed_numbers = parse_numbers(token) if isinstance(token, str) else [token]
            if parsed_numbers is None:
                raise self._lines.make_error(f"has {str(token)[:40]!r} where a number should be")
            numbers += parsed_numbers[:1]
            self._pending_tokens.extendleft(reversed(parsed_numbers[1:]))
        return numbers


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    lines = LineReader(path, options, comment=_COMMENT)
    if not (header := _HEADER.fullmatch(line := lines.read_line("a header"))):
        raise lines.make_error(f"has {line[:40]!r} where the header of a rectangular matrix should be")
    rows = lines.parse_count(header[1], "the rows")
    width = lines.parse_count(header[3], "the columns")
    if header[6] not in (None, "2") or width % 2 or not width:
        dimension = f" with DIM={header[6]}" if header[6] else ""
        raise lines.make_error(f"has {width} columns{dimension}, which are not 2D points")
    label_position = header[2].upper()
    tokens = _TokenReader(lines)
    matrix = []
    names = [tokens.read_label() for _ in range(rows * (label_position == "L"))]
    if header[4]:
        # Skip the column labels.
        for _ in range(width):
            tokens.read_label()
    for _ in range(rows):
        names += [tokens.read_label()] if label_position == "B" else []
        if len(numbers := tokens.read_numbers(width)) < width:
            break
        names += [tokens.read_label()] if label_position == "E" else []
        matrix.append(numbers)
    if tokens.has_more():
        raise lines.make_error(f"has more than the {rows} rows of {width} numbers that its header declares")
    truncation = f"is truncated: the file ends after {len(matrix)} of {rows} complete rows"
    if len(matrix) < rows and (width == 2 or not matrix):
        raise lines.make_error(truncation)

    stack = np.array(matrix).reshape(1 if width == 2 else len(matrix), rows if width == 2 else width // 2, 2)
    stack[np.isin(stack, parse_numbers(header[5] or "") or []).any(axis=2)] = np.nan
    sample = stack[:16]
    is_outline = stack.shape[1] >= _MIN_OUTLINE_POINTS
    role = OUTLINE if is_outline and 2 * sum(map(is_ordered_contour, sample)) > len(sample) else LANDMARKS
    names = [""] if width == 2 else [*names, *map(str, range(len(names), rows))]
    shapes = [
        Shape(name, [xy], roles=[role], flags="missing" * bool(np.isnan(xy).any()))
        for name, xy in zip(names, stack, strict=False)
    ]
    if len(matrix) < rows:
        message = str(lines.make_error(truncation))
        shapes.append(Shape(names[len(matrix)], [], flags="truncated,unread", message=message))
    yield from Shapes.of(shapes).blocks()
