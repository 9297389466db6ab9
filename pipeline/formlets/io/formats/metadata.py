"""Round-trip shapes through formats that have a fixed y direction and no fields for labels.

A shape's metadata is a small dict stored in an otherwise unused field. Other programs ignore it and show the
shape upright; formlets uses it to restore the name, labels and coordinates.
"""

import functools
import json
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from formlets.core.calibration import get_pixel_size
from formlets.core.errors import FormatError
from formlets.core.labels import format_label_value
from formlets.core.shapes import OUTLINE, Shape
from formlets.core.spool import Spool
from formlets.kernels.geometry.self_intersections import repair_rounded_rings

METADATA_KEY = "formlets"


def count_outlines(shape: Shape) -> int:
    """Count the outline rings (parts and holes) of a cleaned shape. They precede curves and landmarks."""
    return list(shape.roles).count(OUTLINE)


def group_rings_by_role(shape: Shape) -> dict[str, list[np.ndarray]]:
    """Group a shape's rings by role, with the roles in the order of their first appearance."""
    groups: dict[str, list[np.ndarray]] = {}
    for ring, role in zip(shape.rings, shape.roles, strict=True):
        groups.setdefault(role, []).append(ring)
    return groups


def build_shape_metadata(shape: Shape) -> dict[str, Any]:
    """Return the attributes of `shape` that file formats do not preserve."""
    labels = {label: value for label, value in shape.labels.items() if format_label_value(value)}
    return {"name": shape.name, "labels": labels, "unit": shape.unit, "y_down": bool(shape.y_down)}


def iter_export_shapes(
    spool: Spool, y_down: bool, in_pixels: bool = False
) -> Iterator[tuple[Shape, dict[str, Any]]]:
    """Yield each shape, converted to the y direction `y_down`, with its metadata.

    Mirroring preserves the overall bounding box. With `in_pixels`, calibrated coordinates are converted
    back to pixels.
    """
    axis = float(spool.low[1] + spool.high[1])
    for shape in spool.iter_shapes():
        metadata = build_shape_metadata(shape)
        if shape.y_down != y_down:
            shape = map_coordinates(shape, lambda xy: xy * (1, -1) + (0, axis))
            metadata["mirror"] = axis
        if in_pixels and (size := get_pixel_size(shape)):
            metadata["pixel"] = [size.width, size.height]
            shape = map_coordinates(shape, functools.partial(np.multiply, 1 / np.array(metadata["pixel"])))
        yield shape, metadata


def map_coordinates(
    shape: Shape, transform: Callable[[np.ndarray], np.ndarray], dtype: type = np.float64
) -> Shape:
    """Apply `transform` to the rings of a cleaned shape and round them to `dtype`, preserving validity."""
    count = count_outlines(shape)
    rings = [transform(ring).astype(dtype).astype(float) for ring in shape.rings]
    outlines = repair_rounded_rings(rings[:count], shape.parents[:count], dtype)
    return replace(shape, rings=outlines + rings[count:])


def with_metadata(shape: Shape, metadata: Any, name: str = "") -> Shape:
    """Invert `iter_export_shapes`. `metadata` is a dict, JSON text, or empty.

    Other programs edit the format's native fields but not the metadata, so `name` and the labels and unit
    of `shape` take precedence over it.
    """
    if not metadata:
        return shape
    metadata = json.loads(metadata) if isinstance(metadata, str) else metadata
    rings = [ring * metadata["pixel"] for ring in shape.rings] if "pixel" in metadata else shape.rings
    if "mirror" in metadata:
        rings = [ring * (1, -1) + (0, metadata["mirror"]) for ring in rings]
    stored_name = str(metadata["name"])
    return replace(
        shape,
        rings=rings,
        # Line-based formats do not preserve whitespace, so ignore it when comparing names.
        name=name if name and name.split() != stored_name.split() else stored_name,
        labels=dict(metadata["labels"]) | dict(shape.labels),
        id="",
        unit=shape.unit or str(metadata["unit"]),
        y_down=bool(metadata["y_down"]),
    )


def reject_missing_landmarks(shape: Shape) -> None:
    """Raise `FormatError` if `shape` has missing landmarks, for formats that cannot represent NaN."""
    if any(np.isnan(ring).any() for ring in shape.rings):
        raise FormatError(f"cannot hold the missing landmarks of {shape.name!r}. Write .tps or .csv instead.")
