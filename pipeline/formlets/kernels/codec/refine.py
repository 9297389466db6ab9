"""Re-match codes to their targets, and refine the embryo and all formlets together."""

import math
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from formlets.kernels.codec.backpropagation import (
    ForwardPassCache,
    allocate_forward_cache,
    compute_jacobian,
    count_groups,
    propagate_views,
    run_forward_pass,
)
from formlets.kernels.codec.basis import Basis
from formlets.kernels.codec.formlet import COLUMNS
from formlets.kernels.codec.levenberg_marquardt import Limits, apply_step, prepare_step
from formlets.kernels.codec.residuals import MatchOptions, allocate_match_scratch, match_working_points
from formlets.kernels.codec.spacing import adjust_spacing, compute_midpoints, rotate_to_anchor
from formlets.kernels.codec.view import CHANNELS
from formlets.kernels.jit import compile_kernel, compile_routine
from formlets.kernels.linalg import allocate_zeros
from formlets.kernels.simd import LANES
from formlets.kernels.sparse import (
    SparseProblem,
    allocate_sparse_problem,
    build_normal_equations,
    solve_triangular,
)

COARSE_MATCH = MatchOptions(tangent_scale=12.0, max_slide=0.5, coverage_weight=2.5, max_cost_ratio=1.5)
FINE_MATCH = MatchOptions(tangent_scale=5.0, max_slide=1.0, coverage_weight=1.0, max_cost_ratio=1.01)

START, DRIFT, DAMPING_FACTOR, COST = range(4)
_MIN_DAMPING_FACTOR = 2.0
_MAX_DAMPING_FACTOR = 2000.0


@dataclass
class Fits:
    """Codes of equal length that are being fitted, with their optimiser state.

    Attributes
    ----------
    ring_indices : int ndarray of shape (fits,)
        The index of each fit's outline.
    codes, velocity : float64 ndarray of shape (fits, 1 + formlets, COLUMNS)
        The codes, and the previous step of each parameter.
    t : float32 ndarray of shape (fits, points)
        The parameters of the working points.
    solver_states : float64 ndarray of shape (fits, 4)
        The last match's start position on the target and its drift, both in turns; the damping factor;
        and the cost.
    """

    ring_indices: np.ndarray
    codes: np.ndarray
    velocity: np.ndarray
    t: np.ndarray
    solver_states: np.ndarray

    @classmethod
    def from_embryos(cls, embryos: np.ndarray, points: int) -> Fits:
        """Create fits with no formlets. Each embryo's t = 0 must be near its target's first point."""
        count = len(embryos)
        codes = embryos.reshape(-1, 1, COLUMNS).copy()
        t = np.tile(np.arange(points, dtype=np.float32) / points, (count, 1))
        return cls(np.arange(count), codes, np.zeros_like(codes), t, np.tile([0, 1 / 3, 5, 1e-3], (count, 1)))

    def __len__(self) -> int:
        return len(self.ring_indices)

    @property
    def cost(self) -> np.ndarray:
        return self.solver_states[:, COST]

    def take(self, rows: np.ndarray) -> Fits:
        """Return a copy of the fits at `rows`."""
        return Fits(*(getattr(self, field.name)[rows] for field in fields(self)))

    def put(self, rows: np.ndarray, fits: Fits) -> None:
        """Replace the fits at `rows` with `fits`."""
        for field in fields(self):
            getattr(self, field.name)[rows] = getattr(fits, field.name)

    def extend(self, formlets: np.ndarray) -> None:
        """Append ``formlets[i]`` to code i."""
        self.codes = np.concatenate([self.codes, formlets], axis=1)
        self.velocity = np.concatenate([self.velocity, np.zeros_like(formlets)], axis=1)

    def insert(self, formlets: np.ndarray, depths: np.ndarray) -> None:
        """Insert ``formlets[i, j]`` into code i after ``depths[i, j]`` of its existing formlets."""
        existing_indices = np.broadcast_to(np.arange(self.codes.shape[1]), self.codes.shape[:2])
        order = np.concatenate([existing_indices, depths], axis=1).argsort(axis=1, kind="stable")
        rows = np.arange(len(self))[:, None]
        self.extend(formlets)
        self.codes = self.codes[rows, order]
        self.velocity = self.velocity[rows, order]


def refine_fits(
    basis: Basis,
    fits: Fits,
    targets: np.ndarray,
    limits: Limits,
    match_options: MatchOptions,
    steps: int,
    depths: np.ndarray,
) -> np.ndarray:
    """Match each fit to its target and try `steps` joint steps on it, in place.

    Returns the views, of shape (fits, len(depths), CHANNELS, points), for a formlet inserted after each
    of `depths` formlets. The first depth is the end of the code.
    """
    points = fits.t.shape[1]
    assert points % LANES == 0, "the point count must be a multiple of LANES: kernels do not check bounds"
    length = fits.codes.shape[1]
    views = allocate_zeros(len(fits), len(depths), CHANNELS, points)
    problem = allocate_sparse_problem(count_groups(basis, length - 1 if steps else 0), points)
    solver = problem, allocate_zeros(2, len(problem.gradient)), np.empty((length, COLUMNS))
    state = fits.ring_indices, fits.codes, fits.velocity, fits.t, fits.solver_states
    cache = allocate_forward_cache(length, points)
    scratch = cache, allocate_zeros(4, points), allocate_match_scratch(points)
    _refine_fits(basis, *state, targets, limits, match_options, steps, depths, views, *solver, *scratch)
    return views


@compile_routine
def _sample_evenly(
    basis: Basis,
    code: np.ndarray,
    t: np.ndarray,
    cache: ForwardPassCache,
    midpoints: np.ndarray,
    work: np.ndarray,
    view: np.ndarray,
) -> None:
    """Adjust `t` to space the points evenly, then fill the view's points and `cache`."""
    compute_midpoints(t, midpoints[2])
    run_forward_pass(basis, code, midpoints[2], cache, midpoints)
    run_forward_pass(basis, code, t, cache, view)
    if adjust_spacing(view, midpoints, t, work):
        run_forward_pass(basis, code, t, cache, view)


@compile_kernel
def _refine_fits(
    basis: Basis,
    ring_indices: np.ndarray,
    codes: np.ndarray,
    velocities: np.ndarray,
    ts: np.ndarray,
    solver_states: np.ndarray,
    targets: np.ndarray,
    limits: Limits,
    match_options: MatchOptions,
    steps: int,
    depths: np.ndarray,
    views: np.ndarray,
    problem: SparseProblem,
    vectors: np.ndarray,
    trial: np.ndarray,
    cache: ForwardPassCache,
    midpoints: np.ndarray,
    scratch: Any,
) -> None:
    m = ts.shape[1]
    matches = scratch[2]
    work = scratch[4]
    for fit in range(len(codes)):
        code = codes[fit]
        velocity = velocities[fit]
        t = ts[fit]
        view = views[fit, 0]
        state = solver_states[fit]
        target = targets[ring_indices[fit]]
        start = int(state[START] * m + 0.5) % m
        damping_factor = state[DAMPING_FACTOR]
        rms_distance = math.sqrt(state[COST])
        _sample_evenly(basis, code, t, cache, midpoints, work, view)
        cost, drift = match_working_points(
            view, target, start, int(state[DRIFT] * m) + m // 8, rms_distance, match_options, *scratch
        )
        is_accepted = True
        for _ in range(steps):
            if is_accepted:
                compute_jacobian(basis, code, t, cache, view, problem)
                build_normal_equations(problem)
            trial_cost = math.inf
            trial_drift = drift
            is_valid = prepare_step(basis, code, velocity, limits, damping_factor, cost, problem, vectors)
            if is_valid:
                solve_triangular(problem, vectors[1])
                is_valid = apply_step(basis, code, limits, vectors[1], trial, velocity)
            if is_valid:
                for i in range(m):
                    midpoints[3, i] = t[i]
                _sample_evenly(basis, trial, midpoints[3], cache, midpoints, work, view)
                trial_cost, trial_drift = match_working_points(
                    view, target, start, drift + m // 32, rms_distance, match_options, *scratch
                )
            is_accepted = trial_cost < match_options.max_cost_ratio * cost
            if is_accepted:
                damping_factor = (
                    max(0.38 * damping_factor, _MIN_DAMPING_FACTOR) if trial_cost < cost else damping_factor
                )
                cost = trial_cost
                drift = trial_drift
                for i in range(m):
                    t[i] = midpoints[3, i]
            else:
                damping_factor = min(5 * damping_factor, _MAX_DAMPING_FACTOR)
            for k in range(len(code)):
                for c in range(COLUMNS):
                    if is_accepted:
                        code[k, c] = trial[k, c]
                    else:
                        velocity[k, c] = 0.0
        if not is_accepted:
            run_forward_pass(basis, code, t, cache, view)
            cost, drift = match_working_points(
                view, target, start, drift + m // 32, rms_distance, match_options, *scratch
            )
        propagate_views(basis, code, cache, depths, views[fit])
        state[START] = (start + rotate_to_anchor(views[fit], matches, t, work)) / m
        state[DRIFT] = drift / m
        state[DAMPING_FACTOR] = damping_factor
        state[COST] = cost
