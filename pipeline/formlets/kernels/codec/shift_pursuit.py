"""Fit a chain of shifts that moves points to their targets, with as uniform an area change as possible.

The cost is a quadratic form of each point's residual, plus the variance of the log area change, plus a weak
neo-Hookean energy that penalises extreme stretch and torsion. All terms are approximately quadratic in a
shift's vector, so the optimal vector for each candidate centre and radius has a closed form.
"""

import math

import numpy as np

from formlets.kernels.codec.shifts import (
    BOUND,
    CENTER_X,
    CENTER_Y,
    COLUMNS,
    RADIUS,
    VECTOR_X,
    VECTOR_Y,
    evaluate_bump,
)
from formlets.kernels.jit import compile_inline, compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, Vector, fill_like, load, minimum, reduce_max, reduce_sum, sqrt, store

X, Y, TARGET_X, TARGET_Y, XX, XY, YY, AREA_WEIGHT, STRAIN_WEIGHT = range(9)
"""The input rows of the point table. XX, XY and YY are the weight matrix of a point's residual."""
_LOG_AREA, _STRAIN_XX, _STRAIN_XY, _STRAIN_YY, _GRADIENT_X, _GRADIENT_Y, _AREA_GRADIENT, _COST = range(9, 17)
"""The strain is the chain's Jacobian times its transpose."""
_REDUCTION = COLUMNS
_BOUND_FRACTION = 0.6
"""Shifts stay well inside `BOUND`. Otherwise a self-intersecting target would make the warp singular."""
_LOCAL_SEARCH_ROUNDS = 2
_QUASIRANDOM_STEPS = (0.8191725134, 0.6710436067, 0.5497004779)
"""The increments of a low-discrepancy sequence in the unit cube."""


def build_point_table(z: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the point table for the complex points `z`. `weights` holds the rows XX to STRAIN_WEIGHT."""
    table = allocate_zeros(_COST + 1, -(-len(z) // LANES) * LANES)
    table[: STRAIN_WEIGHT + 1, : len(z)] = [z.real, z.imag, targets.real, targets.imag, *weights]
    table[[_STRAIN_XX, _STRAIN_YY]] = 1
    return table


def fit_shifts(table: np.ndarray, max_shifts: int, radii: tuple[float, float], min_cost: float) -> np.ndarray:
    """Fit and return up to `max_shifts` shifts with radii in the range `radii`. Updates `table` in place."""
    chain = np.empty((max_shifts, COLUMNS))
    scratch = allocate_zeros(COLUMNS + 1, LANES)
    count = _fit_shifts(table, float(radii[0]), float(radii[1]), float(min_cost), scratch, chain)
    return chain[:count]


@compile_kernel
def _fit_shifts(
    table: np.ndarray,
    min_radius: float,
    max_radius: float,
    min_cost: float,
    candidates: np.ndarray,
    chain: np.ndarray,
) -> int:
    for k in range(len(chain)):
        cost = _update_gradients(table)
        if not cost > min_cost:
            return k
        _propose_shifts(table, cost, k, min_radius, max_radius, candidates)
        best = _score_shifts(table, candidates)
        for iteration in range(_LOCAL_SEARCH_ROUNDS):
            _perturb_best(candidates, best, k, 0.35 / (1 + 1.5 * iteration), min_radius, max_radius)
            best = _score_shifts(table, candidates)
        for column in range(COLUMNS):
            chain[k, column] = candidates[column, best]
        _apply_shift(chain[k], table)
    return len(chain)


@compile_routine
def _update_gradients(table: np.ndarray) -> float:
    """Compute the gradient and the cost at each point, and return the total cost."""
    weighted_logs = weights = costs = fill_like(load(table, (0, 0), LANES), 0)
    for i in range(0, table.shape[1], LANES):
        weights += load(table, (AREA_WEIGHT, i), LANES)
        weighted_logs += load(table, (AREA_WEIGHT, i), LANES) * load(table, (_LOG_AREA, i), LANES)
    mean_log = reduce_sum(weighted_logs) / max(reduce_sum(weights), 1e-30)
    for i in range(0, table.shape[1], LANES):
        residual_x = load(table, (TARGET_X, i), LANES) - load(table, (X, i), LANES)
        residual_y = load(table, (TARGET_Y, i), LANES) - load(table, (Y, i), LANES)
        gradient_x = load(table, (XX, i), LANES) * residual_x + load(table, (XY, i), LANES) * residual_y
        gradient_y = load(table, (XY, i), LANES) * residual_x + load(table, (YY, i), LANES) * residual_y
        log_residual = mean_log - load(table, (_LOG_AREA, i), LANES)
        area_gradient = load(table, (AREA_WEIGHT, i), LANES) * log_residual
        cost = gradient_x * residual_x + gradient_y * residual_y + area_gradient * log_residual
        store(table, (_GRADIENT_X, i), gradient_x)
        store(table, (_GRADIENT_Y, i), gradient_y)
        store(table, (_AREA_GRADIENT, i), area_gradient)
        store(table, (_COST, i), cost)
        costs += cost
    return reduce_sum(costs)


@compile_routine
def _sample_quasirandom(step: int, lane: int, axis: int) -> float:
    value = (step * LANES + lane + 1) * _QUASIRANDOM_STEPS[axis]
    return value - math.floor(value)


@compile_routine
def _propose_shifts(
    table: np.ndarray, cost: float, step: int, min_radius: float, max_radius: float, candidates: np.ndarray
) -> None:
    """Sample candidate centres from the points in proportion to their costs, with log-uniform radii."""
    point = 0
    cumulative_cost = np.float64(table[_COST, 0])
    offset = _sample_quasirandom(step, 0, 0)
    log_range = math.log(max_radius / min_radius)
    for lane in range(LANES):
        while cumulative_cost < (lane + offset) * cost / LANES and point + 1 < table.shape[1]:
            point += 1
            cumulative_cost += table[_COST, point]
        candidates[CENTER_X, lane] = table[X, point]
        candidates[CENTER_Y, lane] = table[Y, point]
        candidates[RADIUS, lane] = min_radius * math.exp(log_range * _sample_quasirandom(step, lane, 1))


@compile_routine
def _perturb_best(
    candidates: np.ndarray, best: int, step: int, spread: float, min_radius: float, max_radius: float
) -> None:
    """Copy the best candidate to the first lane, and fill the other lanes with perturbations of it."""
    for column in (CENTER_X, CENTER_Y, RADIUS):
        candidates[column, 0] = candidates[column, best]
    width = 2 * spread * candidates[RADIUS, 0]
    for lane in range(1, LANES):
        for column in (CENTER_X, CENTER_Y, RADIUS):
            candidates[column, lane] = candidates[column, 0] + width * (
                _sample_quasirandom(step, lane, column) - 0.5
            )
        candidates[RADIUS, lane] = min(max(candidates[RADIUS, lane], min_radius), max_radius)


@compile_routine
def _score_shifts(table: np.ndarray, candidates: np.ndarray) -> int:
    """Set each candidate's optimal vector, and return the lane with the largest reduction in cost."""
    centre_x = load(candidates, (CENTER_X, 0), LANES)
    centre_y = load(candidates, (CENTER_Y, 0), LANES)
    radius = load(candidates, (RADIUS, 0), LANES)
    inverse_square_radius = 1 / (radius * radius)
    xx = xy = yy = gradient_x = gradient_y = fill_like(radius, 0)
    max_x = reduce_max(centre_x + radius)
    min_x = -reduce_max(radius - centre_x)
    max_y = reduce_max(centre_y + radius)
    min_y = -reduce_max(radius - centre_y)
    for i in range(table.shape[1]):
        if not (min_x < table[X, i] < max_x and min_y < table[Y, i] < max_y):
            continue
        height, gx, gy = evaluate_bump(table[X, i] - centre_x, table[Y, i] - centre_y, inverse_square_radius)
        square = height * height
        xx += square * table[XX, i]
        xy += square * table[XY, i]
        yy += square * table[YY, i]
        gradient_x += height * table[_GRADIENT_X, i]
        gradient_y += height * table[_GRADIENT_Y, i]
        if table[AREA_WEIGHT, i] > 0:
            weighted_x = gx * table[AREA_WEIGHT, i]
            xx += weighted_x * gx
            xy += weighted_x * gy
            yy += gy * table[AREA_WEIGHT, i] * gy
            gradient_x += gx * table[_AREA_GRADIENT, i]
            gradient_y += gy * table[_AREA_GRADIENT, i]
        if table[STRAIN_WEIGHT, i] > 0:
            # Strain stiffening: the weight grows with the trace of the strain.
            weight = table[STRAIN_WEIGHT, i] * (table[_STRAIN_XX, i] + table[_STRAIN_YY, i])
            strained_x = gx * table[_STRAIN_XX, i] + gy * table[_STRAIN_XY, i]
            strained_y = gx * table[_STRAIN_XY, i] + gy * table[_STRAIN_YY, i]
            stiffness = (gx * strained_x + gy * strained_y) * weight
            xx += stiffness
            yy += stiffness
            gradient_x += (gx - strained_x) * weight
            gradient_y += (gy - strained_y) * weight
    # The ridge term limits the vector in poorly constrained directions.
    ridge = (xx + yy) * 0.02 + 1e-6
    determinant = (xx + ridge) * (yy + ridge) - xy * xy
    vx = ((yy + ridge) * gradient_x - xy * gradient_y) / determinant
    vy = ((xx + ridge) * gradient_y - xy * gradient_x) / determinant
    clip_factor = minimum(radius * (_BOUND_FRACTION * BOUND) / sqrt(vx * vx + vy * vy + 1e-30), 1)
    vx *= clip_factor
    vy *= clip_factor
    store(candidates, (VECTOR_X, 0), vx)
    store(candidates, (VECTOR_Y, 0), vy)
    reduction = vx * (2 * gradient_x - xx * vx - xy * vy) + vy * (2 * gradient_y - xy * vx - yy * vy)
    store(candidates, (_REDUCTION, 0), reduction)
    best = 0
    for lane in range(1, LANES):
        if candidates[_REDUCTION, lane] > candidates[_REDUCTION, best]:
            best = lane
    return best


@compile_routine
def _apply_shift(shift: np.ndarray, table: np.ndarray) -> None:
    for i in range(0, table.shape[1], LANES):
        x = load(table, (X, i), LANES)
        y = load(table, (Y, i), LANES)
        height, gx, gy = evaluate_bump(x - shift[CENTER_X], y - shift[CENTER_Y], 1 / shift[RADIUS] ** 2)
        if not reduce_max(height) > 0:
            continue
        store(table, (X, i), x + height * shift[VECTOR_X])
        store(table, (Y, i), y + height * shift[VECTOR_Y])
        _add_strain(shift[VECTOR_X], shift[VECTOR_Y], gx, gy, table, i)
        # log(1 + g) = 2 artanh(g / (2 + g)), whose series converges quickly in this range.
        growth = gx * shift[VECTOR_X] + gy * shift[VECTOR_Y]
        ratio = growth / (2 + growth)
        square = ratio * ratio
        log_area = load(table, (_LOG_AREA, i), LANES) + ratio * (2 + square * (2 / 3 + square * 0.4))
        store(table, (_LOG_AREA, i), log_area)


@compile_inline
def _add_strain(vx: float, vy: float, gx: Vector, gy: Vector, table: np.ndarray, i: int) -> None:
    """Update the strain. A shift's Jacobian is the identity plus its vector times the bump's gradient."""
    xx = load(table, (_STRAIN_XX, i), LANES)
    xy = load(table, (_STRAIN_XY, i), LANES)
    yy = load(table, (_STRAIN_YY, i), LANES)
    strained_x = gx * xx + gy * xy
    strained_y = gx * xy + gy * yy
    square = gx * strained_x + gy * strained_y
    store(table, (_STRAIN_XX, i), xx + (strained_x * 2 + square * vx) * vx)
    store(table, (_STRAIN_XY, i), xy + strained_x * vy + (strained_y + square * vy) * vx)
    store(table, (_STRAIN_YY, i), yy + (strained_y * 2 + square * vy) * vy)
