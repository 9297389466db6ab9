"""The Levenberg-Marquardt step on one formlet, and on the embryo and all formlets of a code together.

The unknowns of a formlet are its centre, log σ and gain, then θ₀ and κ if it is oriented.
"""

import math
from typing import NamedTuple

import numpy as np

from formlets.kernels.codec.backpropagation import get_unknown_offset
from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.formlet import CENTER_X, CENTER_Y, COLUMNS, CONCENTRATION, DIRECTION, GAIN, SCALE
from formlets.kernels.jit import compile_inline, compile_routine
from formlets.kernels.sparse import SparseProblem, factorize_problem

MAX_SCALE = 3.0
MAX_CONCENTRATION = 30.0
ACTIVE_BOUND_DAMPING = 1e12
"""The damping that fixes an unknown at an active bound."""
DIAGONAL_JITTER = 1e-5
"""Damping, as a fraction of the diagonal, that keeps a float32 system positive definite."""
_MOMENTUM = 0.85
_MARQUARDT = 1.5e-3
_MIN_EMBRYO_DETERMINANT = 1e-6


class Limits(NamedTuple):
    """The fraction of the open gain bounds that a fit may use, and its minimum scale."""

    gain_fraction: float
    min_scale: float


@compile_routine
def compute_damping(
    basis: Basis,
    formlet: np.ndarray,
    limits: Limits,
    damping_factor: float,
    gradient: np.ndarray,
    curvature: np.ndarray,
    first: int,
    damping: np.ndarray,
) -> None:
    """Set the damping of one formlet's unknowns, which start at `first` in the three vectors."""
    # Each unknown is damped by roughly the squared displacement of the curve per unit change.
    scale = formlet[SCALE] / basis.stretch
    size = damping_factor * scale
    damping[first + CENTER_X] = damping[first + CENTER_Y] = 2 * damping_factor / scale
    damping[first + SCALE] = 0.45 * size
    damping[first + GAIN] = 12 * size / (basis.high - basis.low) ** 2
    if basis.oriented:
        damping[first + DIRECTION] = 0.2 * size
        damping[first + CONCENTRATION] = 0.2 * size / (1 + formlet[CONCENTRATION]) ** 2
    for column in range(basis.width):
        low, high = _get_bounds(basis, column, limits)
        value = formlet[column]
        direction = gradient[first + column]
        if (value <= low and direction < 0) or (value >= high and direction > 0):
            damping[first + column] = ACTIVE_BOUND_DAMPING
        damping[first + column] += DIAGONAL_JITTER * curvature[first + column]


@compile_inline
def _get_bounds(basis: Basis, column: int, limits: Limits) -> tuple[float, float]:
    if column == SCALE:
        return limits.min_scale * basis.stretch, MAX_SCALE
    if column == GAIN:
        return limits.gain_fraction * basis.low, limits.gain_fraction * basis.high
    if column == CONCENTRATION:
        return 0.0, MAX_CONCENTRATION
    return -1e3, 1e3


@compile_routine
def take_step(
    basis: Basis, formlet: np.ndarray, limits: Limits, step: np.ndarray, first: int, out: np.ndarray
) -> None:
    """Write `formlet`, updated by its part of `step` and clipped to `limits`, to `out`."""
    for column in range(COLUMNS):
        change = step[first + column] if column < basis.width else 0.0
        value = formlet[column] * math.exp(min(change, 1.0)) if column == SCALE else formlet[column] + change
        low, high = _get_bounds(basis, column, limits)
        out[column] = min(max(value, low), high)


@compile_routine
def prepare_step(
    basis: Basis,
    code: np.ndarray,
    velocity: np.ndarray,
    limits: Limits,
    damping_factor: float,
    cost: float,
    problem: SparseProblem,
    vectors: np.ndarray,
) -> bool:
    """Damp and factorise the normal equations, with two `vectors` as scratch. Return False on failure."""
    damping = vectors[0]
    right_side = vectors[1]
    size = damping_factor * cost**0.8
    # Unknowns that only pad a group have no derivatives, so their step is zero.
    for unknown in range(len(damping)):
        damping[unknown] = 1
        right_side[unknown] = 0
    for k in range(len(code)):
        first = get_unknown_offset(basis, code, k)
        if k:
            compute_damping(basis, code[k], limits, size, problem.gradient, problem.curvature, first, damping)
        for column in range(basis.width if k else COLUMNS):
            unknown = first + column
            if not k:
                damping[unknown] = 250 * size + DIAGONAL_JITTER * problem.curvature[unknown]
            # Later formlets can amplify an early one's effect 1000-fold, which only the curvature reflects.
            damping[unknown] += _MARQUARDT * damping_factor * problem.curvature[unknown]
            right_side[unknown] = problem.gradient[unknown]
            # Momentum: damping is centred on the previous step instead of zero. That accelerates along flat,
            # curved valleys of the cost and does not affect the well-determined directions.
            if damping[unknown] < ACTIVE_BOUND_DAMPING / 2:
                right_side[unknown] += _MOMENTUM * damping[unknown] * velocity[k, column]
    return factorize_problem(problem, damping, right_side)


@compile_routine
def apply_step(
    basis: Basis, code: np.ndarray, limits: Limits, step: np.ndarray, out: np.ndarray, velocity: np.ndarray
) -> bool:
    """Update `out` and `velocity`. Return False if the step diverges or makes the embryo degenerate."""
    is_bounded = True
    for k in range(len(code)):
        first = get_unknown_offset(basis, code, k)
        for column in range(basis.width if k else COLUMNS):
            velocity[k, column] = step[first + column]
            is_bounded &= abs(step[first + column]) < 1e3
            if not k:
                out[0, column] = code[0, column] + step[first + column]
        if k:
            take_step(basis, code[k], limits, step, first, out[k])
    return is_bounded and out[0, 2] * out[0, 5] - out[0, 3] * out[0, 4] > _MIN_EMBRYO_DETERMINANT
