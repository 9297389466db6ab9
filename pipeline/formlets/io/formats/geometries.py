"""Convert GeoJSON and Shapely geometries to shapes."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import shapely

from formlets.core.labels import compute_merge_order
from formlets.core.shapes import CURVE, LANDMARKS, OUTLINE, Shape, Shapes
from formlets.io.formats.limits import check_depth
from formlets.kernels.geometry.rings import Rings


def build_shape_from_geometry(name: str, geometry: Any) -> Shape:
    """Convert polygons and closed lines to outlines, open lines to curves, and points to landmarks."""
    try:
        parts = list(_iter_rings(getattr(geometry, "__geo_interface__", geometry), 0))
    except (ValueError, TypeError, KeyError, IndexError) as error:
        return Shape(name, [], message=f"has an invalid geometry ({error}).")
    parts.sort(key=lambda part: part[2] != OUTLINE)
    rings = [xy for xy, _, _ in parts]
    return Shape(name, rings, [hole for _, hole, _ in parts], [role for _, _, role in parts])


def _iter_rings(geometry: Any, depth: int) -> Iterator[tuple[np.ndarray, bool, str]]:
    """Yield each ring, whether it is a hole, and its role."""
    check_depth(depth)
    if geometry is None:
        return
    kind = geometry["type"]
    if kind == "GeometryCollection":
        yield from (part for member in geometry["geometries"] for part in _iter_rings(member, depth + 1))
        return
    members = geometry["coordinates"] if kind.startswith("Multi") else [geometry["coordinates"]]
    if kind.endswith("Point"):
        yield _extract_xy(members), False, LANDMARKS
        return
    for member in members:
        if kind.endswith("Polygon"):
            yield from ((_extract_xy(ring), index > 0, OUTLINE) for index, ring in enumerate(member))
        else:
            xy = _extract_xy(member)
            yield xy, False, OUTLINE if len(xy) > 3 and (xy[0] == xy[-1]).all() else CURVE


def _extract_xy(positions: Sequence[Any]) -> np.ndarray:
    """Return the x and y of GeoJSON's positions, without any altitudes."""
    return np.array(positions, float)[:, [0, 1]] if len(positions) else np.empty((0, 2))


def build_shapes_from_geometries(geometries: np.ndarray) -> Shapes:
    """Return an unnamed shape per Shapely geometry. A missing or empty geometry gives a failed shape."""
    is_polygon = np.isin(shapely.get_type_id(geometries), (3, 6)) & ~shapely.is_empty(geometries)
    parts, part_owners = shapely.get_parts(geometries[is_polygon], return_index=True)
    lines, ring_parts = shapely.get_rings(parts, return_index=True)
    polygons = Shapes.build(
        Rings.from_counts(shapely.get_coordinates(lines), shapely.get_num_coordinates(lines)),
        np.bincount(part_owners[ring_parts], minlength=is_polygon.sum()),
        holes=np.diff(ring_parts, prepend=-1) == 0,
    )
    if is_polygon.all():
        return polygons
    others = (
        Shape("", [], message="has no geometry.")
        if item is None or item.is_empty
        else build_shape_from_geometry("", item)
        for item in geometries[~is_polygon]
    )
    return Shapes.concat([polygons, Shapes.of(others)])[compute_merge_order(is_polygon)]
