"""Read PTS, ASF (AAM-API) and StereoMorph files, which hold the landmarks of one image."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import CURVE, LANDMARKS, Shape, Shapes
from formlets.core.units import UNNAMED_UNIT
from formlets.io.formats.line_reader import LineReader, parse_numbers

_OPENING_TAG = re.compile(r"<([^/>][^>]*?) type=(\w+)([^>]*)>(?:(.*)</\1>)?", re.I)


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    read_shape = _read_asf if path.suffix.lower() == ".asf" else _read_pts
    yield Shapes.of([read_shape(path, options)])


def _read_asf(path: Path, options: ReadOptions) -> Shape:
    """Read landmarks that are fractions of the image width and height."""
    lines = LineReader(path, options, comment=re.compile("#.*"))
    count = lines.parse_count(lines.read_line("a count of points"), "the points")
    xy = lines.read_points(count, width=7)[:, 2:4]
    if len(parse_numbers(image := next(iter(lines), "")) or []) > 1:
        raise lines.make_error(f"has more than the {count} points that it declares")
    labels = {"image": image} if image else {}
    return Shape("", [xy], roles=[LANDMARKS], labels=labels, unit="image size", y_down=True)


def _read_pts(path: Path, options: ReadOptions) -> Shape:
    """Read landmarks in image coordinates, enclosed in braces."""
    lines = LineReader(path, options, comment=re.compile("//.*"))
    count = None
    while (line := lines.read_line("an opening brace")) != "{":
        key, colon, value = line.partition(":")
        if not colon:
            raise lines.make_error(f"has {line[:40]!r} where n_points: or an opening brace should be")
        count = lines.parse_count(value.strip(), "n_points") if key.strip().lower() == "n_points" else count
    if count is None:
        raise lines.make_error("has no n_points: before its points")
    xy = lines.read_points(count)
    if lines.read_line("a closing brace") != "}" or next(iter(lines), None):
        raise lines.make_error(f"has more than the {count} points that n_points gives")
    return Shape("", [xy], roles=[LANDMARKS], y_down=True)


def is_stereomorph(head: Sequence[str]) -> bool:
    return any(line.lstrip().lower().startswith("<shapes") for line in head)


def read_stereomorph(path: Path, options: ReadOptions) -> Shape:
    """Read a StereoMorph shapes file: one specimen, with its landmarks and curves in pixels."""
    lines = LineReader(path, options)
    values = {}
    matrices = {}
    section = ""
    for line in lines:
        if not (tag := _OPENING_TAG.fullmatch(line)):
            section = "" if line.lower() == f"</{section}>" else section
        elif tag[4] is not None:
            values[tag[1].lower()] = tag[4].strip()
        elif tag[2].lower() == "list":
            section = tag[1].lower()
        elif tag[2].lower() == "matrix" and (
            section == "curves.pixel" or tag[1].lower() == "landmarks.pixel"
        ):
            role = CURVE if section == "curves.pixel" else LANDMARKS
            matrices[role, tag[1]] = list(_iter_matrix_rows(lines, tag[3].lower()))
    if not matrices:
        raise FormatError("is a StereoMorph file with no landmarks or curves in pixels. It may be 3D.")

    scale = (parse_numbers(values.get("scaling", "")) or [np.nan])[0]
    # Files list only digitised items, in digitising order. Sort landmarks before curves.
    keys = sorted(matrices, key=lambda key: key[0] != LANDMARKS)
    factor = scale if scale > 0 else 1
    rings = [np.reshape([xy for _, xy in matrices[key]], (-1, 2)) * factor for key in keys]
    names = [name for (role, _), rows in matrices.items() if role == LANDMARKS for name, _ in rows]
    labels = {"image": values.get("image.name", ""), "landmark_names": " ".join(names).strip()}
    flags = {"unscaled": not scale > 0, "missing": keys[0][0] == LANDMARKS and np.isnan(rings[0]).any()}
    return Shape(
        "",
        rings,
        roles=[role for role, _ in keys],
        labels={label: text for label, text in labels.items() if text},
        unit=values.get("scaling.units", UNNAMED_UNIT) if scale > 0 else "",
        flags=",".join(flag for flag, is_set in flags.items() if is_set),
        y_down=True,
    )


def _iter_matrix_rows(lines: LineReader, attributes: str) -> Iterator[tuple[str, list[float]]]:
    """Yield each row's name and point, up to the closing tag."""
    if "colnames=true" in attributes:
        lines.read_line("the names of a matrix's columns")
    while not (line := lines.read_line("the end of a matrix")).startswith("</"):
        *name, x, y = ["", "", *line.split()]
        xy = parse_numbers(x), parse_numbers(y)
        if not (xy[0] and xy[1]) or ("ncol=" in attributes and not re.search(r"ncol=2\b", attributes)):
            raise lines.make_error(f"has {line[:40]!r} where a point in 2D should be")
        yield " ".join(name).strip(), [xy[0][0], xy[1][0]]
