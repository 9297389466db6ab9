"""Optimise individual candidate formlets against a view, with the exact profile."""

import math

import numpy as np

from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.formlet import (
    COLUMNS,
    GAIN,
    SCALE,
    compute_derivatives,
    compute_min_squared_u,
    evaluate_field,
    flush_to_zero,
    unpack_formlet,
)
from formlets.kernels.codec.levenberg_marquardt import Limits, compute_damping, take_step
from formlets.kernels.codec.view import A_RESIDUAL, AX, AY, B_RESIDUAL, BX, BY, X, Y
from formlets.kernels.jit import compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros, compute_gram_matrix, compute_padded_size, solve_cholesky
from formlets.kernels.simd import LANES, fill_like, load, reduce_sum, store

_INITIAL_DAMPING_FACTOR = 0.003


def optimise_candidates(
    basis: Basis,
    views: np.ndarray,
    formlets: np.ndarray,
    limits: Limits,
    steps: int,
    xtol: float,
    ftol: float,
) -> np.ndarray:
    """Set each candidate's optimal clipped gain, then optimise it by least squares, in place.

    Parameters
    ----------
    views : float32 ndarray of shape (curves, CHANNELS, points)
    formlets : float64 ndarray of shape (curves, candidates, COLUMNS)
    steps : int
        The maximum number of steps for each candidate. With 0, only the gain is set.
    xtol, ftol : float
        Stop when the relative change in the centre and scale, or in the cost, is below this tolerance.

    Returns
    -------
    float64 ndarray of shape (curves, candidates)
        The reduction in squared error for each candidate.
    """
    side = compute_padded_size(basis.width)
    reductions = np.empty(formlets.shape[:2])
    rows = allocate_zeros(side, 2 * views.shape[2])
    scratch = rows, allocate_zeros(2, side, side), allocate_zeros(4, side), np.empty((1, COLUMNS))
    _optimise_candidates(basis, views, formlets, limits, steps, xtol, ftol, *scratch, reductions)
    return reductions


@compile_routine
def _build_linear_problem(
    basis: Basis, view: np.ndarray, formlets: np.ndarray, k: int, rows: np.ndarray
) -> tuple[float, float, int]:
    """Write formlet k's least-squares problem to `rows`, for the blocks of points within its extent.

    Returns p and q, such that gain a reduces the squared error by ``a · (2p − a · q)``, and the number of
    residuals written.
    """
    formlet = unpack_formlet(basis, formlets, k)
    gain = formlet[GAIN]
    gradient = curvature = fill_like(load(view, (X, 0), LANES), 0)
    length = 0
    for i in range(0, view.shape[1], LANES):
        x = load(view, (X, i), LANES)
        y = load(view, (Y, i), LANES)
        if not compute_min_squared_u(formlet, x, y) < basis.extent**2:
            continue
        local_field = evaluate_field(basis, formlet, x, y)
        for vx, vy, residual_channel in ((AX, AY, A_RESIDUAL), (BX, BY, B_RESIDUAL)):
            columns = compute_derivatives(
                basis, formlet, local_field, load(view, (vx, i), LANES), load(view, (vy, i), LANES)
            )
            residual = load(view, (residual_channel, i), LANES)
            for column in range(basis.width):
                store(rows, (column, length), flush_to_zero(columns[column]))
            store(rows, (basis.width, length), residual - gain * columns[GAIN])
            gradient += columns[GAIN] * residual
            curvature += columns[GAIN] * columns[GAIN]
            length += LANES
    return float(reduce_sum(gradient)), float(reduce_sum(curvature)) + 1e-30, length


@compile_kernel
def _optimise_candidates(
    basis: Basis,
    views: np.ndarray,
    formlets: np.ndarray,
    limits: Limits,
    steps: int,
    xtol: float,
    ftol: float,
    rows: np.ndarray,
    matrices: np.ndarray,
    vectors: np.ndarray,
    trial: np.ndarray,
    reductions: np.ndarray,
) -> None:
    n = basis.width
    normal = matrices[0]
    factor = matrices[1]
    damping = vectors[0]
    step = vectors[1]
    gradient = vectors[2]
    curvature = vectors[3]
    low = limits.gain_fraction * basis.low
    high = limits.gain_fraction * basis.high
    for curve in range(len(views)):
        view = views[curve]
        cost = 0.0
        for i in range(view.shape[1]):
            cost += view[A_RESIDUAL, i] ** 2 + view[B_RESIDUAL, i] ** 2
        for k in range(formlets.shape[1]):
            best = formlets[curve, k]
            p, q, length = _build_linear_problem(basis, view, formlets[curve], k, rows)
            best[GAIN] = gain = min(max(p / q, low), high)
            reduction = gain * (2 * p - gain * q)
            if steps:
                _build_linear_problem(basis, view, formlets[curve], k, rows)
            damping_factor = _INITIAL_DAMPING_FACTOR * q / best[SCALE]
            is_accepted = True
            for _ in range(steps):
                if is_accepted:
                    compute_gram_matrix(rows, n, length, normal)
                    for column in range(n):
                        gradient[column] = normal[column, n]
                        curvature[column] = normal[column, column]
                compute_damping(basis, best, limits, damping_factor, gradient, curvature, 0, damping)
                if not solve_cholesky(normal, n, damping, factor, step):
                    break
                take_step(basis, best, limits, step, 0, trial[0])
                p, q, length = _build_linear_problem(basis, view, trial, 0, rows)
                gain = min(max(p / q, low), high)
                improvement = gain * (2 * p - gain * q) - reduction
                squared_step = squared_norm = 0.0
                for column in range(GAIN):
                    squared_step += (trial[0, column] - best[column]) ** 2
                    squared_norm += best[column] ** 2
                is_accepted = improvement > 0
                if is_accepted:
                    # Row n holds the residual at the trial's gain. Update it to the optimal gain.
                    for i in range(0, length, LANES):
                        change = (gain - trial[0, GAIN]) * load(rows, (GAIN, i), LANES)
                        store(rows, (n, i), load(rows, (n, i), LANES) - change)
                    for column in range(COLUMNS):
                        best[column] = trial[0, column]
                    best[GAIN] = gain
                    reduction += improvement
                damping_factor *= 0.25 if is_accepted else 6.0
                if math.sqrt(squared_step) < xtol * (
                    xtol + math.sqrt(squared_norm)
                ) or 0 < improvement < ftol * (cost - reduction):
                    break
            reductions[curve, k] = reduction
