"""Overlap of two regions by scan lines. Unlike GEOS, this tolerates self-intersecting rings."""

import math
from typing import NamedTuple

import numpy as np

from formlets.kernels.geometry.moments import compute_area_moments
from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_kernel

_COARSE_LINE_COUNT = 384
_FINE_LINE_COUNT = 3072
_REFINEMENT_THRESHOLD = 0.05
"""A mismatch above this fraction of the area is recomputed with `_FINE_LINE_COUNT` lines."""
# Scan lines run at an arbitrary angle, so that they are not parallel to the edges of drawn shapes.
_COS = math.cos(0.61)
_SIN = math.sin(0.61)


class Areas(NamedTuple):
    """The areas of pairs of regions, and the area of each pair's symmetric difference."""

    first: np.ndarray
    second: np.ndarray
    mismatch: np.ndarray

    @property
    def overlap(self) -> np.ndarray:
        """The intersection over the union."""
        area_sum = self.first + self.second
        return np.clip((area_sum - self.mismatch) / (area_sum + self.mismatch), 0, 1)


def compare_areas(first: Rings, second: Rings) -> Areas:
    """Return the areas and the symmetric difference of each pair of rings.

    The mismatch is summed over scan lines, and the overlap is accurate to 0.002.
    """
    areas = compute_area_moments(first)[:, 0, 0]
    mismatch = np.empty(len(first))
    for row, (ring, other) in enumerate(zip(first, second, strict=True)):
        mismatch[row] = _compute_mismatch_area(ring, other, _COARSE_LINE_COUNT)
        if mismatch[row] > _REFINEMENT_THRESHOLD * areas[row]:
            mismatch[row] = _compute_mismatch_area(ring, other, _FINE_LINE_COUNT)
    return Areas(areas, compute_area_moments(second)[:, 0, 0], mismatch)


def _compute_mismatch_area(first: np.ndarray, second: np.ndarray, line_count: int) -> float:
    crossings = np.empty(32 * line_count)
    count, unit_area = _find_crossings(first, second, line_count, crossings)
    if count > len(crossings):
        crossings = np.empty(count)
        _find_crossings(first, second, line_count, crossings)
    # By the even-odd rule, alternate intervals between the crossings lie in exactly one of the rings.
    ordered = np.sort(crossings[:count])
    return float(unit_area * (ordered[1::2] - ordered[::2]).sum())


@compile_kernel
def _find_crossings(
    first: np.ndarray, second: np.ndarray, line_count: int, crossings: np.ndarray
) -> tuple[int, float]:
    """Fill `crossings` with each crossing's line index plus its position along the line, in [0, 1/2].

    Return the crossing count, which may exceed ``len(crossings)``, and the area per unit of position.
    """
    left = bottom = np.inf
    right = top = -np.inf
    for ring in (first, second):
        for i in range(len(ring)):
            along = _COS * ring[i, 0] + _SIN * ring[i, 1]
            across = _COS * ring[i, 1] - _SIN * ring[i, 0]
            left = min(left, along)
            right = max(right, along)
            bottom = min(bottom, across)
            top = max(top, across)
    length = 2 * (right - left)
    spacing = (top - bottom) / line_count
    count = 0
    for ring in (first, second):
        last_position = last_line = 0.0
        for i in range(-1, len(ring)):
            position = (_COS * ring[i, 0] + _SIN * ring[i, 1] - left) / length
            line = (_COS * ring[i, 1] - _SIN * ring[i, 0] - bottom) / spacing - 0.5
            for index in range(math.ceil(min(line, last_line)), math.ceil(max(line, last_line)) * (i >= 0)):
                if count < len(crossings):
                    offset = (index - line) * (last_position - position) / (last_line - line)
                    crossings[count] = index + position + offset
                count += 1
            last_position = position
            last_line = line
    return count, length * spacing
