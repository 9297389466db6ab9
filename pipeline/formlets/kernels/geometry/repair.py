"""Validate rings, and convert them to valid polygons by repair or by a fill rule."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import shapely

from formlets.kernels.geometry.curve_heuristics import count_crossings, is_sorted_by_axis
from formlets.kernels.geometry.normalisation import to_canonical_order
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.simplicity_precheck import compute_roundness_if_simple

SLIVER_AREA_FRACTION = 0.005
"""Parts and holes that a repair creates are dropped below this fraction of the shape's area."""
MAX_COORDINATE = 1e100
MISSING_COORDINATE = "has a missing (NaN) or infinite coordinate"
_MIN_ROUNDNESS = 1e-9
_MIN_AREA_RATIO = 0.999
_GRID_BITS = 38
_MAX_LONG_EDGES = 150


class UnusableShapeError(ValueError):
    """A shape is degenerate. The message is a predicate, to which callers prefix the shape's name."""


class RepairedShape(NamedTuple):
    """A valid shape: its rings, largest first; each hole's parent index, else −1; and repair flags."""

    rings: list[np.ndarray]
    parents: list[int]
    flags: list[str]


def drop_repeated_points(rings: Rings, ring_mask: np.ndarray) -> Rings:
    """Drop consecutive duplicate points and the closing point from the rings in `ring_mask`."""
    z = rings.xy.view(complex)[:, 0]
    counts = rings.counts
    is_repeat = np.zeros(len(z), bool)
    is_repeat[:-1] = z[:-1] == z[1:]
    first = rings.offsets[:-1][counts > 0]
    last = rings.offsets[1:][counts > 0] - 1
    is_repeat[last] = (z[last] == z[first]) & (last > first)
    if not ring_mask.all():
        is_repeat &= np.repeat(ring_mask, counts)
    dropped = np.flatnonzero(is_repeat)
    if not len(dropped):
        return rings
    return Rings(rings.xy[~is_repeat], rings.offsets - np.searchsorted(dropped, rings.offsets))


def are_valid_rings(rings: Rings) -> np.ndarray:
    """Return a mask of the rings that are finite, simple and enclose an area."""
    is_valid = rings.counts >= 3
    if not -MAX_COORDINATE < rings.xy.min(initial=0) <= rings.xy.max(initial=0) < MAX_COORDINATE:
        out_of_range = np.flatnonzero(~(np.abs(rings.xy) < MAX_COORDINATE).all(axis=1))
        is_valid[np.searchsorted(rings.offsets, out_of_range, side="right") - 1] = False
    needs_exact_test = is_valid & ~(compute_roundness_if_simple(rings) > 2 * _MIN_ROUNDNESS)
    if needs_exact_test.any():
        unchecked = rings.take(np.flatnonzero(needs_exact_test))
        ring_indices = np.repeat(np.arange(len(unchecked)), unchecked.counts)
        lines = shapely.linearrings(unchecked.xy, indices=ring_indices)
        is_valid[needs_exact_test] = shapely.is_simple(lines) & _have_area(shapely.polygons(lines))
    return is_valid


def _have_area(polygons: np.ndarray) -> np.ndarray:
    min_area = np.maximum(_MIN_ROUNDNESS * shapely.length(polygons) ** 2, MAX_COORDINATE**-2)
    return shapely.area(polygons) > min_area


def extract_polygons(geometry: shapely.Geometry) -> list[shapely.Polygon]:
    """Return the polygons of an overlay's result, largest outer ring first."""
    parts = [p for p in shapely.get_parts(shapely.get_parts(geometry)) if p.geom_type == "Polygon" and p.area]
    return sorted(parts, key=lambda part: -shapely.Polygon(part.exterior).area)


def get_ring_vertices(ring: shapely.LinearRing) -> np.ndarray:
    return shapely.get_coordinates(ring)[:-1]


def infer_holes(rings: Sequence[np.ndarray]) -> list[bool]:
    """Return for each ring whether it lies inside an odd number of the others, and so is a hole."""
    return (np.bincount(find_containment_pairs(rings)[1], minlength=len(rings)) % 2 == 1).tolist()


def find_containment_pairs(rings: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Return the outer and inner ring indices of every pair in which one ring contains the other."""
    if len(rings) < 2:
        return np.empty(0, int), np.empty(0, int)
    regions = np.array([_build_enclosed_region(ring) for ring in rings])
    outer, inner = shapely.STRtree(regions).query(regions, predicate="contains")
    smaller = shapely.area(regions)[inner] < shapely.area(regions)[outer]
    return outer[smaller], inner[smaller]


def repair_shape(rings: Sequence[np.ndarray], holes: Sequence[bool]) -> RepairedShape:
    """Assemble one shape's rings into a valid polygon. A shape that is already valid keeps its vertices.

    Otherwise the result is the area that the rings enclose, minus the holes: a figure of eight
    becomes two parts, and a zero-width spike is removed.

    Raises
    ------
    UnusableShapeError
        If a coordinate is missing, or the enclosed area is zero.
    """
    points = np.concatenate(rings)
    if not np.isfinite(points).all():
        first = np.flatnonzero(~np.isfinite(points).all(axis=1))[0] + 1
        raise UnusableShapeError(
            f"{MISSING_COORDINATE} at point {first}. Drop the point, or use `formlets complete`."
        )
    if np.abs(points).max(initial=0) >= MAX_COORDINATE:
        raise UnusableShapeError(f"has a coordinate beyond the limit of {MAX_COORDINATE:g}.")
    if are_valid_rings(Rings.from_arrays(rings)).all() and (shape := _order_rings_if_valid(rings, holes)):
        return shape
    if (count := len(np.unique(points, axis=0))) < 3:
        raise UnusableShapeError(f"has {count} distinct point{'s' * (count != 1)}; at least 3 are needed.")

    # Repair time is proportional to the number of crossings, and unordered points have millions.
    edge_lengths = np.concatenate([np.hypot(*np.diff(ring, axis=0).T) for ring in rings])
    threshold = np.hypot(*np.ptp(points, axis=0)) / 10
    long_edge_count = (edge_lengths > threshold).sum()
    if long_edge_count > _MAX_LONG_EDGES or any(_is_unordered(ring, threshold) for ring in rings):
        raise UnusableShapeError(
            "crosses itself all over, as points in no order do. "
            "They must be listed in order along the outline."
        )

    combined_region = _combine_regions([_build_enclosed_region(ring) for ring in rings], holes)
    min_area = SLIVER_AREA_FRACTION * combined_region.area
    result = RepairedShape([], [], ["repaired"])
    # Only rings that the repair created can be slivers. Small input rings are kept.
    input_keys = {_build_ring_key(ring) for ring in rings if len(ring) >= 3}
    for part_index, part in enumerate(extract_polygons(combined_region)):
        parent = -1
        for ring in (part.exterior, *sorted(part.interiors, key=lambda hole: -shapely.Polygon(hole).area)):
            region = shapely.Polygon(ring)
            xy = get_ring_vertices(ring)
            is_largest = part_index == parent + 1 == 0
            if _have_area(region) and (
                region.area >= min_area or is_largest or _build_ring_key(xy) in input_keys
            ):
                result.rings.append(xy)
                result.parents.append(parent)
                parent = len(result.rings) - 1 if parent < 0 else parent
            else:
                result.flags[1:] = ["slivers"]
                if parent < 0:
                    break
    if not result.rings:
        raise UnusableShapeError("has zero area: its points lie on a line, or its holes cover it.")
    return result


def _is_unordered(ring: np.ndarray, long_edge_threshold: float) -> bool:
    """Return whether the points are in raster order, or their long edges cross each other many times."""
    long_edges = np.flatnonzero(np.hypot(*(np.roll(ring, -1, axis=0) - ring).T) > long_edge_threshold)
    if len(long_edges) >= 4 and is_sorted_by_axis(ring) and not are_valid_rings(Rings.from_arrays([ring]))[0]:
        return True
    return len(long_edges) >= 8 and count_crossings(ring, long_edges) >= max(len(long_edges) / 2, 8)


def _build_ring_key(ring: np.ndarray) -> bytes:
    return to_canonical_order(Rings.from_arrays([ring])).xy.tobytes()


def _build_enclosed_region(ring: np.ndarray) -> shapely.Geometry:
    """Return the region that a ring encloses, independently of its start and direction."""
    if len(ring) < 3 or not np.isfinite(ring).all():
        return shapely.Polygon()
    ring = to_canonical_order(Rings.from_arrays([ring])).xy
    polygon = shapely.Polygon(ring)
    try:
        region = shapely.make_valid(polygon, method="structure", keep_collapsed=False)
    except shapely.errors.GEOSException:
        region = shapely.Polygon()
    area = region.area if region.is_valid else -1
    if area >= _MIN_AREA_RATIO * polygon.area:
        return region
    # GEOS may fail or lose a part where two edges overlap to within rounding error. Snapping to a grid
    # prevents that.
    grid_size = 2.0 ** (math.frexp(np.abs(ring).max())[1] - _GRID_BITS)
    faces, windings = compute_face_windings([ring], grid_size)
    snapped = shapely.union_all(faces[windings != 0], grid_size=grid_size)
    return region if area >= _MIN_AREA_RATIO * snapped.area else shapely.set_precision(snapped, 0)


def _combine_regions(regions: list[shapely.Geometry], holes: Sequence[bool]) -> shapely.Geometry:
    """Add parts and subtract holes in order of decreasing area, so that a part inside a hole is kept."""
    combined_region = shapely.Polygon()
    order = np.lexsort((holes, -shapely.area(regions)))
    for is_hole, indices in itertools.groupby(order, key=lambda i: holes[i]):
        combine = shapely.difference if is_hole else shapely.union
        combined_region = combine(combined_region, shapely.union_all([regions[i] for i in indices]))
    return combined_region


def _order_rings_if_valid(rings: Sequence[np.ndarray], holes: Sequence[bool]) -> RepairedShape | None:
    """Order simple rings as parts followed by their holes. Return None if the polygon is invalid."""
    regions = np.array([shapely.Polygon(ring) for ring in rings])
    order = np.argsort(-shapely.area(regions), kind="stable")
    holes_by_shell: dict[int, list[int]] = {i: [] for i in order if not holes[i]}
    shells = np.array(list(holes_by_shell), int)
    tree = shapely.STRtree(regions[shells])
    for i in order:
        if holes[i]:
            enclosing_shells = tree.query(regions[i], predicate="within")
            if not len(enclosing_shells):
                return None
            holes_by_shell[shells[enclosing_shells.max()]].append(i)
    parts = [shapely.Polygon(rings[i], [rings[j] for j in inner]) for i, inner in holes_by_shell.items()]
    if not shapely.MultiPolygon(parts).is_valid:
        return None
    result = RepairedShape([], [], [])
    for i, hole_indices in holes_by_shell.items():
        result.parents.extend([-1, *[len(result.rings)] * len(hole_indices)])
        result.rings.extend(rings[j] for j in (i, *hole_indices))
    return result


def compute_face_windings(
    rings: list[np.ndarray], grid_size: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the faces as polygons, and their winding numbers. With `grid_size`, vertices snap to a grid."""
    lines = shapely.union_all([shapely.linearrings(ring) for ring in rings], grid_size=grid_size)
    faces = shapely.get_parts(shapely.polygonize([lines]))
    starts = np.concatenate(rings)
    ends = np.concatenate([np.roll(ring, -1, axis=0) for ring in rings])
    windings = np.zeros(len(faces))
    for index, point in enumerate(shapely.get_coordinates(shapely.point_on_surface(faces))):
        crossing_signs = (ends[:, 1] > point[1]).astype(int) - (starts[:, 1] > point[1])
        (ax, ay), (bx, by) = ((xy[crossing_signs != 0] - point).T for xy in (starts, ends))
        crossing_signs = crossing_signs[crossing_signs != 0]
        windings[index] = crossing_signs[np.sign(ax * by - ay * bx) == crossing_signs].sum()
    return faces, windings


def apply_fill_rule(rings: list[np.ndarray], even_odd: bool) -> tuple[list[np.ndarray], list[bool]]:
    """Return the rings that bound the region filled by the even-odd or non-zero rule, and the hole flags."""
    if not rings or (len(rings) == 1 and not even_odd):
        return rings, [False] * len(rings)
    lines = [shapely.linearrings(ring) for ring in rings]
    if not shapely.multilinestrings(lines).is_simple and (filled := _fill_faces(rings, even_odd))[0]:
        return filled
    orientations = np.array([1 if even_odd or shapely.is_ccw(line) else -1 for line in lines])
    outer, inner = find_containment_pairs(rings)
    outer_windings = np.bincount(inner, orientations[outer], len(rings))
    is_filled_outside = _is_filled(outer_windings, even_odd)
    indices = np.flatnonzero(is_filled_outside != _is_filled(outer_windings + orientations, even_odd))
    return [rings[i] for i in indices], is_filled_outside[indices].tolist()


def _is_filled(winding: np.ndarray, even_odd: bool) -> np.ndarray:
    return (winding % 2 if even_odd else winding) != 0


def _fill_faces(rings: list[np.ndarray], even_odd: bool) -> tuple[list[np.ndarray], list[bool]]:
    faces, windings = compute_face_windings(rings)
    filled_parts = extract_polygons(shapely.union_all(faces[_is_filled(windings, even_odd)]))
    # Paths that only touch produce faces of near-zero area.
    min_area = 1e-9 * sum(part.area for part in filled_parts)
    boundaries = [
        (get_ring_vertices(ring), index > 0)
        for part in filled_parts
        for index, ring in enumerate(shapely.get_rings(part))
        if shapely.Polygon(ring).area > min_area
    ]
    return [xy for xy, _ in boundaries], [is_hole for _, is_hole in boundaries]
