"""Read and write SVG. Each path or basic shape element is one shape, in pixel coordinates."""

import functools
import io
import json
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape, quoteattr

import numpy as np
import svgelements

from formlets.core.errors import FormatError
from formlets.core.options import ReadOptions
from formlets.core.shapes import CURVE, LANDMARKS, OUTLINE, Shape, Shapes
from formlets.core.spool import Spool
from formlets.io.formats.annotation_selection import select_shapes
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.limits import check_depth, check_unpacked_size
from formlets.io.formats.metadata import (
    METADATA_KEY,
    group_rings_by_role,
    iter_export_shapes,
    reject_missing_landmarks,
    with_metadata,
)
from formlets.io.formats.svg_rendering import NAMESPACE, apply_rendering_rules, get_local_tag, is_zero
from formlets.io.tables.text import format_points
from formlets.kernels.geometry.repair import apply_fill_rule

MAX_ELEMENTS = 1_000_000
"""Maximum element count after expanding each <use>."""
_METADATA = f"data-{METADATA_KEY}"
_INVALID_PATH_CHARACTER = re.compile(r"[^-+.,\d\seEmlhvcsqtazMLHVCSQTAZ]")
_DEFAULT_IMAGE_SIZE = 800
_POINTS = f"data-{METADATA_KEY}-points"
_PAIR = r"-?\d++(?:\.\d++)?+(?:e[-+]?\d++)?+[, ]-?\d++(?:\.\d++)?+(?:e[-+]?\d++)?+"
_POLYGONS = re.compile(rf"(?:M ?{_PAIR}(?:(?: ?L ?| ){_PAIR})++ ?[Zz] ?)++")


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    check_unpacked_size(8 * path.stat().st_size)
    root = ElementTree.parse(path).getroot()
    _check_size(root)
    apply_rendering_rules(root)
    _prepare_document(root)
    drawing = svgelements.SVG.parse(io.BytesIO(ElementTree.tostring(root)), reify=False, on_error="raise")
    # A formlets export is read in viewBox units, which are the original coordinates, instead of pixels.
    view = svgelements.Matrix(drawing.viewbox_transform if _METADATA in root.attrib else "")
    visible = [element for element in drawing.elements() if _is_visible(element)]
    elements = [element for element in visible if _has_fill_or_stroke(element)]
    unpainted = (_parse_element(element, view, "") for element in visible if not _has_fill_or_stroke(element))
    left_out = Counter("shapes without ink" if OUTLINE in item.roles else "open lines" for item in unpainted)
    shapes = (_parse_element(item, view, str(i) * (len(elements) > 1)) for i, item in enumerate(elements))
    has_metadata = all(_METADATA in element.values["attributes"] for element in elements)
    yield select_shapes((shape for shape in shapes if shape.rings), options, left_out, has_metadata)


def _is_visible(element: Any) -> bool:
    is_shape = isinstance(element, svgelements.Shape) and element.transform.determinant != 0
    return is_shape and element.values.get("visibility") not in ("hidden", "collapse")


def _has_fill_or_stroke(element: Any) -> bool:
    has_stroke = _is_painted(element, "stroke") and not is_zero(element.values.get("stroke-width"))
    return has_stroke or _is_painted(element, "fill")


def _is_painted(element: Any, part: str) -> bool:
    paint = str(element.values.get(part)).strip().lower()
    has_no_alpha = re.fullmatch(r"#\w{3}0|#\w{6}00|(rgb|hsl)a?\((.*,.*,.*,|.*/)\s*0*\.?0*%?\s*\)", paint)
    is_invisible = paint in ("none", "transparent") or has_no_alpha
    return not (is_invisible or is_zero(element.values.get(f"{part}-opacity")))


def _check_size(root: ElementTree.Element) -> None:
    by_id = {f"#{element.get('id')}": element for element in root.iter()}

    @functools.cache
    def count_elements(element: ElementTree.Element, depth: int) -> int:
        check_depth(depth, ", or uses itself")
        # svgelements drops a link's first character, whatever it is.
        targets = (value[1:] for key, value in element.items() if key.endswith("href"))
        links = [by_id.get(f"#{target}") for target in targets] if get_local_tag(element) == "use" else []
        return 1 + sum(count_elements(child, depth + 1) for child in (*element, *links) if child is not None)

    if count_elements(root, 0) > MAX_ELEMENTS:
        raise FormatError(f"expands to over {MAX_ELEMENTS:,} elements, which is the limit.")


def _prepare_document(root: ElementTree.Element) -> None:
    """Reject or rewrite the elements that svgelements would parse incorrectly or slowly."""
    for parent in list(root.iter()):
        for i, element in enumerate(parent):
            tag = get_local_tag(element)
            if tag == "path" and (match := _INVALID_PATH_CHARACTER.search(element.get("d", ""))):
                raise FormatError(f"has {match[0]!r} in the data of the path {element.get('id', i)!r}.")
            if tag == "path" and _POLYGONS.fullmatch(element.get("d", "")):
                # Traced outlines are long lists of line segments, which NumPy parses much faster.
                element.attrib |= {_POINTS: element.attrib["d"], "d": "M0 0h1v1z"}
            if tag == "rect":
                element.attrib = {"x": "0", "y": "0"} | element.attrib


def flatten_path(shape: Any) -> list[tuple[np.ndarray, bool]]:
    """Return each subpath as points before any transform, and whether it is closed."""
    segments = [segment for segment in shape.segments(transformed=False) if segment.end is not None]
    extent = np.ptp([(s.end.x, s.end.y) for s in segments], axis=0).max() if segments else 0
    subpaths: list[tuple[list[Any], bool]] = []
    for segment in segments:
        is_move = isinstance(segment, svgelements.Move)
        if is_move or not subpaths or subpaths[-1][1]:
            start = segment.end if is_move or segment.start is None else segment.start
            subpaths.append(([(start.x, start.y)], False))
        points = subpaths[-1][0]
        if isinstance(segment, svgelements.Close):
            subpaths[-1] = points, True
        elif not is_move:
            if not isinstance(segment, svgelements.Line):
                # Chord error is quadratic in chord length, so short curves need fewer points.
                length = np.abs(np.diff(np.asarray(segment.npoint(np.linspace(0, 1, 5))), axis=0)).sum()
                count = math.ceil(48 * math.sqrt(min(length / (extent or length or 1), 8))) + 1
                points.extend(np.asarray(segment.npoint(np.linspace(0, 1, count + 1)[1:-1])))
            points.append((segment.end.x, segment.end.y))
    return [(np.array(points, float), closed) for points, closed in subpaths if len(points) > 1]


def _parse_polygons(data: str) -> list[tuple[np.ndarray, bool]]:
    """Return the same result as `flatten_path` for path `data` that matches `_POLYGONS`."""
    texts = data.upper().translate(str.maketrans("LZ,", "   ")).split("M")[1:]
    return [(np.array(text.split(), float).reshape(-1, 2), True) for text in texts]


def _parse_element(element: Any, view: Any, default_name: str) -> Shape:
    # Multiplying a matrix by its inverse would add rounding error to the coordinates.
    matrix = svgelements.Matrix() if element.transform == view else element.transform * ~view
    values = element.values
    metadata = json.loads(values["attributes"].get(_METADATA, "null"))
    filled = _is_painted(element, "fill") and not isinstance(element, svgelements.SimpleLine)
    outlines = list[np.ndarray]()
    curves = list[np.ndarray]()
    for xy, closed in _parse_polygons(values["attributes"].get(_POINTS, "")) or flatten_path(element):
        is_area = len(xy) > 2 and (closed or filled or np.allclose(xy[0], xy[-1], 0, 1e-6 * np.ptp(xy)))
        transformed = xy @ [[matrix.a, matrix.b], [matrix.c, matrix.d]] + (matrix.e, matrix.f)
        (outlines if is_area else curves).append(transformed)
    if metadata and metadata.get("role") == LANDMARKS:
        return with_metadata(Shape("", [np.array([xy[0] for xy in curves])], roles=[LANDMARKS]), metadata)
    outlines, holes = apply_fill_rule(outlines, values.get("fill-rule") == "evenodd")
    roles = [OUTLINE] * len(outlines) + [CURVE] * len(curves)
    holes = holes + [False] * len(curves)
    shape = Shape(element.id or default_name, outlines + curves, holes, roles, y_down=True)
    return with_metadata(shape, metadata)


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    """Write one shape in solid black, as a stimulus, or several translucently, since they may overlap."""
    sides = np.maximum(spool.high - spool.low, export.extent)
    margin = sides.max() / 50 or 1.0
    box = np.append((spool.low + spool.high - sides) / 2 - margin, sides + 2 * margin)
    image_size = export.render_settings.image_size or _DEFAULT_IMAGE_SIZE
    width, height = (box[2:] / box[2:].max() * image_size).tolist()
    style = f'fill-opacity="0.15" stroke="black" stroke-width="{margin / 12:.3g}"' * (spool.shape_count > 1)
    with path.open("w", encoding="utf-8") as file:
        file.write(
            f'<svg xmlns="{NAMESPACE}" width="{width!r}" height="{height!r}" '
            f'viewBox="{" ".join(map(repr, box.tolist()))}" fill-rule="evenodd" '
            f'stroke-linecap="round" stroke-linejoin="round" {_METADATA}="null" {style}>\n'
        )
        for shape, metadata in iter_export_shapes(spool, y_down=True):
            reject_missing_landmarks(shape)
            escaped_name = escape("".join(c if c.isprintable() else " " for c in shape.name))
            for role, rings in group_rings_by_role(shape).items():
                data = " ".join(_format_path_data(xy, role) for xy in rings)
                thickness = margin / (2 if role == LANDMARKS else 8)
                stroke_attributes = f' fill="none" stroke="black" stroke-width="{thickness:.3g}"'
                attribute = quoteattr(json.dumps(metadata | {"role": role}))
                file.write(
                    f"<path {_METADATA}={attribute}{stroke_attributes * (role != OUTLINE)} "
                    f'd="{data}"><title>{escaped_name}</title></path>\n'
                )
        file.write(f"<!-- {export.signature} -->\n</svg>\n")


def _format_path_data(xy: np.ndarray, role: str) -> str:
    points = format_points(xy, ",").split()
    if role == LANDMARKS:
        return " ".join(f"M{point}h0" for point in points)
    return f"M{' '.join(points)}{'Z' * (role == OUTLINE)}"
