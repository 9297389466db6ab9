"""Match a curve's working points to its target, and weight the residuals.

A *dense line* is a float32 array of shape (2, DENSITY * points + 2 * MARGIN): a closed curve at
DENSITY points for each working point, padded cyclically with MARGIN points at each end.
"""

from typing import Any, NamedTuple

import numpy as np

from formlets.kernels.codec.view import A_RESIDUAL, AX, AY, B_RESIDUAL, BX, BY, X, Y
from formlets.kernels.geometry.rings import Rings, wrap_index
from formlets.kernels.jit import compile_inline, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import (
    LANES,
    fill_like,
    load,
    maximum,
    minimum,
    reduce_min,
    reduce_sum,
    select_less,
    sqrt,
    store,
)

DENSITY = 4
MARGIN = 8
_LANE_INDICES = np.arange(2 * DENSITY, dtype=np.float32)
_WEIGHT, _OFFSET_X, _OFFSET_Y = range(3)
_MAX_TANGENT_LENGTH = 0.12
_WIDTH = 16
"""The vector width in `align_curves`."""
_SENTINEL = 1e6


class MatchOptions(NamedTuple):
    """Options that trade exploration against convergence, in matching and in the subsequent steps.

    Attributes
    ----------
    tangent_scale
        The length of the tangents that the alignment compares, in units of the current RMS distance.
    max_slide
        The maximum distance that a pair may slide along the curve, in working points. At most 1.
    coverage_weight
        The weight of the target-to-model distance. The model-to-target distance has weight 1.
    max_cost_ratio
        A step is accepted if the ratio of the new cost to the old is below this.
    """

    tangent_scale: float
    max_slide: float
    coverage_weight: float
    max_cost_ratio: float


def build_dense_lines(rings: Rings, points: int) -> np.ndarray:
    """Return each ring as a dense line for `points` working points."""
    lines = rings.resample(DENSITY * points).astype(np.float32).transpose(0, 2, 1)
    return np.ascontiguousarray(np.concatenate([lines[..., -MARGIN:], lines, lines[..., :MARGIN]], axis=2))


def allocate_match_scratch(points: int) -> tuple[np.ndarray, ...]:
    """Allocate the last five arguments of `match_working_points`."""
    # The cost table of `align_curves` has the size for the maximum band width.
    table = allocate_zeros((2 * points + 1) * (points // 3 + 3 * _WIDTH))
    curves = allocate_zeros(2, 4, 3 * points)
    matches = np.zeros((2, points), np.int64)
    dense = allocate_zeros(2, DENSITY * points + 2 * MARGIN)
    return table, curves, matches, dense, allocate_zeros(3, 2 * points)


@compile_inline
def _compute_squared_distance(model: np.ndarray, target: np.ndarray, i: int, j: int) -> np.float32:
    return (model[0, i] - target[0, j]) ** 2 + (model[1, i] - target[1, j]) ** 2


@compile_routine
def align_curves(
    model: np.ndarray, target: np.ndarray, band: int, table: np.ndarray, matches: np.ndarray
) -> int:
    """Pair two closed curves' points in order by dynamic time warping, within `band` of the diagonal.

    Both curves are float32 tables of shape (4, 3 * points): x, y and the two components of a tangent,
    with the curve in the middle third. The target is stored in reverse order.

    The path has the minimum cost from the first pair to the last. The cost of a pair is the squared
    difference over all four rows. Tangents distinguish the two sides of a thin limb, and distribute a
    missing limb over the model points that can produce it.

    ``matches[0]`` receives the closest target point on the path for each model point, and ``matches[1]``
    the reverse. Returns the drift: the path's maximum distance from the diagonal.
    """
    m = matches.shape[1]
    half = (min(band, m // 3) + _WIDTH - 1) // _WIDTH * (_WIDTH // 2)
    stride = 2 * half + _WIDTH
    for i in range(half + 1):
        model[0, m - 1 - i] = model[0, 2 * m + i] = _SENTINEL
        target[0, m - 1 - i] = target[0, 2 * m + i] = -_SENTINEL
    for c in range(2 * stride):
        table[c] = np.inf
    table[_WIDTH // 2 + half] = 0
    # The table holds anti-diagonals, whose cells do not depend on each other.
    for d in range(2 * m - 1):
        row = (d + 2) * stride + _WIDTH // 2
        first = (d >> 1) - half
        table[row - 1] = table[row + 2 * half] = np.inf
        previous = row - stride - (d & 1)
        i = m + first
        j = 2 * m - 1 - d + first
        for c in range(0, 2 * half, _WIDTH):
            difference = load(model, (0, i + c), _WIDTH) - load(target, (0, j + c), _WIDTH)
            cost = difference * difference
            for feature in range(1, 4):
                difference = load(model, (feature, i + c), _WIDTH) - load(target, (feature, j + c), _WIDTH)
                cost += difference * difference
            side_cost = minimum(load(table, previous + c, _WIDTH), load(table, previous + c + 1, _WIDTH))
            store(table, row + c, cost + minimum(side_cost, load(table, row - 2 * stride + c, _WIDTH)))

    i = j = m - 1
    drift = 0
    model_best = np.float32(np.inf)
    target_best = np.float32(np.inf)
    while i >= 0 and j >= 0:
        squared_distance = _compute_squared_distance(model, target, m + i, 2 * m - 1 - j)
        if squared_distance < model_best:
            model_best = squared_distance
            matches[0, i] = j
        if squared_distance < target_best:
            target_best = squared_distance
            matches[1, j] = i
        drift = max(drift, abs(i - j))
        d = i + j
        cell = (d + 2) * stride + _WIDTH // 2 + i - (d >> 1) + half
        previous = cell - stride - (d & 1)
        diagonal_cost = table[cell - 2 * stride]
        up = table[previous]
        left = table[previous + 1]
        is_diagonal = not min(up, left) < diagonal_cost
        if is_diagonal or up < left:
            i = i - 1
            model_best = np.float32(np.inf)
        if is_diagonal or not up < left:
            j = j - 1
            target_best = np.float32(np.inf)
    return drift


@compile_routine
def _pad_cyclically(curve: np.ndarray, m: int) -> None:
    """Pad the middle third of `curve` cyclically with 3 points at each end."""
    for axis in range(2):
        for i in range(3):
            curve[axis, m - 1 - i] = curve[axis, 2 * m - 1 - i]
            curve[axis, 2 * m + i] = curve[axis, m + i]


@compile_routine
def _add_tangents(curve: np.ndarray, m: int, length: float) -> None:
    _pad_cyclically(curve, m)
    for i in range(m, 2 * m, LANES):
        dx = load(curve, (X, i + 1), LANES) - load(curve, (X, i - 1), LANES)
        dy = load(curve, (Y, i + 1), LANES) - load(curve, (Y, i - 1), LANES)
        factor = length / sqrt(dx * dx + dy * dy + 1e-20)
        store(curve, (2, i), dx * factor)
        store(curve, (3, i), dy * factor)


@compile_routine
def _interpolate_cubic(curve: np.ndarray, m: int, dense: np.ndarray) -> None:
    """Interpolate the working points cubically into `dense`. Linear interpolation would cut corners."""
    f = load(_LANE_INDICES, 0, DENSITY) * (1 / DENSITY)
    for axis in range(2):
        for i in range(-1, m + 1):
            a = curve[axis, m + i - 1]
            b = curve[axis, m + i]
            c = curve[axis, m + i + 1]
            d = curve[axis, m + i + 2]
            bend = (2 - f) * (a - b - b + c) + (1 + f) * (b - c - c + d)
            store(dense, (axis, MARGIN + DENSITY * i), b + f * (c - b - (1 - f) * (1 / 6) * bend))


@compile_inline
def _find_closest_point(
    line: np.ndarray, index: int, x: float, y: float, max_slide: float
) -> tuple[Any, Any, Any]:
    """Find the point of a dense line closest to (x, y), within `max_slide` of its working point `index`.

    Returns the vector from (x, y) to that point, and its position in working points relative to `index`.
    """
    first = MARGIN + DENSITY * (index - 1)
    ax = load(line, (X, first), 8)
    ay = load(line, (Y, first), 8)
    ex = load(line, (X, first + 1), 8) - ax
    ey = load(line, (Y, first + 1), 8) - ay
    ax = ax - x
    ay = ay - y
    along = minimum(maximum(-(ax * ex + ay * ey) / (ex * ex + ey * ey + 1e-30), 0), 1)
    ax = ax + along * ex
    ay = ay + along * ey
    squared_distance = ax * ax + ay * ay
    position = reduce_min(
        select_less(reduce_min(squared_distance), squared_distance, 8, load(_LANE_INDICES, 0, 8) + along)
    )
    position = min(
        np.float32(DENSITY * (1 + max_slide)), max(np.float32(DENSITY * (1 - max_slide)), position)
    )
    segment = int(position)
    fraction = position - np.float32(segment)
    k = first + segment
    return (
        line[X, k] + fraction * (line[X, k + 1] - line[X, k]) - x,
        line[Y, k] + fraction * (line[Y, k + 1] - line[Y, k]) - y,
        position * np.float32(1 / DENSITY) - np.float32(1),
    )


@compile_routine
def _compute_view_weights(model: np.ndarray, sums: np.ndarray, spacing: float, view: np.ndarray) -> None:
    """Convert each point's summed weight and offset to the view's two weight vectors and residuals."""
    m = view.shape[1]
    for i in range(0, m, LANES):
        weight = load(sums, (_WEIGHT, i), LANES) + 1e-12
        dx = load(sums, (_OFFSET_X, i), LANES) / weight
        dy = load(sums, (_OFFSET_Y, i), LANES) / weight
        nx = load(model, (Y, m + i + 1), LANES) - load(model, (Y, m + i - 1), LANES)
        ny = load(model, (X, m + i - 1), LANES) - load(model, (X, m + i + 1), LANES)
        # Close pairs use the point-to-line distance, so they can slide. Distant pairs use point-to-point.
        side = select_less(dx * nx + dy * ny, 0, -4, fill_like(nx, 4))
        ux = dx + side * nx
        uy = dy + side * ny
        root = sqrt(weight / (ux * ux + uy * uy + 1e-24))
        ux = ux * root
        uy = uy * root
        relative_distance = (dx * dx + dy * dy) * (0.03 / (spacing * spacing))
        tangential_weight = sqrt(0.008 + relative_distance / (relative_distance + 1))
        store(view, (AX, i), ux)
        store(view, (AY, i), uy)
        store(view, (A_RESIDUAL, i), ux * dx + uy * dy)
        store(view, (BX, i), -uy * tangential_weight)
        store(view, (BY, i), ux * tangential_weight)
        store(view, (B_RESIDUAL, i), (ux * dy - uy * dx) * tangential_weight)


@compile_routine
def match_working_points(
    view: np.ndarray,
    target: np.ndarray,
    start: int,
    band: int,
    rms_distance: float,
    match_options: MatchOptions,
    table: np.ndarray,
    curves: np.ndarray,
    matches: np.ndarray,
    dense: np.ndarray,
    sums: np.ndarray,
) -> tuple[float, int]:
    """Compute the weights and residuals of a view whose points are set.

    The first point is paired with working point `start` of `target`, a dense line. Returns the mean
    squared distance between the curves and the drift from `align_curves`, which also fills `matches`.
    """
    m = view.shape[1]
    model = curves[0]
    reversed_target = curves[1]
    for axis in range(2):
        for i in range(m):
            model[axis, m + i] = view[axis, i]
            reversed_target[axis, 2 * m - 1 - i] = target[axis, MARGIN + DENSITY * wrap_index(start + i, m)]
    tangent = min(match_options.tangent_scale * rms_distance, _MAX_TANGENT_LENGTH)
    _add_tangents(model, m, tangent)
    _add_tangents(reversed_target, m, -tangent)
    drift = align_curves(model, reversed_target, band, table, matches)
    _pad_cyclically(model, m)
    _interpolate_cubic(model, m, dense)

    twice_length = np.float32(0)
    for i in range(m, 2 * m, LANES):
        x = load(model, (X, i), LANES)
        y = load(model, (Y, i), LANES)
        ax = x - load(model, (X, i - 1), LANES)
        ay = y - load(model, (Y, i - 1), LANES)
        bx = x - load(model, (X, i + 1), LANES)
        by = y - load(model, (Y, i + 1), LANES)
        span = sqrt(ax * ax + ay * ay) + sqrt(bx * bx + by * by)
        store(sums, (_WEIGHT, i - m), span)
        twice_length += reduce_sum(span)

    cost = np.float32(0)
    point_weight = np.float32(0.5) / twice_length
    for i in range(m):
        dx, dy, _ = _find_closest_point(
            target, wrap_index(start + matches[0, i], m), view[X, i], view[Y, i], match_options.max_slide
        )
        weight = sums[_WEIGHT, i] * point_weight
        sums[_WEIGHT, i] = weight
        sums[_OFFSET_X, i] = weight * dx
        sums[_OFFSET_Y, i] = weight * dy
        cost += weight * (dx * dx + dy * dy)
    point_weight = np.float32(0.5 * match_options.coverage_weight / m)
    for j in range(m):
        i = matches[1, j]
        k = MARGIN + DENSITY * wrap_index(start + j, m)
        dx, dy, position = _find_closest_point(dense, i, target[X, k], target[Y, k], match_options.max_slide)
        cost += point_weight * (dx * dx + dy * dy)
        neighbour_weight = point_weight * abs(position)
        for index, weight in (
            (i, point_weight - neighbour_weight),
            (wrap_index(i + 1 if position > 0 else i - 1, m), neighbour_weight),
        ):
            sums[_WEIGHT, index] += weight
            sums[_OFFSET_X, index] -= weight * dx
            sums[_OFFSET_Y, index] -= weight * dy
    _compute_view_weights(model, sums, twice_length / (2 * m), view)
    return float(cost), drift
