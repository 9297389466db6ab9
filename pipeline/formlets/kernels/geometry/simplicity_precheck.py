"""A fast sufficient test that a ring is simple, so that most rings skip the exact test."""

import math

import numpy as np

from formlets.kernels.geometry.rings import Rings
from formlets.kernels.jit import compile_inline, compile_kernel
from formlets.kernels.simd import load, maximum, reduce_max, reduce_min

_GROUP_SIZE = 16
# All pairs of edge groups are compared, which is slower than the exact test above this size.
_MAX_POINTS = 8192
_LEFT, _RIGHT, _BOTTOM, _TOP = range(4)
# A vector loaded at index 16 − n is infinite in its first n lanes, which masks them.
_LANE_MASK = np.repeat([math.inf, -math.inf], _GROUP_SIZE + 1)[1:]


def compute_roundness_if_simple(rings: Rings) -> np.ndarray:
    """Return area / perimeter² for each finite ring that is provably simple, and 0 if inconclusive."""
    capacity = min(int(rings.counts.max(initial=0)), _MAX_POINTS) + _GROUP_SIZE
    out = np.zeros(len(rings))
    scratch = np.empty((4, capacity)), np.empty((capacity // _GROUP_SIZE, 4))
    _compute_roundness_if_simple(rings.xy, rings.offsets, *scratch, out)
    return out


@compile_inline
def _are_on_same_side(xy: np.ndarray, a: int, b: int, c: int, d: int) -> bool:
    """Return whether c and d lie on the same side of the line ab, with a margin for rounding error."""
    ex = xy[b, 0] - xy[a, 0]
    ey = xy[b, 1] - xy[a, 1]
    p = ex * (xy[c, 1] - xy[a, 1])
    q = ey * (xy[c, 0] - xy[a, 0])
    r = ex * (xy[d, 1] - xy[a, 1])
    s = ey * (xy[d, 0] - xy[a, 0])
    return (
        (p > q) == (r > s)
        and abs(p - q) > 1e-12 * (abs(p) + abs(q))
        and abs(r - s) > 1e-12 * (abs(r) + abs(s))
    )


@compile_inline
def _is_disjoint_from_group(xy: np.ndarray, boxes: np.ndarray, i: int, first: int) -> bool:
    """Return whether edge i is provably disjoint from the later, non-adjacent edges of a group."""
    gap = maximum(
        maximum(
            load(boxes, (_LEFT, first), _GROUP_SIZE) - boxes[_RIGHT, i],
            boxes[_LEFT, i] - load(boxes, (_RIGHT, first), _GROUP_SIZE),
        ),
        maximum(
            load(boxes, (_BOTTOM, first), _GROUP_SIZE) - boxes[_TOP, i],
            boxes[_BOTTOM, i] - load(boxes, (_TOP, first), _GROUP_SIZE),
        ),
    )
    mask = load(_LANE_MASK, _GROUP_SIZE - min(max(i + 2 - first, 0), _GROUP_SIZE), _GROUP_SIZE)
    if reduce_min(maximum(gap, mask)) > 0:
        return True
    n = len(xy)
    for j in range(max(first, i + 2), min(first + _GROUP_SIZE, n - (i == 0))):
        if boxes[_LEFT, j] > boxes[_RIGHT, i] or boxes[_LEFT, i] > boxes[_RIGHT, j]:
            continue
        if boxes[_BOTTOM, j] > boxes[_TOP, i] or boxes[_BOTTOM, i] > boxes[_TOP, j]:
            continue
        end = j + 1 if j + 1 < n else 0
        if not (_are_on_same_side(xy, i, i + 1, j, end) or _are_on_same_side(xy, j, end, i, i + 1)):
            return False
    return True


@compile_kernel
def _compute_roundness_if_simple(
    points: np.ndarray, offsets: np.ndarray, boxes: np.ndarray, groups: np.ndarray, out: np.ndarray
) -> None:
    for ring in range(len(out)):
        xy = points[offsets[ring] : offsets[ring + 1]]
        n = len(xy)
        area = 0.0
        length = 0.0
        is_simple = True
        if not 3 <= n <= _MAX_POINTS:
            continue
        count = (n + _GROUP_SIZE - 1) // _GROUP_SIZE
        for i in range(count * _GROUP_SIZE):
            a = min(i, n - 1)
            b = a + 1 if a + 1 < n else 0
            boxes[_LEFT, i] = min(xy[a, 0], xy[b, 0])
            boxes[_RIGHT, i] = max(xy[a, 0], xy[b, 0])
            boxes[_BOTTOM, i] = min(xy[a, 1], xy[b, 1])
            boxes[_TOP, i] = max(xy[a, 1], xy[b, 1])
            if i < n:
                area += (xy[a, 0] - xy[b, 0]) * (xy[a, 1] - xy[0, 1] + xy[b, 1] - xy[0, 1]) / 2
                length += math.sqrt((xy[a, 0] - xy[b, 0]) ** 2 + (xy[a, 1] - xy[b, 1]) ** 2)
        for g in range(count):
            for low, high in ((_LEFT, _RIGHT), (_BOTTOM, _TOP)):
                groups[g, low] = reduce_min(load(boxes, (low, g * _GROUP_SIZE), _GROUP_SIZE))
                groups[g, high] = reduce_max(load(boxes, (high, g * _GROUP_SIZE), _GROUP_SIZE))
        for g in range(count):
            for h in range(g, count):
                left = groups[h, _LEFT]
                right = groups[h, _RIGHT]
                bottom = groups[h, _BOTTOM]
                top = groups[h, _TOP]
                if (
                    left > groups[g, _RIGHT]
                    or right < groups[g, _LEFT]
                    or bottom > groups[g, _TOP]
                    or top < groups[g, _BOTTOM]
                ):
                    continue
                for i in range(g * _GROUP_SIZE, min((g + 1) * _GROUP_SIZE, n)):
                    is_disjoint = (
                        (left > boxes[_RIGHT, i])
                        | (right < boxes[_LEFT, i])
                        | (bottom > boxes[_TOP, i])
                        | (top < boxes[_BOTTOM, i])
                    )
                    is_simple = is_simple and (
                        is_disjoint or _is_disjoint_from_group(xy, boxes, i, h * _GROUP_SIZE)
                    )
        if is_simple and length > 1e-40:
            out[ring] = abs(area) / length**2
