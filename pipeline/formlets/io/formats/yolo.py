"""Read YOLO polygons: one line per object, with its class and x y pairs as fractions of the image size."""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from formlets.core.errors import AmbiguousFormatError, FormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import Shape, Shapes
from formlets.io.formats.annotation_selection import with_image_size
from formlets.io.formats.line_reader import LineReader, parse_numbers
from formlets.io.images.sizes import read_image_size

_LINE = re.compile(r"\d+(\s+-?([01](\.\d*)?|\.\d+|\d(\.\d*)?[eE]-\d+)){4,}")
_IMAGE_SUFFIXES = (".jpg", ".jpeg", ".png", ".tif", ".tiff", ".bmp")


def is_yolo(path: Path, head: Sequence[str], options: ReadOptions) -> bool:
    """Return whether `head` matches the YOLO format and neither `layout` nor `columns` is set."""
    lines = [line.strip() for line in head if line.strip()]
    is_table = options.layout or options.columns or ".txt" not in path.name.lower()
    if is_table or not lines or not all(map(_LINE.fullmatch, lines)):
        return False
    return all(abs(float(word) - 0.5) < 0.6 for line in lines for word in line.split()[1:])


def read_shapes(path: Path, options: ReadOptions) -> Shapes:
    lines = LineReader(path, options)
    polygons = []
    for line in lines:
        if not _LINE.fullmatch(line):
            expected = "a class and the points of a YOLO polygon"
            raise lines.make_error(f"has {line[:40]!r} where {expected} should be")
        category, *numbers = parse_numbers(line) or []
        # A prediction may end with its confidence.
        labels = {"class": int(category)} | ({"confidence": numbers.pop()} if len(numbers) % 2 else {})
        polygons.append((np.reshape(numbers, (-1, 2)), labels))
    if all(len(xy) == 2 for xy, _ in polygons):
        raise FormatError("holds YOLO bounding boxes, not outlines. Export the polygons of a segmentation.")
    width, height = options.source_pixels or _find_image_size(path)
    shapes = (
        with_image_size(Shape(str(number), [xy * (width, height)], labels=labels, y_down=True), width, height)
        for number, (xy, labels) in enumerate(polygons)
        if len(xy) > 2
    )
    return Shapes.of(shapes, {"boxes": sum(len(xy) == 2 for xy, _ in polygons)})


def _find_image_size(path: Path) -> tuple[int, int]:
    """Return the size of the image with the same stem, in the same directory or in images/ for labels/."""
    before, separator, after = path.as_posix().rpartition("/labels/")
    stems = [path, Path(f"{before}/images/{after}")] if separator else [path]
    suffixes = [*_IMAGE_SUFFIXES, *map(str.upper, _IMAGE_SUFFIXES)]
    for candidate in (stem.with_suffix(suffix) for stem in stems for suffix in suffixes):
        if size := read_image_size(candidate):
            return size
    raise AmbiguousFormatError(
        "holds YOLO polygons, whose numbers are fractions of an image that was not found. "
        'Pass its width and height in pixels, as in `source_size="640x480"`.'
    )
