"""Detect whether a JSON file is COCO, GeoJSON or LabelMe, and parse LabelMe's annotations of one image."""

import base64
import io
import json
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from formlets.core.errors import FormatError
from formlets.core.labels import format_label_value
from formlets.core.options import ReadOptions
from formlets.core.shapes import CURVE, LANDMARKS, OUTLINE, Shape, Shapes
from formlets.core.spool import Spool
from formlets.io.formats import coco, geojson
from formlets.io.formats.annotation_selection import join_parts, select_shapes, with_image_size
from formlets.io.formats.export_signature import ExportSettings
from formlets.io.formats.limits import check_unpacked_size
from formlets.io.images.tracing import trace_mask
from formlets.io.tables.text import open_text
from formlets.kernels.geometry.rings import make_ellipse

_ROLES = {"line": CURVE, "linestrip": CURVE, "point": LANDMARKS, "points": LANDMARKS}


def read_shapes(path: Path, options: ReadOptions) -> Iterator[Shapes]:
    check_unpacked_size(4 * path.stat().st_size)
    with open_text(path, options) as text:
        try:
            document = json.load(text)
        except json.JSONDecodeError as error:
            raise FormatError(f"is truncated or is not JSON: {error.msg} (line {error.lineno}).") from None
    first = document[0] if isinstance(document, list) and document else document
    keys = first.keys() if isinstance(first, dict) else set()
    if "data" in keys and keys & {"annotations", "predictions", "completions"}:
        raise FormatError("holds Label Studio tasks in its native format. Export them as COCO.")
    if keys & {"annotations", "segmentation"}:
        yield from coco.parse_document(document, options).blocks()
    elif keys & {"features", "geometry", "geometries", "coordinates"}:
        yield from geojson.parse_document(document, options).blocks()
    elif "shapes" in keys:
        yield _parse_labelme(document, options)
    else:
        raise FormatError("is JSON, but not COCO, LabelMe or GeoJSON.")


def write_shapes(spool: Spool, path: Path, export: ExportSettings) -> None:
    writer = geojson if path.name.lower().endswith((".geojson", ".geo.json")) else coco
    writer.write_shapes(spool, path, export)


def _parse_labelme(document: dict[str, Any], options: ReadOptions) -> Shapes:
    """Return the shapes of a document. Entries with the same `label` and `group_id` form one shape."""
    groups: dict[Any, list[Shape]] = {}
    for number, entry in enumerate(document["shapes"]):
        name = format_label_value(entry.get("label"))
        group = entry.get("group_id")
        try:
            shape = _parse_entry(name, entry, options)
        except (ValueError, TypeError, KeyError, OSError) as error:
            shape = Shape(name, [], message=f"is an invalid {entry.get('shape_type')} ({error}).")
        labels = {"category": name, "image": document.get("imagePath"), "group": group}
        labels = {label: format_label_value(value) for label, value in labels.items() if value is not None}
        key = number if group is None else (name, format_label_value(group), *shape.roles[:1])
        groups.setdefault(key, []).append(replace(shape, labels=labels, y_down=True))
    size = document.get("imageWidth"), document.get("imageHeight")
    return select_shapes((with_image_size(_join_group(parts), *size) for parts in groups.values()), options)


def _parse_entry(name: str, entry: dict[str, Any], options: ReadOptions) -> Shape:
    kind = entry.get("shape_type") or "polygon"
    xy = np.array(entry["points"], float).reshape(-1, 2)
    if kind == "mask":
        from formlets.io.images.pillow_files import open_image

        mask = np.asarray(open_image(io.BytesIO(base64.b64decode(entry["mask"]))).convert("L")) > 0
        return trace_mask(name, mask, tuple(np.trunc(xy.min(axis=0))), options)
    if kind == "circle":
        centre, rim = xy
        xy = make_ellipse(centre, np.hypot(*(rim - centre)))
    elif kind == "rectangle" and len(xy) == 2:
        xy = np.c_[xy[[0, 1, 1, 0], 0], xy[[0, 0, 1, 1], 1]]
    return Shape(name, [xy], [False], [_ROLES.get(kind, OUTLINE)])


def _join_group(parts: list[Shape]) -> Shape:
    shape = join_parts(parts)
    if set(shape.roles) != {LANDMARKS}:
        return shape
    return replace(shape, rings=[np.concatenate(shape.rings)], holes=[False], roles=[LANDMARKS])
