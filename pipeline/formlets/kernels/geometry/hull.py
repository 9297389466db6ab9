"""Convex hulls by Quickhull, and their Feret diameters."""

import math

import numpy as np

from formlets.kernels.geometry.rings import Rings, wrap_index
from formlets.kernels.jit import compile_inline, compile_kernel


def compute_convex_hulls(point_sets: Rings) -> Rings:
    """Return the counter-clockwise convex hull of each set of finite points."""
    counts = np.zeros(len(point_sets), np.int64)
    capacity = point_sets.counts.max(initial=0) + 2
    vertices = np.empty(len(point_sets.xy) + len(point_sets), np.int64)
    scratch = np.empty(capacity, np.int64), np.empty((capacity, 4), np.int64)
    _compute_convex_hulls(point_sets.xy, point_sets.offsets, *scratch, vertices, counts)
    return Rings.from_counts(point_sets.xy.take(vertices[: counts.sum()], axis=0), counts)


def compute_feret_diameters(hulls: Rings) -> np.ndarray:
    """Return the minimum and maximum Feret diameter of each convex hull, of shape (hulls, 2)."""
    diameters = np.empty((len(hulls), 2))
    _compute_feret_diameters(hulls.xy, hulls.offsets, diameters)
    return diameters


@compile_inline
def _is_lexicographically_less(xy: np.ndarray, a: int, b: int) -> bool:
    return xy[a, 0] < xy[b, 0] or (xy[a, 0] == xy[b, 0] and xy[a, 1] < xy[b, 1])


@compile_inline
def _compute_cross_product(xy: np.ndarray, start: int, end: int, point: int) -> float:
    """Return twice the signed triangle area, which is positive if `point` is to the right of the edge."""
    across = (xy[point, 0] - xy[start, 0]) * (xy[end, 1] - xy[start, 1])
    return across - (xy[point, 1] - xy[start, 1]) * (xy[end, 0] - xy[start, 0])


@compile_inline
def _partition_points(xy: np.ndarray, start: int, end: int, indices: np.ndarray, low: int, high: int) -> int:
    """Move the points right of the edge to the front of ``indices[low:high]``. Return their end index."""
    for position in range(low, high):
        point = indices[position]
        if point != start and point != end and _compute_cross_product(xy, start, end, point) > 0:
            indices[position] = indices[low]
            indices[low] = point
            low += 1
    return low


@compile_inline
def _push_edge(stack: np.ndarray, depth: int, start: int, end: int, low: int, high: int) -> int:
    stack[depth, 0] = start
    stack[depth, 1] = end
    stack[depth, 2] = low
    stack[depth, 3] = high
    return depth + 1


@compile_kernel
def _compute_convex_hulls(
    xy: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
    stack: np.ndarray,
    vertices: np.ndarray,
    counts: np.ndarray,
) -> None:
    """Run Quickhull. Each row of `stack` holds an edge and the range of `indices` outside it."""
    vertex_count = 0
    for item in range(len(counts)):
        count = offsets[item + 1] - offsets[item]
        left = offsets[item]
        right = offsets[item]
        for position in range(count):
            point = offsets[item] + position
            indices[position] = point
            if _is_lexicographically_less(xy, point, left):
                left = point
            if _is_lexicographically_less(xy, right, point):
                right = point
        middle = _partition_points(xy, right, left, indices, 0, count)
        depth = _push_edge(stack, 0, right, left, 0, middle)
        stop = _partition_points(xy, left, right, indices, middle, count)
        depth = _push_edge(stack, depth, left, right, middle, stop)
        while depth > 0 and count > 0:
            depth -= 1
            start = stack[depth, 0]
            end = stack[depth, 1]
            low = stack[depth, 2]
            high = stack[depth, 3]
            if low == high:
                vertices[vertex_count] = start
                vertex_count += 1
                counts[item] += 1
                continue
            apex = indices[low]
            height = 0.0
            for position in range(low, high):
                distance = _compute_cross_product(xy, start, end, indices[position])
                if distance > height:
                    height = distance
                    apex = indices[position]
            middle = _partition_points(xy, apex, end, indices, low, high)
            depth = _push_edge(stack, depth, apex, end, low, middle)
            stop = _partition_points(xy, start, apex, indices, middle, high)
            depth = _push_edge(stack, depth, start, apex, middle, stop)


@compile_inline
def _compute_distance(xy: np.ndarray, a: int, b: int) -> float:
    return math.sqrt((xy[a, 0] - xy[b, 0]) ** 2 + (xy[a, 1] - xy[b, 1]) ** 2)


@compile_kernel
def _compute_feret_diameters(xy: np.ndarray, offsets: np.ndarray, out: np.ndarray) -> None:
    """Use rotating calipers: the antipodal vertex advances monotonically with the edge."""
    for item in range(len(out)):
        hull = xy[offsets[item] : offsets[item + 1]]
        count = len(hull)
        min_width = np.inf
        max_width = 0.0
        antipode = 0
        for vertex in range(count):
            if _compute_cross_product(hull, 0, 1, vertex) < _compute_cross_product(hull, 0, 1, antipode):
                antipode = vertex
        for start in range(count):
            end = wrap_index(start + 1, count)
            length = _compute_distance(hull, start, end)
            width = -_compute_cross_product(hull, start, end, antipode)
            for _ in range(count):
                start_distance = _compute_distance(hull, start, antipode)
                end_distance = _compute_distance(hull, end, antipode)
                max_width = max(max_width, start_distance, end_distance)
                next_width = -_compute_cross_product(hull, start, end, wrap_index(antipode + 1, count))
                # The tolerance lets the antipode advance along a side that is parallel to the edge.
                if next_width < width * (1 - 1e-12):
                    break
                width = max(width, next_width)
                antipode = wrap_index(antipode + 1, count)
            min_width = min(min_width, width / length) if length > 0 else min_width
        out[item, 0] = min(min_width, max_width)
        out[item, 1] = max_width
