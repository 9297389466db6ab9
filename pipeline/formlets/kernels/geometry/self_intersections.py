"""Keep polygons valid when sampling, rounding or independent coding makes their rings intersect."""

from collections.abc import Sequence

import numpy as np
import shapely
from shapely import affinity

from formlets.kernels.geometry.repair import UnusableShapeError, extract_polygons, get_ring_vertices
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.geometry.simplicity_precheck import compute_roundness_if_simple
from formlets.kernels.linalg import as_kernel_array


def is_simple(ring: np.ndarray) -> bool:
    if compute_roundness_if_simple(Rings(as_kernel_array(ring, float), np.array([0, len(ring)])))[0] > 1e-9:
        return True
    return len(ring) >= 3 and bool(shapely.is_simple(shapely.linearrings(ring)))


def mask_distinct_vertices(ring: np.ndarray) -> np.ndarray:
    """Return a mask of the vertices that differ from the next."""
    z = np.ascontiguousarray(ring, float).view(complex)[:, 0]
    return z != np.concatenate([z[1:], z[:1]])


def find_self_intersections(ring: np.ndarray) -> np.ndarray:
    """Return the index pairs i < j, of shape (pairs, 2), of edges that make the ring non-simple.

    Edge i starts at vertex i.
    """
    edges = shapely.linestrings(np.stack([ring, np.roll(ring, -1, axis=0)], axis=1))
    i, j = shapely.STRtree(edges).query(edges, predicate="intersects")
    is_adjacent = (j - i == 1) | (j - i == len(ring) - 1)
    is_intersection = (i < j) & ~is_adjacent
    # Adjacent edges share more than a vertex only if they are antiparallel.
    steps = np.diff(z := ring @ [1, 1j], append=z[0])
    needs_test = is_adjacent & (np.abs(np.angle(-steps[i] * steps[j].conj())) < 0.1)
    is_intersection[needs_test] = ~shapely.touches(edges[i[needs_test]], edges[j[needs_test]])
    return np.stack([i[is_intersection], j[is_intersection]], axis=1)


def remove_self_intersections(ring: np.ndarray) -> np.ndarray:
    """Return a simple ring through nearly all of the same vertices.

    Crossing edges are reconnected by a 2-opt move, which shortens the ring. Where edges only touch, a
    vertex is dropped. Each iteration therefore makes progress.
    """
    while True:
        ring = ring[mask_distinct_vertices(ring)]
        if len(ring) < 3:
            raise UnusableShapeError("is too small for the precision of its coordinates.")
        if is_simple(ring):
            return ring
        z = np.append(ring, ring[:1], axis=0).astype(float).view(complex)[:, 0]
        pairs = find_self_intersections(ring)
        keep_mask = np.ones(len(ring), bool)
        is_unmodified = np.ones(len(z), bool)
        for i, j in pairs[np.argsort(pairs[:, 1] - pairs[:, 0], kind="stable")]:
            if not (is_unmodified[i] and is_unmodified[j]):
                continue
            is_unmodified[i : j + 1] = False
            a, b, c, d = z[[i, i + 1, j, j + 1]]
            if abs(a - c) + abs(b - d) < (1 - 1e-12) * (abs(a - b) + abs(c - d)):
                ring[i + 1 : j + 1] = ring[j:i:-1].copy()
                keep_mask[i + 1 : j + 1] = keep_mask[j:i:-1].copy()
            else:
                ends = np.array([i, i + 1, j, j + 1]) % len(ring)
                before = z[(ends - 1) % len(ring)] - z[ends]
                after = z[ends + 1] - z[ends]
                keep_mask[ends[np.argmin(np.abs(before) + np.abs(after) - np.abs(after - before))]] = False
        ring = ring[keep_mask]


def smooth_until_simple(ring: np.ndarray) -> np.ndarray:
    """Apply increasingly wide Gaussian filters until the ring is simple. A simple ring is unchanged."""
    from scipy import ndimage

    smoothed = ring
    width = 0.5
    while not is_simple(smoothed) and width < len(ring):
        smoothed = ndimage.gaussian_filter1d(ring, width, axis=0, mode="wrap")
        width *= 1.3
    return smoothed


def build_polygon(
    rings: Sequence[np.ndarray], parents: Sequence[int]
) -> shapely.Polygon | shapely.MultiPolygon:
    """Build a polygon from rings. `parents` has the ring index of each hole's part, and −1 for a part."""
    if len(rings) == 1:
        return shapely.polygons(rings[0])
    holes: dict[int, list[np.ndarray]] = {i: [] for i, parent in enumerate(parents) if parent < 0}
    for ring, parent in zip(rings, parents, strict=True):
        if parent >= 0:
            holes[parent].append(ring)
    parts = [shapely.Polygon(rings[i], inside) for i, inside in holes.items()]
    return parts[0] if len(parts) == 1 else shapely.MultiPolygon(parts)


def resolve_ring_overlaps(
    rings: Sequence[np.ndarray], parents: Sequence[int], gap: float
) -> list[np.ndarray]:
    """Trim simple rings into a valid shape. Each is clipped against the earlier ones, with margin `gap`."""
    if len(rings) == 1 or build_polygon(rings, parents).is_valid:
        return list(rings)
    regions = np.array([shapely.polygons(ring) for ring in rings])
    bounds = shapely.bounds(regions)
    extent = np.ptp(bounds.reshape(-1, 2), axis=0).max()
    outer_box = shapely.box(*shapely.total_bounds(regions)).buffer(extent, join_style="mitre")
    adjusted_rings = list(rings)
    parent_indices = np.asarray(parents)
    for index, parent in enumerate(parents):
        # Only nearby rings constrain this one. The window grows until it has enough free area.
        margin = 8 * gap + np.ptp(rings[index], axis=0).max()
        while True:
            window = bounds[index] + [-margin, -margin, margin, margin]
            is_near = ((bounds[:index, :2] <= window[2:]) & (bounds[:index, 2:] >= window[:2])).all(axis=1)
            container = outer_box if parent < 0 else regions[parent]
            siblings = np.flatnonzero(is_near & (parent_indices[:index] == parent))
            shapely.prepare(container)
            is_disjoint = shapely.disjoint(regions[siblings], regions[index]).all()
            if is_disjoint and container.contains_properly(regions[index]):
                break
            occupied = [_subtract_holes(regions, parent_indices[:index], int(i)) for i in siblings]
            free_region = container.intersection(shapely.box(*window)).difference(shapely.union_all(occupied))
            if free_region.area > regions[index].area or margin > 2 * extent:
                regions[index] = _fit_into_region(regions[index], free_region, gap)
                bounds[index] = regions[index].bounds
                adjusted_rings[index] = get_ring_vertices(regions[index].exterior)
                break
            margin *= 4
    return adjusted_rings


def _subtract_holes(regions: np.ndarray, parent_indices: np.ndarray, part: int) -> shapely.Geometry:
    """Return the region of `part` minus its holes, which may contain other parts."""
    return regions[part].difference(shapely.union_all(regions[np.flatnonzero(parent_indices == part)]))


def repair_rounded_rings(rings: list[np.ndarray], parents: Sequence[int], dtype: type) -> list[np.ndarray]:
    """Repair a shape that became invalid when its coordinates were rounded to `dtype`."""
    for attempt in range(8):
        if not rings or build_polygon(rings, parents).is_valid:
            return rings
        gap = 4**attempt * np.finfo(dtype).eps * max(np.abs(ring).max() for ring in rings)
        separated = resolve_ring_overlaps([remove_self_intersections(ring) for ring in rings], parents, gap)
        rings = [remove_self_intersections(ring.astype(dtype).astype(float)) for ring in separated]
    raise UnusableShapeError("is too small for the precision of its coordinates.")


def _fit_into_region(region: shapely.Polygon, free_region: shapely.Geometry, gap: float) -> shapely.Polygon:
    """Clip `region` to `free_region`. If too little would remain, shrink it and move it inside instead."""
    if free_region.contains_properly(region):
        return region
    nearby = free_region.intersection(shapely.box(*region.bounds).buffer(4 * gap, join_style="mitre"))
    pieces = extract_polygons(region.intersection(nearby.buffer(-gap, join_style="mitre")))
    if pieces and not pieces[0].interiors and pieces[0].area > region.area / 4:
        return pieces[0]
    centre = shapely.minimum_bounding_circle(region).centroid
    radius = shapely.minimum_bounding_radius(region)
    for scale in 0.5 ** np.arange(40):
        valid_centres = free_region.buffer(-1.1 * scale * radius)
        if not valid_centres.is_empty:
            start, end = shapely.get_coordinates(shapely.shortest_line(centre, valid_centres))
            moved = affinity.translate(affinity.scale(region, scale, scale, origin=centre), *(end - start))
            return shapely.Polygon(remove_self_intersections(get_ring_vertices(moved.exterior)))
    raise UnusableShapeError("has a hole that does not fit inside its outline.")
