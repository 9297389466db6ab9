"""Infer whether point lists are outlines, open curves or landmarks, if the file does not specify it."""

import numpy as np

from formlets.core.shapes import CURVE, OUTLINE, Shapes
from formlets.kernels.geometry.curve_heuristics import (
    count_crossings,
    has_sharp_reversal,
    is_open,
    is_ordered_contour,
    is_sorted_by_axis,
)
from formlets.kernels.geometry.repair import are_valid_rings
from formlets.kernels.geometry.rings import Rings, make_subsample_slice
from formlets.kernels.geometry.self_intersections import mask_distinct_vertices

_MAX_LANDMARKS = 100
_MAX_SPARSE_POINTS = 20
"""Up to this point count, outlines are indistinguishable from landmarks even if evenly spaced."""


def may_be_landmarks(shapes: Shapes) -> bool:
    """Return whether all shapes are single rings of equal length, too sparse to be traced outlines."""
    counts = shapes.rings.counts
    is_stack = len(shapes) == len(counts) > 0 and not np.ptp(counts)
    if not (is_stack and 3 <= counts[0] <= _MAX_LANDMARKS):
        return False
    sample = _select_finite_rings(shapes.rings, np.arange(len(counts))[make_subsample_slice(len(counts), 16)])
    return counts[0] <= _MAX_SPARSE_POINTS or 2 * sum(map(is_ordered_contour, sample)) < len(sample)


def are_landmarks(shapes: Shapes) -> bool:
    """Return whether `may_be_landmarks` holds and some of the point lists self-intersect as polygons.

    A few self-intersecting quadrilaterals, or a single small polygon, are treated as invalid outlines.
    """
    if not may_be_landmarks(shapes):
        return False
    count = shapes.rings.counts[0]
    invalid_rings = _select_finite_rings(shapes.rings, np.flatnonzero(~are_valid_rings(shapes.rings))[:64])
    crossing_count = sum(count_crossings(xy) > 0 and not _is_raster(xy) for xy in invalid_rings)
    if count == 4:
        return crossing_count >= max(0.9 * min(len(shapes), 64), 3)
    if crossing_count:
        return len(shapes) > 1 or count >= 7
    sample = _select_finite_rings(shapes.rings, np.arange(min(len(shapes), 16)))
    return 10 <= count <= _MAX_SPARSE_POINTS and bool(sample) and all(map(has_sharp_reversal, sample))


def _select_finite_rings(rings: Rings, indices: np.ndarray) -> list[np.ndarray]:
    finite = (xy[mask_distinct_vertices(xy)] for xy in rings.take(indices) if np.isfinite(xy).all())
    return [xy for xy in finite if len(xy) >= 3]


def _is_raster(xy: np.ndarray) -> bool:
    is_on_grid = not (xy % 0.5).any()
    return is_sorted_by_axis(xy) and is_on_grid and np.abs(np.diff(xy, axis=0)).sum(axis=1).min() == 1


def mark_open_curves(shapes: Shapes) -> Shapes:
    """Assign the role `CURVE` to shapes in which every ring ends far from its start."""
    is_curve = np.array([len(xy) >= 8 and is_open(xy) for xy in shapes.rings], bool)
    is_curve &= shapes.roles == OUTLINE
    is_curve &= np.repeat(np.logical_and.reduceat(is_curve, shapes.main_rings), shapes.ring_counts)
    return shapes.with_roles(np.where(is_curve, CURVE, shapes.roles))
