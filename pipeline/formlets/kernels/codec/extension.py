"""Extend each code with the candidates that reduce the error most after its other formlets are refitted.

The scan scores each candidate with the other formlets fixed. But the best addition is often strongly
correlated with existing formlets, which can then be refitted elsewhere. As in orthogonal least squares, the
factorised normal equations of a joint step give that score cheaply for a whole shortlist, and also the refit.
"""

from typing import NamedTuple

import numpy as np

from formlets.kernels.codec.backpropagation import (
    DERIVATIVE_CUTOFF,
    ForwardPassCache,
    allocate_forward_cache,
    compute_jacobian,
    count_groups,
    run_forward_pass,
)
from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.formlet import (
    CENTER_X,
    CENTER_Y,
    COLUMNS,
    GAIN,
    SCALE,
    compute_min_squared_u,
    evaluate_field,
    flush_to_zero,
    unpack_formlet,
)
from formlets.kernels.codec.levenberg_marquardt import Limits, apply_step, prepare_step
from formlets.kernels.codec.refine import COST, DAMPING_FACTOR, Fits
from formlets.kernels.codec.view import AX, AY, CHANNELS, X, Y
from formlets.kernels.jit import compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES, fill_like, load, reduce_sum, store
from formlets.kernels.sparse import (
    GROUP,
    SparseProblem,
    allocate_sparse_problem,
    build_normal_equations,
    project_trials,
    set_bit,
    solve_triangular,
)

_GRADIENT, _PROJECTED_NORM, _CURVATURE, _GAIN, _REDUCTION = range(5)
# The linear model must predict several joint steps, so it is damped less than a single step. Only a fraction
# of its step is applied.
_DAMPING_FRACTION = 0.12
_GAIN_FRACTION = 0.8
_STEP_FRACTION = 0.7


class _Children(NamedTuple):
    """For each fit and branch: the adjusted code, its step, and the indices and gains of its new formlets."""

    codes: np.ndarray
    velocity: np.ndarray
    candidate_indices: np.ndarray
    gains: np.ndarray
    is_valid: np.ndarray


def extend_fits(
    basis: Basis,
    fits: Fits,
    views: np.ndarray,
    candidates: np.ndarray,
    depths: np.ndarray,
    limits: Limits,
    added_count: int,
    branches: int,
) -> tuple[Fits, Fits]:
    """Return `branches` extended fits for each input fit, best first, and a fallback for each.

    The extended fits have taken most of the linear model's step. The fallbacks have the same new formlets
    with zero gain, and therefore the same curves as their parents.

    Parameters
    ----------
    views, candidates : ndarray of shape (fits * depths, CHANNELS, points) and (fits * depths, top_k, COLUMNS)
        The views from `refine_fits`, and the candidates for each.
    depths : ndarray of int
        For each view, the number of formlets after which its candidates are inserted.
    added_count : int
        The number of formlets to add to each code.
    """
    count, length, _ = fits.codes.shape
    points = fits.t.shape[1]
    top_k = candidates.shape[1]
    candidates = candidates.reshape(count, -1, COLUMNS)
    problem = allocate_sparse_problem(count_groups(basis, length - 1), points, candidates.shape[1])
    unknowns = problem.vectors.shape[1]
    children = _Children(
        codes=np.zeros((count * branches, length, COLUMNS)),
        velocity=np.zeros((count * branches, length, COLUMNS)),
        candidate_indices=np.tile(np.arange(added_count) % top_k, (count * branches, 1)),
        gains=np.zeros((count * branches, added_count)),
        is_valid=np.zeros(count * branches, bool),
    )
    cache = allocate_forward_cache(length, points)
    curve = allocate_zeros(2, points)
    vectors = allocate_zeros(2, unknowns)
    scores = allocate_zeros(5, unknowns)
    views = views.reshape(count, len(depths), CHANNELS, points)
    state = fits.codes, fits.velocity, fits.t, fits.solver_states
    _extend_fits(basis, *state, views, candidates, limits, children, cache, curve, problem, vectors, scores)

    parents = np.repeat(np.arange(count), branches)
    formlets = candidates[parents[:, None], children.candidate_indices]
    insertion_depths = depths[children.candidate_indices // top_k]
    fallback = fits.take(parents)
    fallback.velocity[:] = 0
    formlets[..., GAIN] = 0
    fallback.insert(formlets, insertion_depths)
    extended = fits.take(parents)
    extended.codes = children.codes
    extended.velocity = children.velocity
    formlets[..., GAIN] = children.gains
    extended.insert(formlets, insertion_depths)
    failed = np.flatnonzero(~children.is_valid)
    extended.put(failed, fallback.take(failed))
    return extended, fallback


@compile_routine
def _add_trials(
    basis: Basis, views: np.ndarray, candidates: np.ndarray, problem: SparseProblem, curvature: np.ndarray
) -> None:
    """Add each candidate's gain as a trial unknown. `curvature` receives its column's squared norm."""
    rows = problem.jacobian
    top_k = len(candidates) // len(views)
    zero = fill_like(load(rows, (0, 0, 0, 0), LANES), 0)
    for candidate in range(len(candidates)):
        view = views[candidate // top_k]
        formlet = unpack_formlet(basis, candidates, candidate)
        group = problem.group_count + candidate // GROUP
        squares = zero
        for block in range(rows.shape[1]):
            i = LANES * block
            x = load(view, (X, i), LANES)
            y = load(view, (Y, i), LANES)
            derivative = zero
            if compute_min_squared_u(formlet, x, y) < (DERIVATIVE_CUTOFF * basis.reach) ** 2:
                dx, dy, g, _, _, _, _, _ = evaluate_field(basis, formlet, x, y)
                projection = dx * load(view, (AX, i), LANES) + dy * load(view, (AY, i), LANES)
                derivative = flush_to_zero(g * projection)
                squares += derivative * derivative
                set_bit(problem.support, group, block)
            store(rows, (group, block, candidate % GROUP, 0), derivative)
        curvature[GROUP * problem.group_count + candidate] = reduce_sum(squares)


@compile_routine
def _choose_candidate(candidates: np.ndarray, reductions: np.ndarray) -> int:
    """Return the candidate with the largest reduction, and penalise the reductions of similar candidates."""
    best = 0
    for candidate in range(len(candidates)):
        best = candidate if reductions[candidate] > reductions[best] else best
    for candidate in range(len(candidates)):
        dx = candidates[candidate, CENTER_X] - candidates[best, CENTER_X]
        dy = candidates[candidate, CENTER_Y] - candidates[best, CENTER_Y]
        scale = candidates[candidate, SCALE]
        best_scale = candidates[best, SCALE]
        dissimilarity = (dx * dx + dy * dy + (scale - best_scale) ** 2) / (2 * scale * best_scale)
        reductions[candidate] *= dissimilarity / (1 + dissimilarity)
    reductions[best] = -1
    return best


@compile_routine
def _score_trials(basis: Basis, limits: Limits, problem: SparseProblem, scores: np.ndarray) -> None:
    """Compute each trial's optimal gain and its reduction in cost, from the factorised problem."""
    project_trials(problem, scores[_GRADIENT], scores[_PROJECTED_NORM])
    fraction = _GAIN_FRACTION * limits.gain_fraction
    for trial in range(GROUP * problem.group_count, scores.shape[1]):
        gradient = scores[_GRADIENT, trial]
        curvature = max(scores[_CURVATURE, trial] - scores[_PROJECTED_NORM, trial], 0.0)
        curvature += 1e-4 * scores[_CURVATURE, trial] + 1e-20
        gain = min(max(gradient / curvature, fraction * basis.low), fraction * basis.high)
        scores[_GAIN, trial] = gain
        scores[_REDUCTION, trial] = gain * (2 * gradient - gain * curvature)


@compile_routine
def _adjust_child(
    basis: Basis,
    code: np.ndarray,
    limits: Limits,
    problem: SparseProblem,
    best_gains: np.ndarray,
    step: np.ndarray,
    children: _Children,
    child: int,
) -> bool:
    """Set the gains of a child's new formlets and refit the others. Return False if the step is invalid."""
    first = GROUP * problem.group_count
    for unknown in range(len(step)):
        step[unknown] = 0
    for slot in range(children.candidate_indices.shape[1]):
        trial = first + children.candidate_indices[child, slot]
        step[trial] = best_gains[trial]
        children.gains[child, slot] = _STEP_FRACTION * best_gains[trial]
    solve_triangular(problem, step)
    for unknown in range(first):
        step[unknown] *= _STEP_FRACTION
    return apply_step(basis, code, limits, step, children.codes[child], children.velocity[child])


@compile_kernel
def _extend_fits(
    basis: Basis,
    codes: np.ndarray,
    velocities: np.ndarray,
    ts: np.ndarray,
    solver_states: np.ndarray,
    views: np.ndarray,
    candidates: np.ndarray,
    limits: Limits,
    children: _Children,
    cache: ForwardPassCache,
    curve: np.ndarray,
    problem: SparseProblem,
    vectors: np.ndarray,
    scores: np.ndarray,
) -> None:
    branches = len(children.codes) // len(codes)
    reductions = scores[_REDUCTION][GROUP * problem.group_count :]
    for fit in range(len(codes)):
        code = codes[fit]
        run_forward_pass(basis, code, ts[fit], cache, curve)
        compute_jacobian(basis, code, ts[fit], cache, views[fit, 0], problem)
        _add_trials(basis, views[fit], candidates[fit], problem, scores[_CURVATURE])
        build_normal_equations(problem)
        damping_factor = _DAMPING_FRACTION * solver_states[fit, DAMPING_FACTOR]
        if not prepare_step(
            basis, code, velocities[fit], limits, damping_factor, solver_states[fit, COST], problem, vectors
        ):
            continue
        _score_trials(basis, limits, problem, scores)
        for slot in range(children.candidate_indices.shape[1]):
            for child in range(fit * branches, (fit + 1) * branches):
                children.candidate_indices[child, slot] = _choose_candidate(candidates[fit], reductions)
        for child in range(fit * branches, (fit + 1) * branches):
            children.is_valid[child] = _adjust_child(
                basis, code, limits, problem, scores[_GAIN], vectors[1], children, child
            )
