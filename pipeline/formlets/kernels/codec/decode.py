"""Decode a code to a ring that is simple in the input's coordinates."""

from collections.abc import Callable

import numpy as np

from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.trace import evaluate_curves, trace_curve
from formlets.kernels.geometry.normalisation import from_plane
from formlets.kernels.geometry.self_intersections import (
    find_self_intersections,
    is_simple,
    mask_distinct_vertices,
    remove_self_intersections,
)

_MAX_SUBDIVISIONS = 12


def decode_ring(basis: Basis, code: np.ndarray, frame: np.ndarray, tolerance: float) -> np.ndarray:
    """Sample a code's curve to `tolerance` in the code's plane, and subdivide chords that intersect."""
    return build_ring_in_frame(basis, code, frame, *trace_curve(basis, code, tolerance))


def build_ring_in_frame(
    basis: Basis, code: np.ndarray, frame: np.ndarray, t: np.ndarray, xy: np.ndarray
) -> np.ndarray:
    """Transform the traced points `xy` by `frame`, and return a ring that is simple in those coordinates."""
    return build_simple_ring(
        t, from_plane(xy, frame), lambda t: from_plane(evaluate_curves(basis, code, t), frame)
    )


def build_simple_ring(
    t: np.ndarray, ring: np.ndarray, curve: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return a simple ring from the points of `curve` at `t` (in turns), by subdividing intersecting chords.

    The curve never self-intersects, but two arcs can be closer than floating-point resolution. In that
    case the intersecting chords are reconnected instead, which moves no vertex.
    """
    coarse = ring
    for _ in range(_MAX_SUBDIVISIONS):
        is_distinct = mask_distinct_vertices(ring)
        if not is_distinct.all():
            t = t[is_distinct]
            ring = ring[is_distinct]
        if is_simple(ring):
            return ring
        if not 3 <= len(ring) <= 4 * len(coarse):
            break
        edges = np.unique(find_self_intersections(ring))
        midpoints = (t[edges] + np.append(t, t[0] + 1)[edges + 1]) / 2
        t = np.insert(t, edges + 1, midpoints)
        ring = np.insert(ring, edges + 1, curve(midpoints), axis=0)
    return remove_self_intersections(coarse)
